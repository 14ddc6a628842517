"""Stands in for cuDNN's attention when a step is compiled with no GPU, and labels attention's calls for pricing."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels import cudnn_sizes
from jaxtrain.kernels.attention import AttentionKernel, Mask, Options
from jaxtrain.kernels.cudnn_attention import CudnnAttention, call_of
from jaxtrain.planner.hardware.rates import fused_pairs

# XLA then compiles a call to a function that it does not know.
COMPILER_OPTIONS = {"xla_gpu_mock_custom_calls": True}
QUERY_OFFSETS = 6  # The place among cuDNN's operands.


@dataclasses.dataclass(frozen=True)
class CudnnStandIn(CudnnAttention):
    """cuDNN compiles only with a driver. This is an opaque call with the same operands and the same workspace."""

    deterministic: bool = False

    def launch_forward(self, *operands: Array, **settings: Any) -> Sequence[Array]:
        q, _, v = operands[:3]
        (rows, length, heads, _), slots = q.shape, max(_slots(operands), 1)
        out = jax.ShapeDtypeStruct((rows, length, heads, v.shape[3]), q.dtype)
        return _call(
            "forward", operands, settings, [out, jax.ShapeDtypeStruct((rows * slots, heads, length), jnp.float32)]
        )

    def launch_backward(self, *operands: Array, **settings: Any) -> Sequence[Array]:
        stores_scores = cudnn_sizes.stores_scores(self.deterministic, self.capability)
        size = call_of(operands[0], operands[2]).workspace_bytes(_slots(operands), stores_scores)
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands[:3]]
        return _call("backward", operands, settings, [*results, jax.ShapeDtypeStruct((int(size),), jnp.uint8)])[:3]


def _slots(operands: Sequence[Array]) -> int:
    """How many documents a row has slots for, or 0 if the rows are not packed."""
    offsets = operands[QUERY_OFFSETS]
    return offsets.shape[1] - 1 if offsets.ndim == 2 else 0


def _call(
    direction: str, operands: Sequence[Array], settings: dict[str, Any], results: list[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    call = jax.ffi.ffi_call(f"stand_in_for_cudnn_attention_{direction}", results)
    window = settings["sliding_window_length"]
    # The innermost label counts, and this one sees the padding and the window that cuDNN really gets.
    with _label(operands[0], operands[1], "CAUSAL" in settings["mask_type"].name, [window] if window else []):
        return call(*(x for x in operands if x.size))


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Labels each call with the number of query-key pairs in a row of one document, which its shapes do not show."""

    kernel: AttentionKernel

    @property
    def name(self) -> str:
        return self.kernel.name

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        with _label(q, k, mask.causal, mask.window.sizes if mask.window else ()):
            return self.kernel.forward(q, k, v, mask, options)

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        with _label(q, k, mask.causal, mask.window.sizes if mask.window else ()):
            return self.kernel.backward(q, k, v, mask, options, out, lse, d_out)


def attended_pairs(queries: int, keys: int, causal: bool, windows: Sequence[int] = ()) -> float:
    """The mean over the layers that run the call. Under a causal mask, the queries are the last of the keys."""
    if not causal:
        return queries * keys
    return statistics.fmean(fused_pairs(keys, w) - fused_pairs(keys - queries, w) for w in windows or [keys])


def _label(q: Array, k: Array, causal: bool, windows: Sequence[int]) -> Any:
    return jax.named_scope(f"pairs_{attended_pairs(q.shape[1], k.shape[1], causal, windows):.0f}")
