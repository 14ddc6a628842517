"""cuDNN's flash attention, for rows of one document and, on Hopper and later, for packed rows.

JAX's public entry rounds the log-sum-exp to the input's type, has no backward that takes one, and in 0.10 gets the
offsets of grouped keys wrong. So this file binds the two private primitives beneath it. The start-up race checks them
against the portable kernel before they are used.

There is no soft cap here. cuDNN refuses a function of the scores beside its own causal and padding masks.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused

from jaxtrain.kernels import cudnn_sizes
from jaxtrain.kernels.attention import MASKED, NO_WINDOW, Documents, Mask, Options, Window
from jaxtrain.kernels.packed_segments import Segments, TokenRanges
from jaxtrain.tracing.loops import repeat, unwritten, when

# (a round's queries, its keys) → results, and for each whether the round wrote an entry
Round = Callable[[TokenRanges, TokenRanges], tuple[Sequence[Array], Sequence[Array]]]


@dataclasses.dataclass(frozen=True)
class CudnnAttention:
    """Needs bf16 or fp16."""

    capability: float = cudnn_sizes.HOPPER
    name = "cudnn"

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        fit = _Fit(q, v, mask, self.capability)
        operands = *fit.inputs(q, k, v), fit.mask

        def under(window: int) -> Sequence[Array]:
            return self._forward(*operands, _settings(q, mask, options, window) | {"is_training": True})

        out, lse = _by_window(mask.window, under)
        return out[:, fit.halo :, :, : v.shape[3]], lse[..., fit.halo :]

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        fit = _Fit(q, v, mask, self.capability)
        operands = *fit.inputs(q, k, v), fit.mask
        results = _pad(lse, 2, before=fit.halo), fit.output(out.astype(q.dtype)), fit.output(d_out.astype(q.dtype))

        def under(window: int) -> Sequence[Array]:
            return self._backward(*operands, _settings(q, mask, options, window), *results)

        d_q, d_k, d_v = _by_window(mask.window, under)
        return d_q[:, fit.halo :, :, : q.shape[3]], d_k[..., : k.shape[3]], d_v[..., : v.shape[3]]

    def _forward(self, q: Array, k: Array, v: Array, mask: Mask, settings: dict[str, Any]) -> Sequence[Array]:
        if mask.documents is None:
            return self.launch_forward(*_operands(q, k, v, None), **settings)
        segments = Segments.of(mask.documents, cudnn_sizes.slots_per_row(q.shape[1], mask.causal))

        def one_round(queries: TokenRanges, keys: TokenRanges) -> tuple[Sequence[Array], Sequence[Array]]:
            out, statistics = self.launch_forward(*_operands(q, k, v, (queries, keys)), **settings)
            written = queries.covered(*q.shape[:2])
            return (out, segments.by_query(statistics, queries)), (written[..., None, None], written[:, None])

        return _in_rounds(segments, one_round, None if mask.causal else (0, MASKED))

    def _backward(
        self, q: Array, k: Array, v: Array, mask: Mask, settings: dict[str, Any], lse: Array, *outputs: Array
    ) -> Sequence[Array]:
        if mask.documents is None:
            return self.launch_backward(*_operands(q, k, v, None), lse, *outputs, **settings)
        segments = Segments.of(mask.documents, call_of(q, v).backward_slots(mask.causal))

        def one_round(queries: TokenRanges, keys: TokenRanges) -> tuple[Sequence[Array], Sequence[Array]]:
            operands = *_operands(q, k, v, (queries, keys)), segments.by_slot(lse, queries), *outputs
            written = [runs.covered(*x.shape[:2])[..., None, None] for runs, x in ((queries, q), (keys, k), (keys, v))]
            return self.launch_backward(*operands, **settings), written

        return _in_rounds(segments, one_round, None if mask.causal else (0, 0, 0))

    def launch_forward(self, *operands: Array, **settings: Any) -> Sequence[Array]:
        return fused._dot_product_attention_fwd_p.bind(*operands, **settings)

    def launch_backward(self, *operands: Array, **settings: Any) -> Sequence[Array]:
        return fused._dot_product_attention_bwd_p.bind(*operands, **settings)


def call_of(q: Array, v: Array) -> cudnn_sizes.Call:
    rows, length, heads, head_dim = q.shape
    return cudnn_sizes.Call(rows, length, heads, v.shape[2], head_dim, v.shape[3])


class _Fit:
    """Pads arrays with zeros to the shapes that cuDNN takes."""

    def __init__(self, q: Array, v: Array, mask: Mask, capability: float) -> None:
        # Its causal mask starts at the first key, so a halo gets queries too. With no gradient, they add nothing.
        self.halo = v.shape[1] - q.shape[1] if mask.causal else 0
        ids = mask.documents
        self.mask = mask._replace(documents=Documents(ids.keys, ids.keys)) if ids and self.halo else mask
        self._head_dim, self._value_dim = cudnn_sizes.padded_widths(q.shape[3], v.shape[3], bool(ids), capability)

    def inputs(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        q = _pad(q, 1, before=self.halo)
        return _widened(q, self._head_dim), _widened(k, self._head_dim), _widened(v, self._value_dim)

    def output(self, out: Array) -> Array:
        return _widened(_pad(out, 1, before=self.halo), self._value_dim)


def _widened(x_bshd: Array, width: int) -> Array:
    return _pad(x_bshd, 3, after=width - x_bshd.shape[3])


def _pad(x: Array, axis: int, before: int = 0, after: int = 0) -> Array:
    return (
        jnp.pad(x, [(before, after) if index == axis else (0, 0) for index in range(x.ndim)]) if before + after else x
    )


def _by_window(window: Window | None, under: Callable[[int], Sequence[Array]]) -> Sequence[Array]:
    """cuDNN compiles the window in. A loop over layers holds one call for each window, and runs the right one."""
    if window is None or len(set(window.sizes)) == 1:
        return under(window.sizes[0] if window else NO_WINDOW)
    sizes = sorted(set(window.sizes))
    chosen = sum(jnp.asarray(window.size > size, jnp.int32) for size in sizes[:-1])
    results = [unwritten(x.shape, x.dtype) for x in jax.eval_shape(lambda: under(sizes[0]))]
    for index, size in enumerate(sizes):
        chance = window.sizes.count(size) / len(window.sizes)
        results = when(chosen == index, lambda _, size=size: list(under(size)), results, chance=chance)  # type: ignore[misc]
    return results


def _in_rounds(segments: Segments, one_round: Round, blanks: Sequence[Any] | None) -> list[Array]:
    """cuDNN leaves garbage outside its segments, so each round's results are selected, never added.

    `blanks` fill what no round writes. With None, every token is in some segment, and one round needs no selecting.
    """

    def overwrite(index: Array | int, so_far: Sequence[Any]) -> list[Array]:
        results, written = one_round(*segments.runs(index))
        return list(map(jnp.where, written, results, so_far))

    first = list(one_round(*segments.runs(0))[0]) if blanks is None else overwrite(0, blanks)
    return repeat(1, segments.rounds, overwrite, first, expected=0)


def _operands(q: Array, k: Array, v: Array, runs: tuple[TokenRanges, TokenRanges] | None) -> tuple[Array, ...]:
    """Queries, keys, values, a bias, two lengths, two offsets and two page tables. An empty array stands for none."""
    nothing = jnp.zeros(0, q.dtype)
    if runs is None:
        return q, k, v, *[nothing] * 7
    (query_lengths, query_offsets), (key_lengths, key_offsets) = runs[0].operands(q), runs[1].operands(k)
    return q, k, v, nothing, query_lengths, key_lengths, query_offsets, key_offsets, nothing, nothing


def _settings(q: Array, mask: Mask, options: Options, window: int) -> dict[str, Any]:
    if options.soft_cap is not None:
        raise NotImplementedError("cuDNN's attention takes no soft cap.")
    masks, packed = fused.MaskType, mask.documents is not None
    unmasked, masked = (masks.PADDING, masks.PADDING_CAUSAL) if packed else (masks.NO_MASK, masks.CAUSAL)
    settings = {
        "scale": options.scale_for(q),
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # No bias, and no gradient of one.
        "mask_type": masked if mask.causal else unmasked,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": None if window == NO_WINDOW else window,
    }
    if "score_mod_name" in inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters:
        settings |= {"score_mod_name": None, "score_mod_jaxpr": None}
    return settings
