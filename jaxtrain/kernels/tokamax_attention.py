"""tokamax's Mosaic attention, as an `AttentionKernel`. It comes with the `tokamax` extra.

Its public function returns no log-sum-exp and has no backward that takes one, so this calls the operation beneath it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from tokamax._src.ops.attention import base, pallas_mosaic_gpu

from jaxtrain.kernels.attention import MASKED, Mask, Options


@dataclasses.dataclass(frozen=True)
class TokamaxAttention:
    """For bf16 or fp16."""

    operation: Any = dataclasses.field(default_factory=pallas_mosaic_gpu.PallasMosaicGpuFlashAttention)
    name = "tokamax"

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        settings, sees_a_key = _settings(q, k, mask, options)
        out, (peak, total) = self.operation(q, k, v, **settings, return_residuals=True)
        lse = jnp.where(sees_a_key[:, None], peak + jnp.log(total), MASKED)
        return jnp.where(sees_a_key[..., None, None], out, 0), lse

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        bound = self.operation.bind(q, k, v, **_settings(q, k, mask, options)[0])
        # A softmax whose peak is the log-sum-exp has a total of 1.
        gradients = self.operation.vjp((lse, jnp.ones_like(lse)), out, d_out, *bound.args, **bound.kwargs)
        return gradients["q"], gradients["k"], gradients["v"]


def _settings(q: Array, k: Array, mask: Mask, options: Options) -> tuple[dict[str, Any], Array]:
    """tokamax's arguments, which give each query a range of keys; and [batch, sequence], whether that holds any."""
    (rows, length), keys = q.shape[:2], k.shape[1]
    first, stop = jnp.zeros((rows, length), jnp.int32), jnp.full((rows, length), keys, jnp.int32)
    if mask.documents:
        ids, key_ids = mask.documents
        first, stop = (jax.vmap(functools.partial(jnp.searchsorted, side=it))(key_ids, ids) for it in ("left", "right"))
    own_place = keys - length + jnp.arange(length)
    if mask.window:
        first = jnp.maximum(first, own_place - mask.window.size + 1)
    if mask.causal:
        stop = jnp.minimum(stop, own_place + 1)
    # Its causal flag lets it skip blocks, but takes the first query to stand at the first key.
    is_causal = mask.causal and keys == length
    ranges = base.Mask(
        k_start=first[:, None] if mask.documents or mask.window else None,
        k_end=None if is_causal else stop[:, None],
    )
    scores = {"logits_scale": options.scale_for(q), "logits_soft_cap": options.soft_cap}
    return {"mask": ranges, "is_causal": is_causal, **scores}, first < stop
