"""Where every weight lives: the one table from logical axes to mesh axes, and what follows from it."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxtrain.families.registry import blueprint_of
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.model.predictors import GROUP
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.costing.head import layers_like_the_head
from jaxtrain.parallel.pipeline.stages import Chunk, LayerSlots, deal_layers, slots_of
from jaxtrain.settings.run import Config

Axes = tuple[str, ...]

# Outermost first. Two of the user's axes are two axes each inside:
#   dp = replica × dp    ZeRO shards within a group (dp) and replicates across groups (replica)
#   tp = tp × kv_copy    once tp exceeds the key/value heads, kv_copy ranks share each head
MESH_AXES: Axes = ("pp", "replica", "dp", "ep", "cp", "tp", "kv_copy")
TENSOR: Axes = ("tp", "kv_copy")
VOCABULARY: Axes = ("pp", *TENSOR)
BATCH: Axes = ("replica", "dp", "ep")
CP: Axes = ("cp",)
ZERO: Axes = ("dp", "ep", "cp")

# ZeRO then splits one more dimension, over those of its axes that the weight does not use yet.
RULES: dict[str, Axes] = {
    "layer": ("pp",),
    "vocab": VOCABULARY,
    "heads": TENSOR,
    "kv_heads": ("tp",),
    "mlp": TENSOR,
    "shared_mlp": TENSOR,
    "expert": ("ep",),
}


def tensor_axis_sizes(tp: int, kv_heads: int) -> dict[str, int]:
    return {"tp": min(tp, kv_heads), "kv_copy": tp // min(tp, kv_heads)}


@functools.lru_cache(maxsize=64)
def axes_split_by_tp(blueprint: Blueprint) -> list[tuple[str, str, int]]:
    """Each weight's name, axis and size that `tp` must divide."""
    return [
        (name, axis, size)
        for name, weight in blueprint.weights.items()
        for axis, size in zip(weight.axes, weight.shape, strict=True)
        if RULES.get(axis) == TENSOR
    ]


def zero_dimension(weight: Weight) -> int | None:
    """The one that ZeRO splits: `hidden`, or else a matrix's largest that nothing else splits."""
    if "hidden" in weight.axes:
        return weight.axes.index("hidden")
    free = [dimension for dimension, axis in enumerate(weight.axes) if axis not in RULES]
    return max(free, key=weight.shape.__getitem__, default=None) if weight.low_precision else None


def defers_gradient(weight: Weight) -> bool:
    """Whether a split backward leaves it to the weight pass. An expert's would keep all of the experts' rows."""
    return weight.role == "matrix"


@dataclasses.dataclass(frozen=True)
class Split:
    """How one weight is cut up. Axes of size 1 are left out everywhere."""

    weight: Weight
    padded_shape: tuple[int, ...]
    """The global shape of the master weight, its gradient and its optimizer state."""
    spec: tuple[Axes, ...]
    """The mesh axes that split each dimension of that shape."""
    shard_shape: tuple[int, ...]
    """One device's part of the master weight."""
    working_shape: tuple[int, ...]
    """What one device computes with, once ZeRO's shards are gathered."""
    zero_axes: Axes
    copy_axes: Axes
    """The axes along which even the master weight is replicated."""
    stage_axes: Axes = ()
    """`pp` for a table that one stage computes with. Every stage still holds a share of its master weight."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The placement of a resolved config's weights on its mesh."""

    config: Config

    @functools.cached_property
    def axis_sizes(self) -> dict[str, int]:
        mesh = self.config.mesh
        group = self.config.parallel.zero_group or mesh.dp
        tensor = tensor_axis_sizes(mesh.tp, self.config.model.kv_heads)
        sizes = (mesh.pp, mesh.dp // group, group, mesh.ep, mesh.cp, *tensor.values())
        return dict(zip(MESH_AXES, sizes, strict=True))

    def live(self, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if self.axis_sizes[axis] > 1)

    def ranks(self, axes: Axes) -> int:
        return math.prod(self.axis_sizes[axis] for axis in axes)

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        return blueprint_of(self.config.model, self.config.tuning)

    @property
    def layers_by_chunk(self) -> dict[Chunk, range]:
        config = self.config
        return deal_layers(
            config.model.depth, config.parallel.schedule, config.mesh.pp, config.chunks, self.head_layers
        )

    @property
    def head_layers(self) -> int:
        """How many layers the last stage gives up for the head."""
        return self.config.ends.head * layers_like_the_head(self.blueprint, self.config.train.precision)

    def vocabulary_axes(self, table: str) -> Axes:
        """Those that split the rows that are computed with."""
        ends = self.config.ends
        return TENSOR if (ends.head if table == self.blueprint.head else ends.embedding) else VOCABULARY

    @functools.cached_property
    def layer_slots(self) -> dict[str, LayerSlots]:
        return slots_of(self.blueprint.layers_by_group, self.layers_by_chunk) | self._carried_slots()

    def _carried_slots(self) -> dict[str, LayerSlots]:
        """Predictors that do not run are only stored, spread over the stages."""
        model = self.config.model
        if model.mtp_layers == model.predictors:
            return {}
        layers = np.array_split(np.arange(model.layers, model.layers + model.mtp_layers), self.config.mesh.pp)
        dealt = {(stage, 0): its.tolist() for stage, its in enumerate(layers)}
        return slots_of({GROUP: self.blueprint.layers_of(GROUP)}, dealt)

    @functools.cached_property
    def splits(self) -> dict[str, Split]:
        return {name: self._split(name, weight) for name, weight in self.blueprint.weights.items()}

    def _split(self, name: str, weight: Weight) -> Split:
        spec = [self.live(RULES.get(axis, ())) for axis in weight.axes]
        used = {axis for axes in spec for axis in axes}
        working = list(map(working_size, weight.axes, weight.shape, map(self.ranks, spec)))
        if weight.group:
            working[0] = self.layer_slots[weight.group].slots_per_stage
        shard = list(working)
        stage_axes: Axes = ()
        if "vocab" in weight.axes and self.vocabulary_axes(name) == TENSOR:
            # With `pp` innermost, gathering over it gives a `tp` rank consecutive ids.
            stage_axes, spec[0], working[0] = ("pp",), self.live((*TENSOR, "pp")), working[0] * self.axis_sizes["pp"]
        zero_axes: Axes = ()
        is_sharded = self.config.parallel.zero or (weight.group and weight.group not in self.blueprint.layers_by_group)
        if is_sharded and (dimension := zero_dimension(weight)) is not None:
            spec[dimension] = zero_axes = tuple(axis for axis in self.live(ZERO) if axis not in used)
            shard[dimension] = math.ceil(shard[dimension] / self.ranks(zero_axes))
        padded = tuple(size * self.ranks(axes) for size, axes in zip(shard, spec, strict=True))
        copies = tuple(axis for axis in self.live(MESH_AXES) if axis not in used and axis not in zero_axes)
        return Split(weight, padded, tuple(spec), tuple(shard), tuple(working), zero_axes, copies, stage_axes)


def working_size(axis: str, size: int, ranks: Any) -> Any:
    """One rank's part of a weight's axis, with padding. `ranks` may be an array."""
    # Tensor cores want a multiple of 16; a small vocabulary is not worth the padding.
    multiple = 16 if axis == "vocab" and size >= 8192 else 1
    return -(-size // (ranks * multiple)) * multiple


def zigzag_pieces(cp: int) -> list[tuple[int, int]]:
    """The two of a row's 2·cp pieces that each rank holds: an early and a late one, for equal causal work."""
    return [(rank, 2 * cp - 1 - rank) for rank in range(cp)]
