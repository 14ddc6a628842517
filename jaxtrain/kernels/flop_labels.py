"""Labels the fused kernels of a traced pass with their FLOPs, which their equations do not show."""

import dataclasses
import math
import re
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxtrain.kernels.attention import NO_WINDOW, AttentionKernel, Mask, Options
from jaxtrain.tracing.equations import variables

FORWARD_MATMULS, BACKWARD_MATMULS = 2, 5


@dataclasses.dataclass(frozen=True)
class LabelledAttention:
    kernel: AttentionKernel

    @property
    def name(self) -> str:
        return self.kernel.name

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        with _attention_scope(FORWARD_MATMULS, q, k, mask):
            return self.kernel.forward(q, k, v, mask, options)

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        with _attention_scope(BACKWARD_MATMULS, q, k, mask):
            return self.kernel.backward(q, k, v, mask, options, out, lse, d_out)


def _attention_scope(matmuls: int, q: Array, k: Array, mask: Mask) -> Any:
    """Roughly, for a row of one document."""
    keys = np.minimum(mask.window.sizes if mask.window else NO_WINDOW, k.shape[1] / (1 + mask.causal)).mean()
    return jax.named_scope(f"attention_{2 * matmuls * q.size * keys:.0f}")


def experts_scope(rows: float, stack_shape: tuple[int, ...]) -> Any:
    """A kernel in it does one grouped matmul for each such stack that it reads or writes."""
    return jax.named_scope(f"stack_{math.prod(stack_shape)}_flops_{2 * rows * math.prod(stack_shape[1:]):.0f}")


def attention_flops(eqn: JaxprEqn) -> int:
    """Of the whole call that it is part of; 0 outside one."""
    return sum(_label(r"attention_(\d+)", eqn))


def grouped_flops(eqn: JaxprEqn) -> int:
    entries, flops = _label(r"stack_(\d+)_flops_(\d+)", eqn) or (1, 0)
    arrays = (var.aval for var in variables([eqn.invars, eqn.outvars]))
    return flops * sum(it.ndim == 3 and 1 <= it.size / entries < 2 for it in arrays)  # A kernel may have padded it.


def _label(pattern: str, eqn: JaxprEqn) -> list[int]:
    found = re.search(pattern, str(eqn.source_info.name_stack))
    return list(map(int, found.groups())) if found else []
