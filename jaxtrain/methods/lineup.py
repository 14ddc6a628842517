"""One method for each kind of work, and the candidates that it is chosen from."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.job import xla
from jaxtrain.kernels import mxfp8, ragged_dot
from jaxtrain.kernels.attention import AttentionKernel
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.flop_labels import LabelledAttention
from jaxtrain.kernels.fp8 import choose_matmul
from jaxtrain.kernels.grouped_matmul import BlockLoop, GroupedMatmul
from jaxtrain.kernels.linear_recurrences import LinearRecurrence
from jaxtrain.kernels.wide_heads import UnlessTooWide
from jaxtrain.parallel.context.attention import attend
from jaxtrain.parallel.context.recurrence import recur
from jaxtrain.parallel.expert.exchange import Exchange
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.parallel.operations import Methods
from jaxtrain.parallel.tensor.delayed_fp8 import DelayedFp8
from jaxtrain.parallel.tensor.fp8_projections import Fp8TensorParallel
from jaxtrain.parallel.tensor.projections import TensorParallel


@dataclasses.dataclass(frozen=True)
class Lineup:
    """By default, the portable methods."""

    attention: AttentionKernel = dataclasses.field(default_factory=BlockwiseAttention)
    grouped_matmul: GroupedMatmul = dataclasses.field(default_factory=BlockLoop)
    exchange: Exchange = dataclasses.field(default_factory=Exchange)
    scaled_matmul: mxfp8.ScaledMatmul = mxfp8.in_bf16
    recurrence: Callable[..., LinearRecurrence] | None = None
    """A fused kernel, for the linear recurrences that it takes."""
    tp_overlap: bool | str | None = None
    """None leaves `parallel.tp_overlap` as it is."""
    unroll: bool | None = None
    """Likewise for `train.unroll`."""

    def applied_to(self, config: Config) -> Config:
        if self.unroll is not None and self.unroll != bool(config.train.unroll):
            config = config.with_value("train.unroll", self.unroll)
        if self.tp_overlap in (None, config.parallel.tp_overlap):
            return config
        return config.replace(parallel={"tp_overlap": self.tp_overlap})

    def for_layers(self, config: Config, fp8_ranges: Array | None = None) -> Methods:
        """Without `fp8_ranges`, as when nothing trains, delayed scales give way to those of the values at hand."""
        across_ranks = functools.partial(
            attend, LabelledAttention(UnlessTooWide(self.attention)), config.parallel.context
        )
        matmul = choose_matmul(config.train.precision, config.train.fp8_scaling)
        if config.train.fp8_scaling == "mx":
            matmul = functools.partial(mxfp8.matmul, self.scaled_matmul)
        projections = Fp8TensorParallel(matmul) if config.holds_fp8_weights else TensorParallel(matmul)
        if fp8_ranges is not None:
            projections = DelayedFp8(matmul, fp8_ranges)
        in_halves = config.splits_work and not config.runs_halves(config.micro_batch)
        experts = ExpertMethods(self.grouped_matmul, self.exchange, in_halves)
        return Methods(
            across_ranks, config.data.seq_len, projections, experts, functools.partial(recur, kernel=self.recurrence)
        )

    @property
    def compiler_options(self) -> dict[str, Any]:
        of_experts = ragged_dot.CUDNN_OPTIONS if self.grouped_matmul.name == "cudnn" else {}
        return of_experts | xla.not_set_by_user(xla.UNROLLED_OPTIONS if self.unroll else {})


def work_of(field: str) -> str:
    """A field of `Lineup`, as messages name it."""
    return "the layers" if field == "unroll" else field.replace("_", " ")


class Method(NamedTuple):
    name: str
    """As the contest's key takes it."""
    build: Callable[[], Any]
    """Called only for a method that is used or tried, since kernels are slow to import."""
    limit: str | None = None
    """Why it cannot serve this run, if it cannot."""
    only_if_faster: bool = False
    """Whether it must win a timing, or be named. The rule never takes it."""


@dataclasses.dataclass(frozen=True)
class Contest:
    """The methods for one kind of work."""

    field: str
    """Of `Lineup`."""
    key: str
    """The setting by which a user names a method."""
    methods: list[Method]
    """Usually fastest first. Those with a limit are left out."""
    twin: Method
    """The portable method, which the others must agree with."""
    is_named: bool = False
    notices: tuple[str, ...] = ()
    check: Callable[[Lineup, Mesh], str | None] = lambda lineup, mesh: None
    """What is wrong with a lineup's method on small inputs, made to show what a large trial takes for rounding."""

    @property
    def work(self) -> str:
        return work_of(self.field)

    @property
    def usual(self) -> list[Method]:
        return [method for method in self.methods if not method.only_if_faster]
