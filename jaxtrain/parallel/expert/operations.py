"""Runs a family's experts: the module, on rows that `dispatch` brings to it sorted by expert."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.kernels.blocks import Blocks
from jaxtrain.kernels.flop_labels import experts_scope
from jaxtrain.kernels.grouped_matmul import BlockLoop, GroupedMatmul
from jaxtrain.kernels.matmul import Matmul
from jaxtrain.model.adapted import Adapted, take_apart
from jaxtrain.model.operations import Parameter, Projections
from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert import dispatch
from jaxtrain.parallel.expert.exchange import Exchange
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.tracing.saving import keep, within


@dataclasses.dataclass(frozen=True)
class ExpertMethods:
    """By default, the portable ones."""

    grouped_matmul: GroupedMatmul = dataclasses.field(default_factory=BlockLoop)
    exchange: Exchange = dataclasses.field(default_factory=Exchange)
    in_halves: bool = False
    """Whether a rank's tokens go in two halves, so that one can travel while the other is multiplied."""
    apply_experts: Callable[[dispatch.Experts, dispatch.Inputs, Array], Array] = dispatch.apply_experts

    def run(self, matmul: Matmul, experts: nnx.Module, x_bsd: Array, chosen_bsc: Array, gates_bsc: Array) -> Array:
        graph, weights = nnx.split(experts)
        grouped = functools.partial(self.grouped_matmul, matmul)

        def compute(weights: Any, rows: Array, gates: Array, blocks: Blocks) -> Array:
            projections = _ExpertProjections(grouped, blocks)
            return projections.gated(nnx.merge(graph, weights)(rows, projections), gates)

        here = len(jax.tree.leaves(weights)[0])
        x_td, chosen_tc, gates_tc = (each.reshape(-1, each.shape[-1]) for each in (x_bsd, chosen_bsc, gates_bsc))
        these = dispatch.Experts(compute, here, self.grouped_matmul.block_size, self.exchange, self.in_halves)
        with within("routed_experts"):
            out_td = self.apply_experts(these, dispatch.Inputs(weights, x_td, gates_tc), chosen_tc)
        return keep(out_td, "costly").reshape(x_bsd.shape)


class _ExpertProjections(Projections):
    """For rows that are sorted by expert. `dispatch` all-gathers them over `tp`, and reduce-scatters the results."""

    def __init__(
        self, grouped_matmul: Callable[[Array, list[Array], Blocks, int], list[Array]], blocks: Blocks
    ) -> None:
        self._grouped_matmul, self._blocks = grouped_matmul, blocks
        self._latest_out: tuple[Array, Array, Parameter, Parameter | None] | None = None

    def project_in(self, x_bsd: Array, *weights_df: Parameter) -> list[Array]:
        return keep(self._multiply(x_bsd, weights_df, 1), "costly")

    def add_bias_in(self, x_bsf: Array, bias_f: Parameter) -> Array:
        return (x_bsf + self._of_each_row(bias_f, len(x_bsf))).astype(x_bsf.dtype)

    def project_out(self, x_bsf: Array, weight_fd: Parameter, bias: Parameter | None = None) -> Array:
        out = keep(self._partial(x_bsf, weight_fd, bias, 1.0), "costly")
        self._latest_out = out, x_bsf, weight_fd, bias
        return out

    def gated(self, out: Array, gates: Array) -> Array:
        """What the experts returned, times each row's gate.

        If that came straight from `project_out`, the gates go on its input. Then their gradient does not need the
        wide output, which is neither saved nor made again.
        """
        if self._latest_out is None or self._latest_out[0] is not out:
            return (out * gates).astype(out.dtype)
        return self._partial(*self._latest_out[1:], gates)

    def _partial(self, x: Array, weight: Parameter, bias: Parameter | None, gates: Array | float) -> Array:
        (out,) = self._multiply((x * gates).astype(x.dtype), [weight], 2)
        if bias is None:
            return out
        # The tp ranks' results are summed, so only the first adds the bias.
        return (out + self._of_each_row(bias, len(x)) * gates * (collectives.rank(TENSOR) == 0)).astype(out.dtype)

    def _multiply(self, x: Array, weights: Sequence[Parameter], split_dimension: int) -> list[Array]:
        matrices, adapters = zip(*map(take_apart, weights), strict=True)
        with experts_scope(self._blocks.expected * len(x) / len(self._blocks.group), matrices[0].shape):
            outs = self._grouped_matmul(x, list(matrices), self._blocks, split_dimension)
        return [out if it is None else out + self._low_rank(x, it) for out, it in zip(outs, adapters, strict=True)]

    def _low_rank(self, x: Array, adapter: Adapted) -> Array:
        a, b = (
            it.at[self._blocks.group].get(mode="fill", fill_value=0).astype(x.dtype) for it in (adapter.a, adapter.b)
        )
        return ((x.reshape(len(a), -1, x.shape[-1]) @ a * adapter.scale) @ b).reshape(len(x), -1)

    def _of_each_row(self, bias: Parameter, rows: int) -> Array:
        """The bias of each row's expert. Unused rows get none, so their garbage stays out of the bias's gradient."""
        of_block = bias[...].at[self._blocks.group].get(mode="fill", fill_value=0)
        return jnp.repeat(of_block, rows // len(of_block), 0)
