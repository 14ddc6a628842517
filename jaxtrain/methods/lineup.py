"""One method for each kind of work, and the candidates that it is chosen from."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.kernels import ragged_dot
from jaxtrain.kernels.attention import AttentionKernel
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.fp8 import choose_matmul
from jaxtrain.kernels.grouped_matmul import BlockLoop, GroupedMatmul
from jaxtrain.parallel.context.attention import attend
from jaxtrain.parallel.expert.exchange import Exchange, in_blocks
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.parallel.operations import Methods
from jaxtrain.parallel.tensor.fp8_projections import Fp8TensorParallel
from jaxtrain.parallel.tensor.projections import OverlappedTensorParallel, TensorParallel


@dataclasses.dataclass(frozen=True)
class Lineup:
    """By default, the portable methods."""

    attention: AttentionKernel = dataclasses.field(default_factory=BlockwiseAttention)
    grouped_matmul: GroupedMatmul = dataclasses.field(default_factory=BlockLoop)
    exchange: Exchange = in_blocks
    halves_from_bytes: float = math.inf
    """See `ExpertMethods`."""
    tp_overlap: bool | None = None
    """None leaves `parallel.tp_overlap` as it is."""

    def applied_to(self, config: Config) -> Config:
        """The overlap also shapes a pipeline's table, so it has to be in the config."""
        if self.tp_overlap in (None, config.parallel.tp_overlap):
            return config
        return config.replace(parallel={"tp_overlap": self.tp_overlap})

    def for_layers(self, config: Config) -> Methods:
        projections = OverlappedTensorParallel if config.parallel.tp_overlap else TensorParallel
        if config.holds_fp8_weights:
            projections = Fp8TensorParallel
        across_ranks = functools.partial(attend, self.attention, config.parallel.context)
        matmul = choose_matmul(config.train.precision, config.train.fp8_scaling)
        experts = ExpertMethods(self.grouped_matmul, self.exchange, self.halves_from_bytes)
        return Methods(across_ranks, config.data.seq_len, projections(matmul), experts)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return ragged_dot.CUDNN_OPTIONS if self.grouped_matmul.name == "cudnn" else {}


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
        return self.field.replace("_", " ")

    @property
    def usual(self) -> list[Method]:
        return [method for method in self.methods if not method.only_if_faster]
