"""Compares an attention kernel with the portable one on small rows, cut so that one wrong key shows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.kernels.attention import NO_WINDOW, AttentionKernel, Documents, Mask, Use
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention

# Relative to each result's norm. fp32 matmuls round their operands to TF32 on a GPU, which has fp16's precision.
TOLERANCE = {"bfloat16": 2e-2, "float16": 5e-3, "float32": 5e-3}
PARTS = "output", "log-sum-exp", "query gradient", "key gradient", "value gradient"
LENGTH = 320
# One key too many in a long window would pass for rounding.
SHORT_WINDOW = 5

# Given a kernel, the results of `PARTS`.
_Case = Callable[[AttentionKernel], tuple[Array, ...]]


def disagreement(kernel: AttentionKernel, use: Use) -> str | None:
    """How `kernel` differs from the portable kernel, if it does. It gets the options of `use`, on few heads."""
    for occasion, trial in _trials(use):
        for part, *results in zip(PARTS, trial(BlockwiseAttention()), trial(kernel), strict=True):
            expected, actual = (np.asarray(x, np.float32) for x in results)
            error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1.0)
            if not error <= TOLERANCE[use.dtype]:
                return f"disagrees with the portable kernel{occasion}: its {part} is off by {error:.1%}"
    return None


def reduced(use: Use) -> Use:
    """All of it that `disagreement` depends on."""
    return dataclasses.replace(use, windows=tuple(sorted(set(use.windows))), rows=2, length=LENGTH, heads=4, kv_heads=2)


def _trials(use: Use) -> Iterator[tuple[str, _Case]]:
    small = reduced(use)
    if NO_WINDOW in use.windows:
        # Each row's second half opens with the document that its first half ends with. The second row has so many
        # short documents that cuDNN needs several rounds.
        ids = _ids(2 * LENGTH, [70, 200, 500, 590], [45, *range(333, 600, 13)])
        hops = _inputs(dataclasses.replace(small, halo=LENGTH))
        yield "", lambda kernel: _two_hops(kernel, small, *hops, ids)
    if sizes := set(use.windows) - {NO_WINDOW}:
        yield from _windowed(dataclasses.replace(small, length=LENGTH + max(max(sizes) - use.halo, 0)))
        if min(sizes) > 10 * SHORT_WINDOW:
            yield from _windowed(dataclasses.replace(small, windows=(SHORT_WINDOW,), halo=min(use.halo, SHORT_WINDOW)))


def _windowed(use: Use) -> Iterator[tuple[str, _Case]]:
    keys, inputs = use.halo + use.length, _inputs(use)
    ids = _ids(keys, [20, keys - 30], [35, *range(keys - 280, keys, 13)])
    for size in sorted(set(use.windows)):
        occasion = " in a layer with no window" if size == NO_WINDOW else f" under a window of {size}"
        yield occasion, lambda kernel, size=size: _causal(kernel, use, *inputs, ids, np.int32(size))  # type: ignore[misc]


def _ids(length: int, *ends: list[int]) -> Array:
    return jnp.asarray([np.searchsorted(row, np.arange(length)) + 1 for row in ends], jnp.int32)


@functools.partial(jax.jit, static_argnums=0)
def _inputs(use: Use) -> list[Array]:
    """Queries, keys, values and the output's gradient. The scores are large enough for a soft cap to bend them."""
    queries, keys = (use.rows, use.length, use.heads), (use.rows, use.halo + use.length, use.kv_heads)
    shapes = (*queries, use.head_dim), (*keys, use.head_dim), (*keys, use.value_dim), (*queries, use.value_dim)
    q, *rest = map(jax.random.normal, jax.random.split(jax.random.key(0), 4), shapes)
    spread = max(1.0, (use.options.soft_cap or 0) / 6)
    return [x.astype(use.dtype) for x in (q * spread / (use.options.scale_for(q) * use.head_dim**0.5), *rest)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _causal(
    kernel: AttentionKernel, use: Use, q: Array, k: Array, v: Array, d_out: Array, ids: Array, size: Any
) -> tuple[Array, ...]:
    mask = Mask(True, Documents(ids[:, use.halo :], ids) if use.many_documents else None, use.window(size))
    out, lse = kernel.forward(q, k, v, mask, use.options)
    return out, lse, *kernel.backward(q, k, v, mask, use.options, out, lse, d_out)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _two_hops(
    kernel: AttentionKernel, use: Use, q: Array, k: Array, v: Array, d_out: Array, ids: Array
) -> tuple[Array, ...]:
    """Of a ring, one causal and one not, so backward is given a log-sum-exp that is not its own."""
    earlier, own = zip(*(jnp.split(x, 2, 1) for x in (k, v, ids)), strict=True)
    hops = [
        (q, k, v, Mask(causal, Documents(own[2], key_ids) if use.many_documents else None), use.options)
        for (k, v, key_ids), causal in ((own, True), (earlier, False))
    ]
    outs, lses = zip(*(kernel.forward(*hop) for hop in hops), strict=True)
    lse = jnp.logaddexp(*lses)
    shares = [jnp.exp(part - lse).mT[..., None] for part in lses]
    out = (outs[0] * shares[0] + outs[1] * shares[1]).astype(q.dtype)
    d_q, d_k, d_v = zip(*(kernel.backward(*hop, out, lse, d_out) for hop in hops), strict=True)
    return out, lse, jnp.stack(d_q), jnp.stack(d_k), jnp.stack(d_v)
