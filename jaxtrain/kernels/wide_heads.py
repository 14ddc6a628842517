"""Gives the portable kernel the calls whose heads no fused one takes, so that a model's other layers keep theirs."""

import dataclasses
from typing import Any

from jax import Array

from jaxtrain.kernels.attention import AttentionKernel
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention

WIDEST_FUSED = 256


def is_too_wide(head_dim: int, value_dim: int) -> bool:
    return max(head_dim, value_dim) > WIDEST_FUSED


@dataclasses.dataclass(frozen=True)
class UnlessTooWide:
    kernel: AttentionKernel

    @property
    def name(self) -> str:
        return self.kernel.name

    def forward(self, q: Array, k: Array, v: Array, *others: Any) -> tuple[Array, Array]:
        return self._for(q, v).forward(q, k, v, *others)

    def backward(self, q: Array, k: Array, v: Array, *others: Any) -> tuple[Array, Array, Array]:
        return self._for(q, v).backward(q, k, v, *others)

    def _for(self, q: Array, v: Array) -> AttentionKernel:
        return BlockwiseAttention() if is_too_wide(q.shape[3], v.shape[3]) else self.kernel
