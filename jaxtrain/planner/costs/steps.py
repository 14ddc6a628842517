"""The steps that many layouts run on one cluster."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxtrain.config import Config
from jaxtrain.parallel.costing.layouts import OVERLAP, Choices, Layouts, Values
from jaxtrain.parallel.data import costs as zero
from jaxtrain.parallel.overlap.costs import overlap_on_gpus
from jaxtrain.parallel.pipeline import costs as pipeline
from jaxtrain.parallel.tensor.costs import Logits
from jaxtrain.planner.costs import ends
from jaxtrain.planner.costs.groups import GroupCosts
from jaxtrain.planner.hardware.profiles import Cluster


@dataclasses.dataclass(frozen=True)
class Steps(Layouts):
    cluster: Cluster
    """Only its kernels and the size of its nodes count here. Calibration prices the same steps at other rates."""
    simulated: pipeline.Outline | None = None
    """None in a search, which takes shortcuts: closed forms for the schedules, and few traces of a layer."""

    @classmethod
    def of(cls, configs: Sequence[Config], cluster: Cluster) -> "Steps":
        on_gpus = [Choices.of(config)._replace(tp_overlap=OVERLAP.index(overlap_on_gpus(config))) for config in configs]
        choices = Choices(*np.array(on_gpus, float).T)
        outlines = [
            pipeline.outline(c.parallel.schedule, c.mesh.pp, c.micro_batches, c.chunks, c.aligned, bool(defers))
            for c, defers in zip(configs, Layouts(configs[0], choices).splits_backward, strict=True)
        ]
        return cls(configs[0], choices, cluster, pipeline.Outline(*np.array(outlines, float).T))

    @functools.cached_property
    def by_layer(self) -> tuple["Steps", Values]:
        """The steps in which a layer's costs differ, and each of these steps' index among them.

        Consecutive layouts of a search differ mostly in their schedule, which seldom changes what a layer costs.
        """
        if self.simulated:
            return self, slice(None)
        choices = self.choices
        columns = np.array(
            choices._replace(schedule=self.splits_backward, chunks=choices.chunks * choices.recompute_layers)
        )
        is_first = np.concatenate([[True], (columns[:, 1:] != columns[:, :-1]).any(0)])
        return dataclasses.replace(self, choices=choices.take(is_first)), is_first.cumsum() - 1

    @property
    def tokens_per_gpu(self) -> Values:
        return self.tokens * self.choices.micro_batches / (self.choices.tp * self.choices.pp)

    @functools.cached_property
    def outline(self) -> pipeline.Outline:
        return self.simulated or pipeline.outlines(self)

    @property
    def repeats(self) -> dict[str, Values]:
        """How often a transfer outside the layers recurs, by its `when`."""
        return {"micro_batch": self.choices.micro_batches, "tick": self.outline.ticks, "step": 1}

    @functools.cached_property
    def groups(self) -> list[GroupCosts]:
        return [GroupCosts(self, group, self.cluster, in_search=not self.simulated) for group in self.blueprint.groups]

    def passes(self, group: GroupCosts, kind: str) -> Values:
        """How many of the group's layers a stage runs in a step, with the masked work of an aligned table."""
        masked = getattr(self.outline, f"{kind}_turns") * group.slots.masked_layers
        return self.runs_of(kind) * np.where(self.aligned, masked, group.useful_passes)

    @functools.cached_property
    def stream(self) -> pipeline.StreamBytes:
        return ends.stream_bytes(self)

    @property
    def outer_uses(self) -> ends.Uses:
        return ends.uses_of(self.blueprint, self.config.data.seq_len, self.runs_of("forward"))

    @functools.cached_property
    def tables(self) -> list[zero.Shards]:
        return zero.shards_of(self, self.blueprint.tables)

    @functools.cached_property
    def logits(self) -> Logits:
        return Logits.of(self)

    @functools.cached_property
    def head(self) -> zero.Shards:
        return zero.shards_of(self, [self.blueprint.head])[0]

    @functools.cached_property
    def outer_shards(self) -> list[zero.Shards]:
        """The weights outside the layers."""
        return zero.shards_of(self, (name for name, weight in self.blueprint.weights.items() if not weight.stacked))

    @property
    def all_shards(self) -> list[tuple[zero.Shards, Values]]:
        """All weights, each with the number of layer slots that hold it on a stage."""
        stacked = [(it, group.slots.per_stage) for group in self.groups for it in group.shards]
        return [(it, 1) for it in self.outer_shards] + stacked

    @property
    def offloaded_moment_bytes(self) -> Values:
        return self.offloads("optimizer") * sum(zero.moment_bytes(self, it) * layers for it, layers in self.all_shards)
