"""Many layouts of one model side by side, so that one pass of array arithmetic predicts them all."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain import schedules
from jaxtrain.config import Config, ModelConfig
from jaxtrain.families.registry import blueprint_of
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.parallel.data.zero import is_held_in_fp8
from jaxtrain.planner.costs import pipelines
from jaxtrain.planner.costs.groups import Layers
from jaxtrain.planner.costs.shards import FP32, Shards, shards_of
from jaxtrain.planner.hardware.profiles import Cluster
from jaxtrain.planner.hardware.rates import Values
from jaxtrain.schedules.generators import SCHEDULES
from jaxtrain.tracing.saving import SAVED

RECOMPUTE = tuple(SAVED)
CONTEXT = ("ring", "all_gather", "ulysses")
OFFLOAD = ("none", "activations", "optimizer", "both")


class Choices(NamedTuple):
    """What a layout chooses. `recompute`, `schedule`, `context` and `offload` are indices into their names."""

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
            tp_overlap=parallel.tp_overlap,
            recompute_layers=config.train.recompute_layers or 0,
            offload=OFFLOAD.index(config.train.offload),
        )

    def take(self, rows: Values) -> "Choices":
        return Choices(*(column[rows] for column in self))


@dataclasses.dataclass(frozen=True)
class Layouts:
    config: Config
    """Gives what all share: the model, the sequence length, the precision and the optimizer."""
    choices: Choices
    cluster: Cluster
    """Only for what shapes the program: the kernels that its GPUs have, and the size of a node."""
    simulated: pipelines.Outline | None = None

    @classmethod
    def of(cls, configs: Sequence[Config], cluster: Cluster) -> "Layouts":
        outlines = [
            pipelines.outline(c.parallel.schedule, c.mesh.pp, c.micro_batches, c.chunks, c.aligned) for c in configs
        ]
        choices = Choices(*np.array([Choices.of(config) for config in configs], float).T)
        return cls(configs[0], choices, cluster, pipelines.Outline(*np.array(outlines, float).T))

    @functools.cached_property
    def by_layer(self) -> tuple["Layouts", Values]:
        """Fewer layouts, in which a layer costs the same as in these; and each one's place among them.

        Neighbours in a search differ in their schedule, of which a layer notices little.
        """
        if self.simulated:
            return self, slice(None)
        choices = self.choices
        noticed = {
            "schedule": self.schedule_has("splits_backward"),
            "chunks": choices.chunks * choices.recompute_layers,
        }
        columns = np.array(choices._replace(**noticed))
        is_first = np.concatenate([[True], (columns[:, 1:] != columns[:, :-1]).any(0)])
        return dataclasses.replace(self, choices=choices.take(is_first)), is_first.cumsum() - 1

    @property
    def model(self) -> ModelConfig:
        return self.config.model

    @property
    def itemsize(self) -> int:
        """Of activations between the matmuls."""
        return FP32 if self.config.train.precision == "fp32" else 2

    def runs_of(self, kind: str) -> int:
        """How often a step runs this pass on each micro-batch. DPO first scores its pairs."""
        return 1 + (kind == "forward" and self.config.train.objective == "dpo")

    def held_itemsize(self, shards: Shards) -> int:
        """Of a working weight."""
        if self.config.holds_fp8_weights and is_held_in_fp8(shards.like):
            return 1
        return self.itemsize if shards.large else FP32

    @functools.cached_property
    def gpus(self) -> Values:
        return math.prod(self.choices[:5])

    @functools.cached_property
    def length(self) -> Values:
        """Of one `cp` rank's part of a sequence."""
        return self.config.data.seq_len / self.choices.cp

    @functools.cached_property
    def tokens(self) -> Values:
        """In one pass on one `tp` group."""
        return self.choices.micro_batch * self.length

    @property
    def tokens_per_gpu(self) -> Values:
        return self.tokens * self.choices.micro_batches / (self.choices.tp * self.choices.pp)

    @functools.cached_property
    def activation_bytes(self) -> Values:
        """Of the residual stream, gathered over `tp`."""
        return self.tokens * self.model.hidden * self.itemsize

    @functools.cached_property
    def vocab_rows(self) -> Values:
        multiple = 16 if self.model.vocab >= 8192 else 1
        return np.ceil(self.model.vocab / (self.choices.tp * self.choices.pp) / multiple) * multiple

    @functools.cached_property
    def loss_chunks(self) -> Values:
        return np.ceil(self.tokens / max(self.model.hidden, 256))

    @functools.cached_property
    def loss_chunk_tokens(self) -> Values:
        return np.ceil(self.tokens / self.loss_chunks)

    @functools.cached_property
    def chunk_layers(self) -> Values:
        return np.ceil(self.model.layers / (self.choices.pp * self.choices.chunks))

    def uses(self, context: str) -> Values:
        return (self.choices.cp > 1) & (self.choices.context == CONTEXT.index(context))

    @functools.cached_property
    def hops(self) -> Values:
        """The other ranks' keys that attention visits one after the other."""
        return (self.choices.cp - 1) * ~self.uses("ulysses")

    @functools.cached_property
    def single_pass(self) -> Values:
        return self.choices.pp * self.choices.micro_batches == 1

    def recomputes(self, recompute: str) -> Values:
        return self.choices.recompute == RECOMPUTE.index(recompute)

    def offloads(self, what: str) -> Values:
        return (self.choices.offload == OFFLOAD.index(what)) | (self.choices.offload == OFFLOAD.index("both"))

    def schedule_has(self, trait: str) -> Values:
        traits = np.array([getattr(schedule, trait) for schedule in SCHEDULES.values()])
        return traits[self.choices.schedule.astype(int)] & (self.choices.pp > 1)

    @functools.cached_property
    def aligned(self) -> Values:
        return (self.choices.pp > 1) & (self.uses("ring") | (self.choices.tp > 1) & (self.choices.tp_overlap > 0))

    @functools.cached_property
    def outline(self) -> pipelines.Outline:
        if self.simulated:
            return self.simulated
        choices = self.choices
        columns = np.zeros((len(pipelines.Outline._fields), len(choices.pp)))
        schedule = np.where(choices.pp > 1, choices.schedule, schedules.NAMES.index("1f1b"))
        sizes = np.array([choices.pp, choices.micro_batches, choices.chunks], int)
        for index, name in enumerate(schedules.NAMES):
            if (rows := schedule == index).any():
                stages, count, chunks = sizes[:, rows]
                columns[:, rows] = pipelines.extrapolated(name, stages, count, chunks, self.aligned[rows])
        return pipelines.Outline(*columns)

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        return blueprint_of(self.model, self.config.tuning)

    @functools.cached_property
    def axis_sizes(self) -> dict[str, Values]:
        """Of the mesh axes that split a weight's own axes."""
        choices, kv_ranks = self.choices, np.minimum(self.choices.tp, self.model.kv_heads)
        return {"pp": choices.pp, "ep": choices.ep, "tp": kv_ranks, "kv_copy": choices.tp / kv_ranks}

    @functools.cached_property
    def groups(self) -> list[Layers]:
        return [Layers(self, group) for group in self.blueprint.groups]

    @functools.cached_property
    def outer_shards(self) -> list[Shards]:
        """Of the weights outside the layers."""
        return shards_of(self, (weight for weight in self.blueprint.weights.values() if not weight.stacked))

    @functools.cached_property
    def head(self) -> Shards:
        return shards_of(self, [self.blueprint.weights[self.blueprint.head]])[0]

    def moment_bytes(self, shards: Shards) -> Values:
        """Muon keeps one moment of a matrix, where AdamW keeps two."""
        has_one = self.config.optimizer.name == "muon" and shards.like.role in ("matrix", "expert")
        return FP32 * shards.like.trains * (1 if has_one else 2) * shards.shard

    @property
    def offloaded_moments(self) -> Values:
        """In bytes."""
        return self.offloads("optimizer") * sum(self.moment_bytes(it) * layers for it, layers in self.all_shards)

    @property
    def all_shards(self) -> list[tuple[Shards, Values]]:
        """Each with the number of times that a device holds it."""
        return [(it, 1) for it in self.outer_shards] + [
            (it, group.slots) for group in self.groups for it in group.shards
        ]
