"""A layer's usual parts. In the names, b is batch, s sequence, d hidden, f MLP width, h heads and k their width."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxtrain.model.operations import Operations, Parameter, Projections
from jaxtrain.model.rotary import RotaryByLayer
from jaxtrain.model.weights import Sizes, weight
from jaxtrain.tracing.saving import keep


class RMSNorm(nnx.Module):
    """Over a last axis that `tp` does not split. The scale is `offset` plus a weight, and starts at 1."""

    def __init__(self, sizes: Sizes, axis: str = "hidden", offset: float = 0.0, eps: float | None = None) -> None:
        self.eps, self.offset = sizes.model.norm_eps if eps is None else eps, offset
        self.weight = weight(sizes, axis, "norm", mean=1 - offset)

    def __call__(self, x: Array) -> Array:
        # As plain rows: with a leading axis of 1, JAX 0.10's CPU reductions are many times slower.
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        scale = self.weight[...] + self.offset if self.offset else self.weight[...]
        normed = rows * lax.rsqrt(jnp.mean(rows * rows, -1, keepdims=True) + self.eps) * scale
        return normed.astype(x.dtype).reshape(x.shape)


def unit_rms(x: Array, eps: float) -> Array:
    """RMSNorm with no weight."""
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(x.dtype)


def _unturned(x_bshk: Array, ops: Operations) -> Array:
    return x_bshk


class Attention(nnx.Module):
    """Grouped-query attention with rotary positions, and the biases, norms and window that the settings ask for.

    `norm` makes the norms of `model.qk_norm`. `scale`, `soft_cap` and `sinks` are as for `Operations.attend`.
    Without `rotates`, it has no positions, as in hybrids whose recurrences tell the order of tokens.
    """

    def __init__(
        self,
        sizes: Sizes,
        *,
        norm: Callable[[Sizes, str], nnx.Module] | None = RMSNorm,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        out_bias: bool = False,
        rotates: bool = True,
    ) -> None:
        model = sizes.model
        self.head_dim, self.windows = model.head_dim, model.windows
        self.rotary: Callable[[Array, Operations], Array] = RotaryByLayer.of(model) if rotates else _unturned
        self.scale, self.soft_cap = scale, soft_cap
        self.q = weight(sizes, "hidden heads")
        self.q_bias = weight(sizes, "heads") if model.qkv_bias else None
        self.q_norm = norm(sizes, "head_dim") if norm and model.qk_norm else None
        self.k = weight(sizes, "hidden kv_heads")
        # If it shifts all of a query's scores alike, its gradient is only rounding, which Adam would follow.
        bias_matters = rotates or model.qk_norm or sinks or bool(soft_cap)
        self.k_bias = weight(sizes, "kv_heads", trains=bias_matters) if model.qkv_bias else None
        self.k_norm = norm(sizes, "head_dim") if norm and model.qk_norm else None
        self.v = weight(sizes, "hidden kv_heads")
        self.v_bias = weight(sizes, "kv_heads") if model.qkv_bias else None
        self.sinks = weight(sizes.where(heads=model.heads), "heads") if sinks else None
        self.out = weight(sizes, "heads hidden", writes_residual=True)
        self.out_bias = weight(sizes, "hidden") if out_bias else None

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        q_bshk, k_bshk, v_bshk = self.heads(x_bsd, ops)
        q_bshk, k_bshk = self.rotary(q_bshk, ops), self.rotary(k_bshk, ops)
        out_bshk = ops.attend(
            q_bshk, k_bshk, v_bshk, window=self.windows, scale=self.scale, soft_cap=self.soft_cap, sinks=self.sinks
        )
        return ops.project_out(out_bshk.reshape(*out_bshk.shape[:2], -1), self.out, bias=self.out_bias)

    def heads(self, x_bsd: Array, ops: Operations) -> list[Array]:
        """Queries, keys and values, before the rotation."""
        return self._as_heads(ops.project_in(x_bsd, self.q, self.k, self.v), self.q_bias)

    def _as_heads(self, projected: Sequence[Array], q_bias: Parameter | None) -> list[Array]:
        biases, norms = (q_bias, self.k_bias, self.v_bias), (self.q_norm, self.k_norm, None)
        results = []
        for part, bias, norm in zip(projected, biases, norms, strict=True):
            part = part if bias is None else (part + bias[...]).astype(part.dtype)
            part = part.reshape(*part.shape[:2], -1, self.head_dim)
            results.append(part if norm is None else norm(part))
        return results


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    """`jax.nn.sigmoid` compares with 0 too, and a GPU's compiler then stores that comparison."""
    return 1 / (1 + jnp.exp(-x))


sigmoid.defjvps(lambda tangent, out, _: tangent * (out * (1 - out)))


def silu(x: Array) -> Array:
    """Written out, since `jax.nn.silu` is a nested program, whose insides backward cannot pick from."""
    return x * sigmoid(x)


class MLP(nnx.Module):
    """A gated MLP; by default SwiGLU. With `each="expert"`, one for every expert."""

    def __init__(
        self, sizes: Sizes, activation: Callable[[Array], Array] = silu, width: str = "mlp", each: str = ""
    ) -> None:
        self.activation = activation
        self.gate = weight(sizes, f"{each} hidden {width}")
        self.up = weight(sizes, f"{each} hidden {width}")
        self.down = weight(sizes, f"{each} {width} hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, ops: Projections) -> Array:
        gate_bsf, up_bsf = ops.project_in(x_bsd, self.gate, self.up)
        gated_bsf = (self.activation(gate_bsf.astype(jnp.float32)) * up_bsf).astype(x_bsd.dtype)
        return ops.project_out(keep(gated_bsf, "cheap"), self.down)
