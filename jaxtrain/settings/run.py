"""The whole of a run's settings, and the quantities that follow from them."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, model_validator

from jaxtrain import schedules
from jaxtrain.errors import InputError
from jaxtrain.settings import versions
from jaxtrain.settings.checkpoint import CheckpointConfig
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.settings.data import DataConfig
from jaxtrain.settings.lora import LoraConfig, Tuning
from jaxtrain.settings.mesh import REMAINING, MeshShape
from jaxtrain.settings.model import ModelConfig
from jaxtrain.settings.section import Section
from jaxtrain.settings.training import OptimizerConfig, ParallelConfig, TrainConfig

# A pass of this many tokens keeps a GPU's matmuls busy; more only costs memory.
TOKENS_PER_PASS = 4096
# With this many micro-batches per stage, a pipeline idles under a quarter of its busy time.
MICRO_BATCHES_PER_STAGE = 4
# The replies that one rank samples at a time. Beyond this, a step is bound by its matmuls.
MOST_SLOTS = 256


def deferring_pays(micro_batches: Any, stages: Any, model: ModelConfig) -> Any:
    """Whether a schedule that splits backward does so. Takes arrays too.

    Waiting for the weight pass takes much memory, and copies that cost about 2% of a step. With many micro-batches
    the bubble that it fills is less than that, and sooner with experts, whose gradients never wait.
    """
    return micro_batches < (8 if model.experts else 32) * stages


@dataclasses.dataclass(frozen=True)
class _Unset:
    """Keeps the unset keys out of comparisons: configs with the same values are equal, whether given or default."""

    keys: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


class Config(Section):
    """Everything that defines a run. The derived properties need a mesh with no -1 in it: see `resolve`."""

    version: Annotated[int, BeforeValidator(versions.upgrade)] = versions.VERSION
    """The format of this file. Older ones open too."""
    mesh: Annotated[MeshShape, PlainValidator(MeshShape.parse), PlainSerializer(str)] = MeshShape(dp=REMAINING)
    """As `--mesh`."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    _unset: _Unset = _Unset()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.data.phases and self.data.phases[0].step == 1 and not self.checkpoint.load:
            raise InputError(
                "data.phases: only a branch can have a phase at step 1; step 2 would work. "
                "A run starts with train.global_batch and the weights of data.train."
            )
        if self.lora.rank and self.optimizer.name == "muon":
            raise InputError(
                "optimizer.name=muon updates no adapter, only whole matrices. optimizer.name=adamw would work."
            )
        return self

    def replace(self, mesh: MeshShape | str | None = None, **sections: dict[str, Any]) -> "Config":
        """A copy with some keys changed: `config.replace(mesh="tp=2", parallel={"zero": 3})`."""
        changes: dict[str, Any] = {} if mesh is None else {"mesh": MeshShape.parse(mesh)}
        for name, keys in sections.items():
            section = getattr(self, name)
            changes[name] = type(section).model_validate({**section.model_dump(), **keys})
        named = {f"{name}.{key}" for name, keys in sections.items() for key in keys}
        copy = self.model_copy(update=changes)
        return copy.with_unset(self.unset - named) if named & self.unset else copy

    def with_value(self, key: str, value: Any) -> Self:
        """As `replace`, but the section's other keys stay open to the planner."""
        name, _, field = key.partition(".")
        section = getattr(self, name)
        checked = getattr(type(section).model_validate(section.model_dump() | {field: value}), field)
        copy = self.model_copy(update={name: section.model_copy(update={field: checked})})
        return copy.with_unset(self.unset - {key})

    def for_platform(self, platform: str) -> Self:
        """With the precision settled: on GPUs, a Hugging Face model trains in bf16 unless the user names another."""
        if not (self.model.init_from or self.model.like) or "train.precision" not in self.unset:
            return self
        return self.with_value("train.precision", "bf16" if platform == "gpu" else self.train.precision)

    @property
    def unset(self) -> frozenset[str]:
        """The keys, such as `data.seq_len`, that the user left to a default or a preset."""
        return self._unset.keys

    def leaves_open(self, key: str) -> bool:
        """Whether it is unset, or null."""
        section, _, name = key.partition(".")
        return key in self.unset or getattr(getattr(self, section), name) is None

    def with_unset(self, keys: Iterable[str]) -> Self:
        copy = self.model_copy()
        copy._unset = _Unset(frozenset(keys))
        return copy

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.lora.rank, self.lora.scale, self.lora.targets, self.train.freeze, self.lora.tokens or ())

    @property
    def chunks(self) -> int:
        """Groups of layers per stage; one stage has nothing to interleave."""
        if self.mesh.pp == 1:
            return 1
        return self.parallel.chunks or schedules.default_chunks(self.parallel.schedule)

    @property
    def aligned(self) -> bool:
        """Whether all stages must run the same kind of pass in each tick, because ring attention calls `ppermute`."""
        return self.mesh.pp > 1 and self.mesh.cp > 1 and self.parallel.context == "ring"

    @property
    def layers_communicate(self) -> bool:
        """Whether a pipeline's layers have collectives. A GPU runs one at a time, so no send can then overlap them."""
        mesh = self.mesh
        return mesh.pp > 1 and (mesh.tp * mesh.cp * mesh.ep > 1 or (self.parallel.zero >= 2 and mesh.dp > 1))

    @property
    def ends(self) -> schedules.Ends:
        tables = self.parallel.tables if self.mesh.pp > 1 else "split"
        return schedules.Ends(embedding=tables != "split", head=tables == "ends")

    @property
    def overlaps(self) -> bool:
        """Whether the layers' collectives are paired with their matmuls."""
        return self.mesh.tp * self.mesh.ep > 1 and bool(self.parallel.tp_overlap)

    @property
    def splits_work(self) -> bool:
        """Whether they also get halves to pair: of a micro-batch's rows, or failing that of the experts' tokens."""
        return self.overlaps and self.parallel.tp_overlap != "unsplit"

    def runs_halves(self, micro_batch: int) -> bool:
        """Whether the layers take such a micro-batch as two halves of its rows."""
        return self.splits_work and micro_batch % 2 == 0

    @property
    def unrolls(self) -> bool:
        """A pipeline's stages learn only at run time which layers and buffers a pass takes, so they keep the loop."""
        return bool(self.train.unroll) and self.mesh.pp == 1

    @property
    def holds_fp8_weights(self) -> bool:
        """Whether the layers' matrices are rounded once a step. With tiles or blocks they are rounded at each use."""
        return self.train.precision == "fp8" and self.train.fp8_scaling in ("tensor", "delayed")

    def padded_rows(self, rows: int) -> int:
        """The rows that the devices hold for `rows` sequences: more only under `train.pad_batch`."""
        return rows + -rows % (self.mesh.batch_ranks * (self.train.micro_batch or 1))

    @property
    def needs_padding(self) -> bool:
        """Whether any step's batch has spare rows."""
        return any(self.padded_rows(rows) > rows for rows in self.data.batch_sizes(self.train.global_batch))

    def micro_batch_for(self, rows: int) -> int:
        """Sequences per rank per pass, in a step of `rows` sequences."""
        if self.train.micro_batch:
            return self.train.micro_batch
        per_rank, stages = self.padded_rows(rows) // self.mesh.batch_ranks, self.mesh.pp
        most = min(per_rank, TOKENS_PER_PASS * self.mesh.cp * self.mesh.tp // self.data.seq_len)
        if stages > 1:
            most = min(most, per_rank // (MICRO_BATCHES_PER_STAGE * stages))
        return next((size for size in range(most, 1, -1) if per_rank % size == 0), 1)

    def micro_batches_for(self, rows: int) -> int:
        return self.padded_rows(rows) // self.mesh.batch_ranks // self.micro_batch_for(rows)

    def table_for(self, rows: int) -> schedules.Table:
        """The pipeline table that a step of `rows` sequences runs."""
        micro_batches = self.micro_batches_for(rows)
        defers = bool(deferring_pays(micro_batches, self.mesh.pp, self.model))
        return schedules.build(self.parallel.schedule, self.mesh.pp, micro_batches, self.chunks, self.aligned, defers)

    @property
    def micro_batch(self) -> int:
        return self.micro_batch_for(self.train.global_batch)

    @property
    def micro_batches(self) -> int:
        return self.micro_batches_for(self.train.global_batch)
