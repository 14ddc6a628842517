"""LFM2: most layers have a short convolution between two gates in place of attention."""

from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelConfig, ModelType, llama, preset, register
from jaxtrain.huggingface.configs.model_types import layer_numbers
from jaxtrain.huggingface.configs.values import integers, positive, shown
from jaxtrain.model import (
    MLP,
    Attention,
    Decoder,
    Embedding,
    Head,
    Layers,
    Operations,
    RMSNorm,
    ShortConvolution,
    Sizes,
    keep,
    weight,
)
from jaxtrain.settings.model import Taps
from jaxtrain.settings.section import Count, Settings


class Lfm2(ModelConfig):
    """A layer has attention or a gated convolution."""

    attention_layers: tuple[Count, ...] = (2,)
    """The layers, counted from 0, that have attention."""
    taps: Taps = 3
    """The tokens that a convolution spans."""
    conv_bias: bool = False
    """Biases on the convolution and on the projections around it."""


class GatedConvolution(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        sizes, has_bias = (
            sizes.where(mlp=sizes["hidden"]),
            sizes.model.conv_bias,
        )  # `tp` splits channels as it does an MLP.
        self.b, self.c, self.x = (weight(sizes, "hidden mlp") for _ in range(3))
        self.b_bias, self.c_bias, self.x_bias = (weight(sizes, "mlp") if has_bias else None for _ in range(3))
        self.conv = ShortConvolution(sizes, "mlp", sizes.model.taps, has_bias)
        self.out = weight(sizes, "mlp hidden", writes_residual=True)
        self.out_bias = weight(sizes, "hidden") if has_bias else None

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        parts = zip(ops.project_in(x_bsd, self.b, self.c, self.x), (self.b_bias, self.c_bias, self.x_bias), strict=True)
        b, c, x = (part if bias is None else ops.add_bias_in(part, bias) for part, bias in parts)
        return ops.project_out(keep(c * self.conv(b * x, ops), "cheap"), self.out, bias=self.out_bias)


def build(sizes: Sizes) -> Decoder:
    model, mixers = sizes.model, {"layers": Attention(sizes), "conv": GatedConvolution(sizes)}
    kinds = ["layers" if layer in model.attention_layers else "conv" for layer in range(model.layers)]
    groups = Layers.by_kind(kinds, lambda kind: llama.Block(sizes, mixers[kind], MLP(sizes)))
    return Decoder(embed=Embedding(sizes), final_norm=RMSNorm(sizes), head=Head(sizes), **groups)


PRESETS = {"tiny-lfm2": preset((4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32", qk_norm=True, tied=True)}

_TENSORS = llama.TENSORS | {
    "final_norm": "model.embedding_norm.weight",
    "attention_norm": "operator_norm.weight",
    "mlp_norm": "ffn_norm.weight",
    **{f"mlp.{ours}": f"feed_forward.{it}.weight" for ours, it in {"gate": "w1", "up": "w3", "down": "w2"}.items()},
    **{f"attention.{name}_norm": f"self_attn.{name}_layernorm.weight" for name in "qk"},
    "attention.out": "self_attn.out_proj.weight",
    **{f"conv.attention.{name}": "conv.in_proj.weight" for name in "bcx"},
    **{f"conv.attention.{name}_bias": "conv.in_proj.bias" for name in "bcx"},
    "conv.attention.conv": "conv.conv.weight",
    "conv.attention.conv.bias": "conv.conv.bias",
    "conv.attention.out": "conv.out_proj.weight",
    "conv.attention.out_bias": "conv.out_proj.bias",
}


def _mlp_width(found: Settings) -> int:
    width, factor = (
        positive(found, "block_ff_dim" if "block_ff_dim" in found else "intermediate_size"),
        found["block_ffn_dim_multiplier"],
    )
    if not found["block_auto_adjust_ff_dim"]:
        return width
    if factor is None:
        return 2 * width // 3
    if not isinstance(factor, int | float) or not 0 < factor < 1e3:
        raise InputError(f"block_ffn_dim_multiplier is {shown(factor)}. It must be a number between 0 and 1000.")
    width = int(factor * (2 * width // 3))
    return width + -width % positive(found, "block_multiple_of")


def _respell(found: Settings) -> Settings:
    layers = layer_numbers(found)
    attending = layers if found.get("full_attn_idxs") is None else integers(found, "full_attn_idxs")
    return {
        "layer_types": found.get("layer_types") or ["full_attention" if n in attending else "conv" for n in layers],
        "tie_word_embeddings": found.get("tie_embedding", found["tie_word_embeddings"]),
        "intermediate_size": _mlp_width(found),
    }


LFM2 = ModelType(
    "lfm2",
    "Lfm2ForCausalLM",
    spellings=(_TENSORS,),
    keys={"taps": "conv_L_cache", "norm_eps": "norm_eps", "conv_bias": "conv_bias"},
    always={"qk_norm": True},
    defaults={"tie_word_embeddings": True, "rope_theta": 1e6, "num_key_value_heads": 8, "norm_eps": 1e-5}
    | {"conv_L_cache": 3, "conv_bias": False, "max_position_embeddings": 128000}
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    dropped=("tie_embedding", "full_attn_idxs"),
    layer_types={"full_attention": "attention_layers", "conv": None},
    respell=_respell,
    write=lambda model: {"block_auto_adjust_ff_dim": False, "block_ff_dim": model.mlp},
)

register(Family("lfm2", build, Lfm2, PRESETS, (LFM2,)))
