"""The grouped matmul through a library's `ragged_dot_general`: tokamax's kernels, or XLA's call to cuDNN."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.blocks import BLOCK, Blocks
from jaxtrain.kernels.matmul import Matmul

_PRODUCT = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_INPUT_GRADIENT = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
_WEIGHT_GRADIENT = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
# Without this, XLA multiplies every row by every group's matrix.
CUDNN_OPTIONS = {"xla_gpu_experimental_use_ragged_dot_fusion": True}


@dataclasses.dataclass(frozen=True)
class RaggedDot:
    """For bf16 or fp16. It does not use `matmul`."""

    name: str
    multiply: Callable[..., Array] = lax.ragged_dot_general

    def block_size(self, rows: int, groups: int) -> int:
        # A library needs no padding between groups, but biases and adapters are looked up once for each block.
        return BLOCK

    def __call__(self, matmul: Matmul, x: Array, stacks: list[Array], blocks: Blocks, hidden_axis: int) -> list[Array]:
        return _grouped(self, x, stacks, jnp.diff(blocks.bounds).astype(jnp.int32) * BLOCK)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(kernel: RaggedDot, x: Array, stacks: list[Array], sizes: Array) -> list[Array]:
    return [kernel.multiply(x, stack, sizes, _PRODUCT) for stack in stacks]


def _backward(
    kernel: RaggedDot, saved: tuple[Array, list[Array], Array], d_outs: list[Array]
) -> tuple[Array, list[Array], None]:
    x, stacks, sizes = saved
    terms = (kernel.multiply(d_out, it, sizes, _INPUT_GRADIENT) for d_out, it in zip(d_outs, stacks, strict=True))
    # In fp32, like `matmul`'s weight gradient, so that they are accumulated without rounding.
    gradients = (kernel.multiply(x, it, sizes, _WEIGHT_GRADIENT, preferred_element_type=jnp.float32) for it in d_outs)
    return functools.reduce(jnp.add, terms), [gradient.astype(x.dtype) for gradient in gradients], None


_grouped.defvjp(lambda kernel, *arguments: (_grouped(kernel, *arguments), arguments), _backward)
