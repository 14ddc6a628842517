"""A family with its Hugging Face names: LFM2, which mixes short convolutions with attention. Try it with:

jaxtrain train --import examples/lfm2.py model.init_from=my-lfm2/ data.train=text.jsonl

It takes the place of the built-in `lfm2`, which has more options. `intermediate_size` must be the MLP's real width.
In the names, b is batch, s sequence, d hidden, c channels and t taps.
"""

from typing import cast

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxtrain.families import Family, ModelConfig, ModelType, Reshaped, register
from jaxtrain.model import MLP, Attention, Decoder, Embedding, Head, Layers, Operations, RMSNorm, Sizes, weight


class Settings(ModelConfig):
    attention_layers: tuple[int, ...] = (2,)
    taps: int = 3


def convolve(state: Array | None, starts_bs: Array, x_bsc: Array, taps_ct: Array) -> tuple[Array, Array]:
    """The state is the latest inputs of each channel."""

    def one_token(window_bct: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        start_b, x_bc = token
        window_bct = jnp.where(start_b[:, None, None], 0, window_bct)
        window_bct = jnp.concatenate([window_bct[..., 1:], x_bc[..., None]], -1)
        return window_bct, (window_bct * taps_ct).sum(-1).astype(x_bc.dtype)

    state = jnp.zeros((len(x_bsc), *taps_ct.shape), x_bsc.dtype) if state is None else state
    state, out_sbc = lax.scan(one_token, state, (starts_bs.T, x_bsc.swapaxes(0, 1)))
    return state, out_sbc.swapaxes(0, 1)


class ShortConv(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        # `tp` splits the channels as it does an MLP.
        sizes = sizes.where(mlp=sizes["hidden"], taps=cast(Settings, sizes.model).taps)
        self.b, self.c, self.x = (weight(sizes, "hidden mlp") for _ in range(3))
        self.taps = weight(sizes, "mlp taps", "bias", std=0.3)
        self.out = weight(sizes, "mlp hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        b, c, x = ops.project_in(x_bsd, self.b, self.c, self.x)
        return ops.project_out(c * ops.recur(convolve, [b * x], [self.taps]), self.out)


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, mixer: ShortConv | Attention) -> None:
        self.mixer_norm, self.mixer = RMSNorm(sizes), mixer
        self.mlp_norm, self.mlp = RMSNorm(sizes), MLP(sizes)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd += self.mixer(self.mixer_norm(x_bsd), ops)
        return x_bsd + self.mlp(self.mlp_norm(x_bsd), ops)


def build(sizes: Sizes) -> Decoder:
    attending = [layer for layer in cast(Settings, sizes.model).attention_layers if layer < sizes.model.layers]
    return Decoder(
        embed=Embedding(sizes),
        conv=Layers(Block(sizes, ShortConv(sizes)), sizes.model.layers - len(attending)),
        layers=Layers(Block(sizes, Attention(sizes)), len(attending), at=attending),
        final_norm=RMSNorm(sizes),
        head=Head(sizes),
    )


TENSORS: dict[str, str | Reshaped] = {
    # Outside the layers, a tensor has its whole name.
    "embed": "model.embed_tokens.weight",
    "final_norm": "model.embedding_norm.weight",
    "head": "lm_head.weight",
    # In every group.
    "mixer_norm": "operator_norm.weight",
    "mlp_norm": "ffn_norm.weight",
    "mlp.gate": "feed_forward.w1.weight",
    "mlp.up": "feed_forward.w3.weight",
    "mlp.down": "feed_forward.w2.weight",
    # In one group.
    **{f"layers.mixer.{name}": f"self_attn.{name}_proj.weight" for name in ("q", "k", "v", "out")},
    **{f"layers.mixer.{name}_norm": f"self_attn.{name}_layernorm.weight" for name in ("q", "k")},
    **{f"conv.mixer.{name}": "conv.in_proj.weight" for name in ("b", "c", "x")},
    "conv.mixer.taps": Reshaped("conv.conv.weight", lambda model, taps_ct: taps_ct[:, None, :]),
    "conv.mixer.out": "conv.out_proj.weight",
}
LFM2 = ModelType(
    "lfm2",
    "Lfm2ForCausalLM",
    [TENSORS],
    keys={"taps": "conv_L_cache", "norm_eps": "norm_eps"},
    layer_types={"full_attention": "attention_layers", "conv": None},
    always={"qk_norm": True},
    defaults={"tie_word_embeddings": True, "rope_theta": 1e6, "block_auto_adjust_ff_dim": True},
    only={"conv_bias": (False,), "block_auto_adjust_ff_dim": (False,)},
    write=lambda model: {"block_auto_adjust_ff_dim": False},
)
register(Family("lfm2", build, Settings, model_types=[LFM2]))
