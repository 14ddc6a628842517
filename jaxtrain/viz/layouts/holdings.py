"""Which entries of each weight and activation a device holds."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain.config import Config, resolve
from jaxtrain.errors import InputError
from jaxtrain.families.registry import all_presets
from jaxtrain.parallel import stream
from jaxtrain.parallel.layout import (
    BATCH,
    MESH_AXES,
    RULES,
    TENSOR,
    Axes,
    Layout,
    zero_dimension,
    zigzag_pieces,
)
from jaxtrain.parallel.traced.layer_costs import trace_costs
from jaxtrain.settings.number_ranges import ranges_of
from jaxtrain.viz.layouts.grid import ranks_of

Spans = tuple[range, ...]
Part = dict[str, Spans]
"""For each named dimension of a tensor, the indices held. Padding is left out."""


@dataclasses.dataclass(frozen=True)
class Holding:
    """One device's part of one tensor."""

    shape: tuple[int, ...]
    sizes: dict[str, int]
    """As `shape`, except that `layer` counts all of the model's layers, and not only those that have this tensor."""
    split_by: dict[str, Axes]
    stored: Part
    gathered: Part
    """What the device computes with; more than it stores where ZeRO shards a weight."""
    is_weight: bool = False


@dataclasses.dataclass(frozen=True)
class Device:
    layout: Layout
    index: int

    def rank(self, axes: Axes) -> int:
        return rank_along(self.layout, axes, self.index)

    @property
    def ranks(self) -> dict[str, int]:
        return ranks_of(self.layout.config.mesh, self.index)

    def _layers(self, groups: Iterable[str | None]) -> Spans:
        """Those of these groups' layers that this device has."""
        wanted = {layer for group in self.layout.blueprint.groups if group.name in groups for layer in group.layers}
        stage, chunks = self.rank(("pp",)), self.layout.layers_by_chunk
        return _spans(layer for chunk, held in chunks.items() if chunk[0] == stage for layer in held if layer in wanted)

    def weight(self, name: str) -> Holding:
        split = self.layout.splits[name]
        axes, shape = split.weight.axes, split.weight.shape
        # A square matrix may have the same axis twice.
        names = [axis + "′" * axes[:at].count(axis) for at, axis in enumerate(axes)]
        sizes, split_by = dict(zip(names, shape, strict=True)), dict(zip(names, split.spec, strict=True))
        stored = {
            axis: self._block(sizes[axis], split_by[axis], length)
            for axis, length in zip(names, split.shard_shape, strict=True)
        }
        if split.weight.group:
            sizes["layer"], stored["layer"] = self.layout.config.model.depth, self._layers([split.weight.group])
        axis = names[zero_dimension(split.weight) or 0]
        gathered = stored | {axis: (range(sizes[axis]),)} if split.zero_axes else stored
        return Holding(shape, sizes, split_by, stored, gathered, is_weight=True)

    def activations(self) -> dict[str, Holding]:
        """The main activations of a step, in the order of the forward pass."""
        config, live = self.layout.config, self.layout.live
        model, length = config.model, config.data.seq_len
        piece = length / (2 * config.mesh.cp)
        pieces = zigzag_pieces(config.mesh.cp)[self.rank(("cp",))]
        positions = [at for index in pieces for at in range(int(index * piece), int((index + 1) * piece))]
        between = self._block(len(positions), TENSOR)[0]
        context = (_spans(positions), ("cp",))
        scattered = (_spans(positions[between.start : between.stop]), ("cp", *TENSOR))
        whole = ((range(length),), ())

        rows = config.padded_rows(config.train.global_batch) // config.mesh.batch_ranks
        groups = {group.name: len(group.layers) for group in self.layout.blueprint.groups}

        def holding(
            tokens: tuple[Spans, Axes], axis: str, size: int, axes: Axes, of: Iterable[str] = groups
        ) -> Holding:
            sizes = {"layer": model.depth, "batch": config.train.global_batch, "seq": length, axis: size}
            split_by = {"layer": ("pp",), "batch": BATCH, "seq": tokens[1], axis: axes}
            part = {"layer": self._layers(of), "batch": self._block(sizes["batch"], BATCH, rows), "seq": tokens[0]}
            part[axis] = self._block(size, axes)
            shape = (sum(groups[group] for group in of), *list(sizes.values())[1:])
            if axis == "vocab":
                del sizes["layer"], split_by["layer"], part["layer"]
                shape, part[axis] = shape[1:], self.weight(self.layout.blueprint.head).stored[axis]
            return Holding(shape, sizes, {name: live(by) for name, by in split_by.items()}, part, part)

        blueprint, held = self.layout.blueprint, {}
        shapes = stream.stream_shapes(blueprint, stream.DeviceSizes(length, length), np.float32)
        axes = jax.tree.leaves(stream.width_axes(blueprint, length))
        for (path, value), axis in zip(jax.tree.leaves_with_path(shapes), axes, strict=True):
            name = "between blocks" + f" ({jax.tree_util.keystr(path, simple=True, separator='.')})" * bool(path)
            held[name] = holding(
                context if axis in RULES else scattered, axis, value.size // length, RULES.get(axis, ())
            )
        if attend := [it.name for it in blueprint.groups if trace_costs(blueprint, it, length=length).attention]:
            held["queries"] = holding(context, "heads", model.heads, TENSOR, attend)
            held["keys, values"] = holding(context, "kv_heads", model.kv_heads, ("tp",), attend)
            if config.mesh.cp > 1 and config.parallel.context == "ulysses":
                held["queries in attention"] = holding(whole, "heads", model.heads, (*TENSOR, "cp"), attend)
            if config.mesh.cp > 1 and config.parallel.context == "all_gather":
                held["keys in attention"] = holding(whole, "kv_heads", model.kv_heads, ("tp",), attend)
        widths = _mlp_widths(self.layout)
        for (axis, width), of in widths.items():
            name = "inside the MLP" if axis == "mlp" else "inside the shared experts"
            is_one_of_several = [other for other, _ in widths].count(axis) > 1
            held[f"{name} ({width:,})" if is_one_of_several else name] = holding(context, axis, width, TENSOR, of)
        return held | {"logits": holding(context, "vocab", model.vocab, self.layout.vocabulary_axes(blueprint.head))}

    def _block(self, size: int, axes: Axes, length: int | None = None) -> Spans:
        length = length or size // self.layout.ranks(axes)
        start = self.rank(axes) * length
        return (range(start, min(size, start + length)),) if start < size else ()


