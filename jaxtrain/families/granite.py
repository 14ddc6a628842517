"""Granite: Llama with four multipliers. Granite 4 may have Mamba-2 in most layers, experts, and no positions."""

import dataclasses

from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelType, llama, nemotron_h, preset, register
from jaxtrain.huggingface.configs.model_types import layer_numbers
from jaxtrain.huggingface.configs.rope import NO_ROPE
from jaxtrain.huggingface.configs.values import at_least, positive
from jaxtrain.model import (
    MLP,
    Attention,
    Decoder,
    Embedding,
    Head,
    Layers,
    MixtureOfExperts,
    Operations,
    RMSNorm,
    Sizes,
    keep,
)
from jaxtrain.settings.section import Count, Length, Positive, Settings


class Granite(nemotron_h.WithMamba):
    """The embedding, each block's output, attention's scores and the logits are scaled."""

    embedding_scale: Positive = 1.0
    """Multiplies the embedding."""
    residual_scale: Positive = 1.0
    """Multiplies what a block adds to the stream."""
    attention_scale: Positive = 1.0
    """Multiplies attention's scores, in place of `head_dim`^-½."""
    logit_divisor: Positive = 1.0
    """Divides the logits."""
    mamba_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that have Mamba-2 in place of attention."""
    rotates: bool = True
    """Whether attention has rotary positions."""
    shared_mlp: Length = 256
    """With experts, the width of one more, which every token passes through."""


class ScaledBlock(llama.Block):
    def __init__(self, sizes: Sizes, mixer: nnx.Module) -> None:
        mlp: nnx.Module = MLP(sizes)
        if sizes.model.experts:
            mlp = MixtureOfExperts(
                sizes, shared=MLP(sizes.where(shared_mlp=sizes.model.shared_mlp), width="shared_mlp")
            )
        super().__init__(sizes, mixer, mlp)
        self.scale = sizes.model.residual_scale

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd = keep(x_bsd + self.scale * self.attention(self.attention_norm(x_bsd), ops), "costly")
        return x_bsd + self.scale * self.mlp(self.mlp_norm(x_bsd), ops)


class DividingHead(Head):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.divisor = sizes.model.logit_divisor

    def __call__(self, x_bsd: Array) -> Array:
        return x_bsd / self.divisor


def build(sizes: Sizes) -> Decoder:
    model = sizes.model
    attention = Attention(sizes, scale=model.attention_scale, out_bias=model.out_bias, rotates=model.rotates)
    mixers = {"layers": attention, "mamba": nemotron_h.mamba_of(sizes)}
    kinds = ["mamba" if layer in model.mamba_layers else "layers" for layer in range(model.layers)]
    groups = Layers.by_kind(kinds, lambda kind: ScaledBlock(sizes, mixers[kind]))
    embed = Embedding(sizes, scale=model.embedding_scale)
    return Decoder(embed=embed, final_norm=RMSNorm(sizes), head=DividingHead(sizes), **groups)


_SCALES: Settings = {"embedding_scale": 12, "residual_scale": 0.22, "attention_scale": 1 / 16, "logit_divisor": 2}
PRESETS = {
    "tiny-granite": preset((4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32", **_SCALES),
    "tiny-granite-hybrid": preset(
        (4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32", **_SCALES, mamba_layers=(0, 1, 3), rotates=False
    ),
}

_SHARED = {"gate": "input", "up": "input", "down": "output"}
_IN_MEMORY = llama.TENSORS | nemotron_h.mamba_tensors("mamba.attention", "mamba")
_IN_MEMORY |= {
    f"{at}.{name}": f"shared_mlp.{it}_linear.weight" for at in ("mlp", "mlp.shared") for name, it in _SHARED.items()
}
_IN_MEMORY |= {name: tensor.replace("mlp.", "block_sparse_moe.") for name, tensor in llama.FUSED_EXPERTS.items()}
_IN_MEMORY["mlp.router"] = "block_sparse_moe.router.weight"
_PUBLISHED = _IN_MEMORY | {
    f"mlp.experts.{name}": f"block_sparse_moe.{it}_linear.weight" for name, it in _SHARED.items()
}
_PUBLISHED["mlp.router"] = "block_sparse_moe.router.layer.weight"

_MULTIPLIERS = {f"{it}_scale": f"{it}_multiplier" for it in ("embedding", "residual", "attention")}
_MULTIPLIERS["logit_divisor"] = "logits_scaling"
_MAMBA_KEYS = {"mamba_heads": "mamba_n_heads", "mamba_dim": "mamba_d_head", "mamba_groups": "mamba_n_groups"}
_MAMBA_KEYS |= {"mamba_state": "mamba_d_state", "taps": "mamba_d_conv", "conv_bias": "mamba_conv_bias"}


def _respell(found: Settings) -> Settings:
    width, heads = positive(found, "mamba_expand") * positive(found, "hidden_size"), positive(found, "mamba_n_heads")
    if width % heads or found["mamba_d_head"] not in ("auto", width // heads):
        raise InputError(f"mamba_n_heads × mamba_d_head must be mamba_expand × hidden_size, which is {width}.")
    kinds = found.get("layer_types") or found.get("layers_block_type") or ["mamba"] * len(layer_numbers(found))
    return {"mamba_d_head": width // heads, "layer_types": kinds}


def _read(found: Settings) -> Settings:
    """Without experts, the shared one is the MLP."""
    model: Settings = {"rotates": found.get("position_embedding_type") == "rope"}
    model |= {} if model["rotates"] else NO_ROPE
    experts, shared = at_least(0, found, "num_local_experts"), positive(found, "shared_intermediate_size")
    return model | ({"experts": experts, "shared_mlp": shared} if experts else {"mlp": shared})


def _write(model: Granite) -> Settings:
    return {
        "position_embedding_type": "rope" if model.rotates else "nope",
        "mamba_expand": model.mamba_heads * model.mamba_dim // model.hidden,
        "num_local_experts": model.experts,
        "shared_intermediate_size": model.shared_mlp if model.experts else model.mlp,
    }


def _not_for_hybrids(model: Granite) -> list[str]:
    return ["mamba_heads", "mamba_dim", "hidden"] * bool(model.mamba_heads * model.mamba_dim % model.hidden)


GRANITE = ModelType(
    "granite",
    "GraniteForCausalLM",
    spellings=(llama.TENSORS,),
    keys={**llama.LLAMA.keys, **_MULTIPLIERS},
    defaults=dict.fromkeys(_MULTIPLIERS.values(), 1.0) | {"attention_bias": False},
)
GRANITE_HYBRID = dataclasses.replace(
    GRANITE,
    name="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    spellings=(_PUBLISHED, _IN_MEMORY),
    keys={**GRANITE.keys, **_MAMBA_KEYS, "top_k": "num_experts_per_tok"},
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024}
    | {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_head": "auto", "mamba_d_conv": 4}
    | {"mamba_expand": 2, "mamba_conv_bias": True},
    only={"mamba_proj_bias": (False,), "time_step_limit": nemotron_h.NO_STEP_LIMIT}
    | {"normalization_function": ("rmsnorm",)},
    dropped=("layers_block_type",),
    layer_types={
        "attention": None,
        "full_attention": None,
        "linear_attention": "mamba_layers",
        "mamba": "mamba_layers",
    },
    respell=_respell,
    read=_read,
    write=_write,
    rejects=_not_for_hybrids,
)

register(Family("granite", build, Granite, PRESETS, (GRANITE, GRANITE_HYBRID)))
