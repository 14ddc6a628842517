"""A hybrid family: recurrent layers and attention layers in any order. Try it with:

jaxtrain verify --import examples/hybrid.py model.family=plover --mesh dp=2,tp=2,cp=2,pp=2

A recurrent layer has a short convolution and a gated delta rule. An attention layer adds to its values those of the
attention layer before it, which travel in the stream beside the residual.
In the names, b is batch, s sequence, d hidden, c channels, h heads, and k and v the widths of a key and a value.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from pydantic import Field

from jaxtrain.families import Family, ModelConfig, preset, register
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
    weight,
)

Stream = dict[str, Array]


class Settings(ModelConfig):
    pattern: str = Field("RARRRAARRAR", pattern="^[RA]+$")
    """Each layer's kind, recurrent or attention, repeated as often as needed."""


def convolve(before_bc: Array | None, starts_bs: Array, x_bsc: Array, taps_c2: Array) -> tuple[Array, Array]:
    """Over a token and the one before it, which is the state."""
    first = jnp.zeros_like(x_bsc[:, 0]) if before_bc is None else before_bc
    earlier_bsc = jnp.where(starts_bs[..., None], 0, jnp.concatenate([first[:, None], x_bsc[:, :-1]], 1))
    return x_bsc[:, -1], x_bsc * taps_c2[:, 0] + earlier_bsc * taps_c2[:, 1]


def delta_rule(
    state: Array | None, starts_bs: Array, q: Array, k: Array, v: Array, decay: Array
) -> tuple[Array, Array]:
    """A token at a time, which is the plainest way and the slowest."""

    def one_token(state_bhkv: Array, token: list[Array]) -> tuple[Array, Array]:
        start_b, q_bhk, k_bhk, v_bhv, decay_bh = token
        state_bhkv = jnp.where(start_b[:, None, None, None], 0, state_bhkv * decay_bh[..., None, None])
        error_bhv = v_bhv - jnp.einsum("bhk,bhkv->bhv", k_bhk, state_bhkv)
        state_bhkv += k_bhk[..., None] * error_bhv[..., None, :]
        return state_bhkv, jnp.einsum("bhk,bhkv->bhv", q_bhk, state_bhkv)

    state = jnp.zeros((*k[:, 0].shape, v.shape[-1])) if state is None else state
    state, out = lax.scan(one_token, state, [x.swapaxes(0, 1) for x in (starts_bs, q, k, v, decay)])
    return state, out.swapaxes(0, 1)


class Recurrent(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        self.head_dim = sizes.model.head_dim
        self.q, self.k, self.v = (weight(sizes, "hidden heads") for _ in range(3))
        self.decay = weight(sizes.where(heads=sizes.model.heads), "hidden heads")
        self.taps = weight(sizes.where(taps=2), "heads taps", "bias", mean=0.5)
        self.out = weight(sizes, "heads hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, carried: Array, ops: Operations) -> tuple[Array, Array]:
        q, k, v, decay = (x.astype(jnp.float32) for x in ops.project_in(x_bsd, self.q, self.k, self.v, self.decay))
        q, k, v = (x.reshape(*decay.shape, self.head_dim) for x in (q, k, ops.recur(convolve, [v], [self.taps])))
        k *= lax.rsqrt(jnp.sum(k * k, -1, keepdims=True) + 1e-6)
        out_bshv = ops.recur(delta_rule, [q, k, v, jax.nn.sigmoid(decay + 2)]).astype(x_bsd.dtype)
        return ops.project_out(out_bshv.reshape(*decay.shape[:2], -1), self.out), carried


class CarryingAttention(Attention):
    def __call__(self, x_bsd: Array, carried: Array, ops: Operations) -> tuple[Array, Array]:  # type: ignore[override]
        q, k, v = self.heads(x_bsd, ops)
        out = ops.attend(self.rotary(q, ops), self.rotary(k, ops), v + carried.reshape(v.shape), window=self.windows)
        return ops.project_out(out.reshape(*out.shape[:2], -1), self.out), v.reshape(carried.shape)


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, mixer: nnx.Module) -> None:
        self.mixer_norm, self.mixer = RMSNorm(sizes), mixer
        self.mlp_norm, self.mlp = RMSNorm(sizes), MixtureOfExperts(sizes) if sizes.model.experts else MLP(sizes)

    def __call__(self, stream: Stream, ops: Operations) -> Stream:
        mixed_bsd, values = self.mixer(self.mixer_norm(stream["x"]), stream["values"], ops)
        x_bsd = stream["x"] + mixed_bsd
        return {"x": x_bsd + self.mlp(self.mlp_norm(x_bsd), ops), "values": values}


class FinalNorm(RMSNorm):
    def __call__(self, stream: Stream) -> Array:  # type: ignore[override]
        return super().__call__(stream["x"])


def build(sizes: Sizes) -> Decoder:
    count, pattern = sizes.model.layers, sizes.model.pattern
    attending = [layer for layer in range(count) if pattern[layer % len(pattern)] == "A"]
    return Decoder(
        embed=Embedding(sizes),
        enter=lambda x_bsd, zeros: {"x": x_bsd, "values": zeros("kv_heads", sizes["kv_heads"])},
        recurrent=Layers(Block(sizes, Recurrent(sizes)), count - len(attending)),
        attending=Layers(Block(sizes, CarryingAttention(sizes)), len(attending), at=attending),
        final_norm=FinalNorm(sizes),
        head=Head(sizes),
    )


PRESETS = {"plover-tiny": preset((7, 64, 4, 2, 192, 257), (16, 64), 3e-3, "fp32")}
register(Family("plover", build, Settings, PRESETS))