def layout_of(config: Config, devices: Sequence[int] | None = None) -> Layout:
    """Checks that there is a mesh to draw, and that it has these devices."""
    if not config.mesh.is_concrete:
        raise InputError(f"mesh {config.mesh} does not say how many devices there are. Give a mesh such as dp=4,tp=2.")
    layout, count = Layout(resolve(config)), config.mesh.devices
    if devices is not None and not (len(devices) and all(0 <= index < count for index in devices)):
        raise InputError(
            f"device {', '.join(map(str, devices)) or 'list'}: mesh {config.mesh} has devices 0 to {count - 1}."
        )
    return layout


def model_name(config: Config) -> str:
    """A preset of one family may lend its sizes to another."""
    model = config.model
    lender = all_presets().get(model.preset or "", {}).get("model", {}).get("family", model.family)
    name = model.source_name or model.family
    return name if lender == model.family or model.init_from else f"{model.family} (sizes of {name})"


def rank_along(layout: Layout, axes: Axes, index: Any) -> Any:
    """A device's place among those that differ along these axes, the first being outermost. `index` may be an array."""
    rank = 0
    for axis in axes:
        stride = layout.ranks(MESH_AXES[MESH_AXES.index(axis) + 1 :])
        rank = rank * layout.axis_sizes[axis] + index // stride % layout.axis_sizes[axis]
    return rank


def unrepeated_weights(layout: Layout) -> list[str]:
    """All weights, but one that several groups of layers have only for the longest of them."""
    weights = layout.blueprint.weights
    firsts: dict[tuple[str, tuple[int, ...]], str] = {}
    for group in sorted(layout.blueprint.groups, key=lambda group: -len(group.layers)):
        for name in group.layer.names:
            firsts.setdefault((name.removeprefix(group.name), weights[name].shape[1:]), name)
    return [name for name, weight in weights.items() if not weight.group or name in firsts.values()]


def in_words(part: Part, of_weight: bool = False) -> str:
    """Along its axis of heads, a weight has each head's features side by side."""
    names = dict.fromkeys(("heads", "kv_heads"), "features") if of_weight else {}

    def words(spans: Spans) -> str:
        each = [f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
        return " and ".join(each) or "none"

    return ", ".join(f"{names.get(axis, axis)} {words(spans)}" for axis, spans in part.items())


def _mlp_widths(layout: Layout) -> dict[tuple[str, int], set[str]]:
    """The groups that have each MLP. An expert's is left out: its rows are whichever tokens the router sends it."""
    widths: dict[tuple[str, int], set[str]] = {}
    for weight in layout.blueprint.weights.values():
        for axis, size in zip(weight.axes, weight.shape, strict=True):
            if weight.group and axis in ("mlp", "shared_mlp") and "expert" not in weight.axes:
                widths.setdefault((axis, size), set()).add(weight.group)
    return widths


def _spans(indices: Iterable[int]) -> Spans:
    """The indices as runs of consecutive numbers."""
    return tuple(range(first, last + 1) for first, last in ranges_of(indices))
