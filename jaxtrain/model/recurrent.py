"""The parts of recurrent layers.

In the names, b is batch, s sequence, d hidden, c channels, h heads, g groups of heads and k the width of either.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxtrain.kernels.linear_recurrences import state_space
from jaxtrain.kernels.short_convolution import short_convolution
from jaxtrain.model.operations import Operations
from jaxtrain.model.parts import silu
from jaxtrain.model.weights import Sizes, weight
from jaxtrain.tracing.saving import keep


class ShortConvolution(nnx.Module):
    """Mixes each channel of `axis` with its own values at the `taps` − 1 tokens before, within the document."""

    def __init__(self, sizes: Sizes, axis: str, taps: int, bias: bool = False) -> None:
        # In the shape of PyTorch's depthwise convolution, and with the spread of its start.
        self.weight = weight(sizes.where(one=1, taps=taps), f"{axis} one taps", "bias", std=(3 * taps) ** -0.5)
        self.bias = weight(sizes, axis) if bias else None

    def __call__(self, x_bsc: Array, ops: Operations) -> Array:
        out_bsc = ops.recur(short_convolution, [x_bsc], [self.weight[...][:, 0]])
        return out_bsc if self.bias is None else (out_bsc + self.bias[...]).astype(x_bsc.dtype)

    def activated_heads(self, x_bsc: Array, width: int, ops: Operations) -> Array:
        """Its SiLU, in fp32, as heads of that width."""
        return silu(self(x_bsc, ops).astype(jnp.float32)).reshape(*x_bsc.shape[:2], -1, width)


class Forgetting(nnx.Module):
    """A token's step is a softplus, and each head decays by a rate of its own times that step.

    As in Mamba-2, rates start at about 1 to 16, and steps at about 0.001 to 0.1.
    """

    def __init__(self, sizes: Sizes, heads: int, steps_a_head: int = 1) -> None:
        self.log_rate = weight(sizes.where(heads=heads), "heads", mean=1.9, std=0.5)
        self.step_bias = weight(sizes.where(heads=heads * steps_a_head), "heads", mean=-4.6, std=1.2)

    def __call__(self, x_bsc: Array) -> tuple[Array, Array]:
        """The steps, and the logarithms of the decays, both [b, s, h, steps a head]."""
        rate_h = jnp.exp(self.log_rate[...])
        step = jax.nn.softplus(x_bsc + self.step_bias[...]).reshape(*x_bsc.shape[:2], len(rate_h), -1)
        return step, -rate_h[:, None] * step


def delta_heads(
    qkv: Sequence[Array], convolutions: Sequence[ShortConvolution], widths: tuple[int, int], ops: Operations
) -> tuple[Array, Array, Array]:
    """The delta rule's queries, keys and values, in fp32. `widths` are a key's and a value's."""
    (q, k, v), (q_conv, k_conv, v_conv), (key_dim, value_dim) = qkv, convolutions, widths
    return (
        _unit_length(q_conv.activated_heads(q, key_dim, ops)) * key_dim**-0.5,
        _unit_length(k_conv.activated_heads(k, key_dim, ops)),
        v_conv.activated_heads(v, value_dim, ops),
    )


def _unit_length(x_bshk: Array) -> Array:
    """With the published models' epsilon."""
    return x_bshk * lax.rsqrt((x_bshk * x_bshk).sum(-1, keepdims=True) + 1e-6)


class Mamba2(nnx.Module):
    """Mamba-2's mixer. Its B and C are the keys and queries of `state_space`, and a group of heads shares them.

    `tp` splits the groups. If there is only one, every rank computes its B and C.
    """

    def __init__(
        self, sizes: Sizes, *, heads: int, head_dim: int, groups: int, state: int, taps: int = 4, conv_bias: bool = True
    ) -> None:
        self.head_dim, self.state, self.group_width = head_dim, state, heads * head_dim // groups
        self.is_one_group, self.eps = groups == 1, sizes.model.norm_eps
        channels, by_head = sizes.where(heads=heads * head_dim), sizes.where(heads=heads)
        keys, axis = sizes.where(heads=groups * state, state=state), "state" if self.is_one_group else "heads"
        self.gate, self.x = (weight(channels, "hidden heads") for _ in range(2))
        self.b, self.c = (weight(keys, f"hidden {axis}") for _ in range(2))
        self.step = weight(by_head, "hidden heads")
        self.x_conv = ShortConvolution(channels, "heads", taps, conv_bias)
        self.b_conv, self.c_conv = (ShortConvolution(keys, axis, taps, conv_bias) for _ in range(2))
        self.forgetting = Forgetting(sizes, heads)
        self.skip = weight(by_head, "heads", "norm")
        self.norm = weight(channels, "heads", "norm")
        # The fused kernels of transformers read this matrix past any adapter, so PEFT refuses one.
        self.out = weight(channels, "heads hidden", writes_residual=True, adapts=False)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        if self.is_one_group:
            gate, x, step = ops.project_in(x_bsd, self.gate, self.x, self.step)
            b, c = (keep(ops.gather(ops.project(x_bsd, it)), "costly") for it in (self.b, self.c))
        else:
            gate, x, step, b, c = ops.project_in(x_bsd, self.gate, self.x, self.step, self.b, self.c)
        x_bshk, (step_bsh1, log_decay_bsh1) = self.x_conv.activated_heads(x, self.head_dim, ops), self.forgetting(step)
        b_bsgk, c_bsgk = (
            self.b_conv.activated_heads(b, self.state, ops),
            self.c_conv.activated_heads(c, self.state, ops),
        )
        q, k, v = (it.astype(x_bsd.dtype) for it in (c_bsgk, b_bsgk, x_bshk * step_bsh1))
        out_bshk = ops.recur(state_space, [q, k, log_decay_bsh1[..., 0], v]) + self.skip[...][:, None] * x_bshk
        normed_bsc = self._normed(out_bshk.reshape(gate.shape) * silu(gate.astype(jnp.float32)), ops)
        return ops.project_out(keep(normed_bsc.astype(x_bsd.dtype), "cheap"), self.out)

    def _normed(self, x_bsc: Array, ops: Operations) -> Array:
        """RMSNorm over each group."""
        x_bsgk = x_bsc[:, :, None] if self.is_one_group else x_bsc.reshape(*x_bsc.shape[:2], -1, self.group_width)
        squares = (x_bsgk * x_bsgk).sum(-1, keepdims=True)
        mean_square = (ops.sum_over("heads", squares) if self.is_one_group else squares) / self.group_width
        return (x_bsgk * lax.rsqrt(mean_square + self.eps)).reshape(x_bsc.shape) * self.norm[...]
