"""The column- and row-parallel matmuls at the two ends of a block. In the names, f is the width that `tp` splits."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
from jax import Array

from jaxtrain.kernels.matmul import Matmul, as_rows, matmul
from jaxtrain.parallel.tensor.sequence import by_rank, gather_pieces, joined, reduce_scatter_pieces
from jaxtrain.tracing.saving import keep


@dataclasses.dataclass(frozen=True)
class TensorParallel:
    """The two ends of a block. Only the piece of the input is saved; backward gathers it again."""

    matmul: Matmul = matmul
    probe: ClassVar[jax.ShapeDtypeStruct | None] = None
    """An input whose gradient is a layer's report from backward, if it makes one."""

    def of_layer(self, number: Array, probe: Any, loss_per_token: Array) -> "TensorParallel":
        return self

    def gather_and_project(self, x_bsd: Array, *weights_df: Array) -> list[Array]:
        pieces = gather_pieces(keep(x_bsd, "cheap"))
        return project_pieces(self.matmul, pieces, weights_df)

    def project_and_scatter(self, x_bsf: Array, weight_fd: Array) -> Array:
        partial = self.matmul(by_rank(x_bsf), weight_fd)  # Each rank holds one term of the sum over f.
        return reduce_scatter_pieces(partial)


def project_pieces(matmul: Matmul, pieces: Array, weights_df: Sequence[Array]) -> list[Array]:
    outs = map(matmul, _for_each(len(weights_df), as_rows(pieces)), weights_df)
    return [joined(keep(out.reshape(*pieces.shape[:-1], -1), "costly")) for out in outs]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _for_each(count: int, rows: Array) -> list[Array]:
    """Backward adds up the matmuls' shares of the gradient in the one order in which XLA leaves that to cuBLAS."""
    return [rows] * count


_for_each.defvjp(
    lambda count, rows: ([rows] * count, None),
    lambda count, _, shares: (functools.reduce(lambda total, share: share + total, shares),),
)
