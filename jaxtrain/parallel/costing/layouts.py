"""Many layouts of one model, with an array for each setting, so that one formula gives a cost for all of them."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, get_args

import numpy as np

from jaxtrain import schedules
from jaxtrain.families.registry import blueprint_of
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.objectives.registry import forwards_of
from jaxtrain.parallel.costing.head import layers_like_the_head
from jaxtrain.schedules.generators import SCHEDULES
from jaxtrain.settings.model import ModelConfig
from jaxtrain.settings.run import Config, deferring_pays
from jaxtrain.settings.training import ParallelConfig, TrainConfig
from jaxtrain.tracing.saving import SAVED

Values = Any  # A number, or an array with one for each layout.
FP32 = 4
RECOMPUTE = tuple(SAVED)
CONTEXT = get_args(ParallelConfig.model_fields["context"].annotation)
TABLES = get_args(ParallelConfig.model_fields["tables"].annotation)
OVERLAP: tuple[bool | str, ...] = False, True, "unsplit"
OFFLOAD = get_args(TrainConfig.model_fields["offload"].annotation)


class Choices(NamedTuple):
    """The settings in which layouts differ. Those that have names are indices into them."""

    dp: Values
    tp: Values
    cp: Values
    pp: Values
    ep: Values
    zero: Values
    zero_group: Values
    micro_batch: Values
    micro_batches: Values
    recompute: Values
    schedule: Values
    chunks: Values
    context: Values
    tp_overlap: Values
    recompute_layers: Values
    """0 for all."""
    offload: Values
    tables: Values

    @classmethod
    def of(cls, config: Config) -> "Choices":
        parallel = config.parallel
        return cls(
            **config.mesh.sizes,
            zero=parallel.zero,
            zero_group=parallel.zero_group or config.mesh.dp,
            micro_batch=config.micro_batch,
            micro_batches=config.micro_batches,
            recompute=RECOMPUTE.index(config.train.recompute),
            schedule=schedules.NAMES.index(parallel.schedule),
            chunks=config.chunks,
            context=CONTEXT.index(parallel.context),
            tp_overlap=OVERLAP.index(parallel.tp_overlap),
            recompute_layers=config.train.recompute_layers or 0,
            offload=OFFLOAD.index(config.train.offload),
            tables=TABLES.index(parallel.tables),
        )

    def take(self, rows: Values) -> "Choices":
        return Choices(*(column[rows] for column in self))


@dataclasses.dataclass(frozen=True)
class Layouts:
    config: Config
    """What all the layouts share: the model, the sequence length, the precision and the optimizer."""
    choices: Choices

    @property
    def model(self) -> ModelConfig:
        return self.config.model

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        return blueprint_of(self.model, self.config.tuning)

    @property
    def itemsize(self) -> int:
        """The bytes of one entry of an activation."""
        return FP32 if self.config.train.precision == "fp32" else 2

    def runs_of(self, kind: str) -> int:
        """How often a step runs this pass on each micro-batch."""
        return forwards_of(self.config) if kind == "forward" else 1

    @functools.cached_property
    def gpus(self) -> Values:
        return math.prod(self.choices[:5])

    @functools.cached_property
    def axis_sizes(self) -> dict[str, Values]:
        """The mesh axes that split weights, apart from ZeRO's."""
        choices, kv_ranks = self.choices, np.minimum(self.choices.tp, self.model.kv_heads)
        return {"pp": choices.pp, "ep": choices.ep, "tp": kv_ranks, "kv_copy": choices.tp / kv_ranks}

    @functools.cached_property
    def length(self) -> Values:
        """The tokens of one sequence that a `cp` rank holds."""
        return self.config.data.seq_len / self.choices.cp

    @functools.cached_property
    def tokens(self) -> Values:
        """The tokens of one micro-batch that a `tp` group holds."""
        return self.choices.micro_batch * self.length

    @functools.cached_property
    def activation_bytes(self) -> Values:
        """One micro-batch's [tokens, hidden] array, as it is after sequence parallelism's all-gather."""
        return self.tokens * self.model.hidden * self.itemsize

    @functools.cached_property
    def single_pass(self) -> Values:
        """Whether a step is one forward and one backward, with no gradient accumulation and no pipeline."""
        return self.choices.pp * self.choices.micro_batches == 1

    @functools.cached_property
    def aligned(self) -> Values:
        """As `Config.aligned`."""
        return (self.choices.pp > 1) & self.uses("ring")

    @functools.cached_property
    def unrolls(self) -> Values:
        """As `Config.unrolls`."""
        return (self.choices.pp == 1) & bool(self.config.train.unroll)

    @functools.cached_property
    def overlaps(self) -> Values:
        """As `Config.overlaps`."""
        return (self.choices.tp * self.choices.ep > 1) & (self.choices.tp_overlap > 0)

    @functools.cached_property
    def splits_work(self) -> Values:
        """As `Config.splits_work`."""
        return self.overlaps & (self.choices.tp_overlap == OVERLAP.index(True))

    @functools.cached_property
    def halves(self) -> Values:
        """2 where the layers take a micro-batch as two halves of its rows, and otherwise 1."""
        return 1 + (self.splits_work & (self.choices.micro_batch % 2 == 0))

    def owns(self, table: str) -> Values:
        """Whether one stage of a pipeline computes with all of it."""
        least = "ends" if table == self.blueprint.head else "first"
        return (self.choices.pp > 1) & (self.choices.tables >= TABLES.index(least))

    def stages_sharing(self, table: str) -> Values:
        return np.where(self.owns(table), 1, self.choices.pp)

    def share_running(self, table: str) -> Values:
        """The share of the stages that compute with it."""
        return self.stages_sharing(table) / self.choices.pp

    @functools.cached_property
    def head_layers(self) -> Values:
        """As `Layout.head_layers`."""
        return self.owns(self.blueprint.head) * layers_like_the_head(self.blueprint, self.config.train.precision)

    def uses(self, context: str) -> Values:
        return (self.choices.cp > 1) & (self.choices.context == CONTEXT.index(context))

    def recomputes(self, recompute: str) -> Values:
        return self.choices.recompute == RECOMPUTE.index(recompute)

    def offloads(self, what: str) -> Values:
        return (self.choices.offload == OFFLOAD.index(what)) | (self.choices.offload == OFFLOAD.index("both"))

    @functools.cached_property
    def splits_backward(self) -> Values:
        """Whether the weight gradients are a pass of their own, as in zero-bubble schedules."""
        choices = self.choices
        return self.schedule_has("splits_backward") & deferring_pays(choices.micro_batches, choices.pp, self.model)

    def schedule_has(self, trait: str) -> Values:
        traits = np.array([getattr(schedule, trait) for schedule in SCHEDULES.values()])
        return traits[self.choices.schedule.astype(int)] & (self.choices.pp > 1)
