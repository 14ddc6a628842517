"""Each weight's and activation's shards, device by device."""

import fnmatch
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.config import Config
from jaxtrain.errors import InputError, suggest
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.layout import Axes
from jaxtrain.viz.layouts.canvas import Canvas
from jaxtrain.viz.layouts.grid import OUTERMOST_FIRST
from jaxtrain.viz.layouts.holdings import Device, Holding, Part, in_words, layout_of, model_name, unrepeated_weights
from jaxtrain.viz.picture import BLUE, FAINT, INK, MUTED, PALETTE, PAPER, Picture, heading, tint

MOST_COLUMNS = 16
STRIP, GAP = 4, 14
# A tensor's last two dimensions are the box; these, where they are split, are strips beside it.
STRIPS = {
    "layer": "on the left marks its layers",
    "expert": "on top marks its experts",
    "batch": "on top marks its rows of the batch",
}


class Frame(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def weights(config: Config, names: Sequence[str] | None = None, devices: Sequence[int] | None = None) -> Picture:
    """One row per weight, one column per device. `names` may hold patterns; `["*"]` shows every weight.

    By default, it shows the first of the weights that have the same axes.
    """
    shown = _devices(config, devices)
    layout = shown[0].layout
    known = layout.splits
    if names is None:
        candidates = [name for name in unrepeated_weights(layout) if not known[name].weight.steer]
        firsts = {_kind(layout.blueprint.weights[name]): name for name in reversed(candidates)}
        names = list(firsts.values())
    patterns = [names] if isinstance(names, str) else names
    for pattern in patterns or [""]:
        if not fnmatch.filter(known, pattern):
            raise InputError(f"no weight is named {pattern!r}. {suggest(pattern, known)}")
    chosen = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    prefix = "layers." * (len(layout.blueprint.groups) == 1)
    rows = {name.removeprefix(prefix): [device.weight(name) for device in shown] for name in chosen}
    zero = config.parallel.zero
    lines = ["Each box is a whole weight; the coloured part is this device's."]
    if any(row[0].stored != row[0].gathered for row in rows.values()):
        when = "a layer at a time" if zero == 3 else "once a step"
        lines.append(f"Solid: what it stores, with the optimizer's state for that. Pale: gathered {when} to compute.")
    return _draw(shown, rows, f"Weights of {_subject(shown)}, ZeRO-{zero}", lines)


def activations(config: Config, devices: Sequence[int] | None = None) -> Picture:
    """One row per activation of the forward pass, one column per device."""
    shown = _devices(config, devices)
    columns = [device.activations() for device in shown]
    lines = ["Each box is a sequence (down) by its features (across); the coloured part is this device's."]
    rows = {name: [column[name] for column in columns] for name in columns[0]}
    return _draw(shown, rows, f"Activations of {_subject(shown)}", lines)


def _kind(weight: Weight) -> tuple[object, ...]:
    return weight.group, weight.axes, weight.trains


def _devices(config: Config, indices: Sequence[int] | None) -> list[Device]:
    layout = layout_of(config, indices)
    return [Device(layout, index) for index in (_first_ranks(config) if indices is None else indices)]


def _first_ranks(config: Config) -> list[int]:
    """As many devices as fit in a row: the first few ranks of every axis, so that each one's effect shows."""
    sizes = [config.mesh.sizes[axis] for axis in OUTERMOST_FIRST]
    counts = [1] * len(sizes)
    for axis in [*reversed(range(len(sizes)))] * MOST_COLUMNS:
        if counts[axis] < sizes[axis] and math.prod(counts) // counts[axis] * (counts[axis] + 1) <= MOST_COLUMNS:
            counts[axis] += 1
    return [int(np.ravel_multi_index(ranks, sizes)) for ranks in itertools.product(*map(range, counts))]


def _subject(shown: list[Device]) -> str:
    config = shown[0].layout.config
    some = f" ({len(shown)} of {config.mesh.devices:,} devices)" if len(shown) < config.mesh.devices else ""
    return f"{model_name(config)} on {config.mesh}{some}"


def _draw(devices: list[Device], rows: dict[str, list[Holding]], title: str, lines: list[str]) -> Picture:
    """More devices than fit in a row go on below."""
    canvas, top = Canvas(), 0
    side = 56 if len(devices) <= 8 else 32
    left, pitch = max(165, 16 + 6.6 * max(map(len, rows))), side + 2 * STRIP + (GAP if len(devices) <= 8 else 5)
    parts = {name: _part_numbers(holdings) for name, holdings in rows.items()}
    is_numbered = max(map(max, parts.values())) >= len(PALETTE)
    prefix = "GPU " * (len(devices) <= 8)
    for start in range(0, len(devices), MOST_COLUMNS):
        band = {
            index: left + (index - start) * pitch for index in range(start, min(start + MOST_COLUMNS, len(devices)))
        }
        for index, x in band.items():
            _name_device(canvas, devices[index], x + side / 2, top, prefix)
        top += 28 + 11 * len(devices[0].ranks)
        for name, holdings in rows.items():
            height = 44 if len([axis for axis in holdings[0].sizes if axis not in STRIPS]) >= 2 else 20
            _describe(canvas, top, name, holdings[0])
            for index, x in band.items():
                holding, part = holdings[index], parts[name][index]
                tip = f"{name} on GPU {devices[index].index}: {in_words(holding.stored, holding.is_weight)}"
                draw_part(canvas, holding, Frame(x, top, side, height), BLUE if is_numbered else PALETTE[part], tip)
                if is_numbered and part >= 0:
                    canvas.label(x + side / 2, top + height + 7, str(part), 9, MUTED, "center")
            top += 48 + GAP + 4 * is_numbered
    copies = f"In a row, equal {'numbers' if is_numbered else 'colours'} are copies."
    strips = dict.fromkeys(axis for holdings in rows.values() for axis in _strips(holdings[0]))
    key = " ".join(f"The black strip {STRIPS[axis]}." for axis in strips)
    return canvas.picture(heading(title, f"{lines[0]} {copies}", *lines[1:], *filter(None, [key])))


def _part_numbers(holdings: list[Holding]) -> list[int]:
    """Equal for equal parts, and -1 for none."""
    parts = [tuple(holding.stored.values()) for holding in holdings]
    numbers = {part: number for number, part in enumerate(dict.fromkeys(filter(all, parts)))}
    return [numbers.get(part, -1) for part in parts]


def _name_device(canvas: Canvas, device: Device, middle: float, top: float, prefix: str) -> None:
    canvas.label(middle, top + 6, f"{prefix}{device.index}", 10, align="center", bold=True)
    for line, (axis, rank) in enumerate(device.ranks.items()):
        canvas.label(middle, top + 20 + 11 * line, f"{axis} {rank}", 10, MUTED, "center")


def _strips(holding: Holding) -> list[str]:
    return [axis for axis in holding.sizes if axis in STRIPS and holding.split_by[axis]]


def describe_split(holding: Holding) -> list[str]:
    return [f"{axis} / {_user_axes(axes)}" for axis, axes in holding.split_by.items() if axes]


def _describe(canvas: Canvas, top: float, name: str, holding: Holding) -> None:
    splits = describe_split(holding)
    canvas.label(0, top + 3, name, 12, bold=True)
    canvas.label(0, top + 17, " × ".join(f"{size:,}" for size in holding.shape), 10, MUTED)
    for line in range(0, max(len(splits), 1), 2):
        canvas.label(0, top + 30 + 6 * line, ",  ".join(splits[line : line + 2]) or "not split", 10)


def _user_axes(axes: Axes) -> str:
    return "·".join(dict.fromkeys({"replica": "dp", "kv_copy": "tp"}.get(axis, axis) for axis in axes))


def draw_part(canvas: Canvas, holding: Holding, frame: Frame, colour: str, tip: str | None = None) -> None:
    """The frame is the whole tensor, and the device's part of it is coloured."""

    def scaled(part: Part, axis: str | None, pixels: float) -> Iterator[tuple[float, float]]:
        """Each span's offset and length, at least a pixel so that one shard of a thousand still shows."""
        size = holding.sizes[axis] if axis else 1
        for span in part[axis] if axis else (range(1),):
            yield pixels * span.start / size, max(1, pixels * len(span) / size)

    x, y, width, height = frame
    # Of more than two dimensions, the box shows those that are split.
    boxed = [axis for axis in holding.sizes if axis not in STRIPS]
    drawn = sorted(boxed, key=lambda axis: bool(holding.split_by[axis]))[-2:]
    down, across = [None, None, *(axis for axis in boxed if axis in drawn)][-2:]
    canvas.box(x - 0.5, y - 0.5, width + 1, height + 1, FAINT, tip)
    canvas.box(x, y, width, height, PAPER, tip)
    for part, fill in ((holding.gathered, tint(colour, 0.3)), (holding.stored, colour)):
        for (left, wide), (above, tall) in itertools.product(scaled(part, across, width), scaled(part, down, height)):
            if all(part.values()):
                canvas.box(x + left, y + above, wide, tall, fill, tip)
    for axis in _strips(holding):
        if axis == "layer":
            canvas.box(x - 1.5 * STRIP, y, STRIP - 1, height, FAINT, tip)
            for offset, length in scaled(holding.stored, axis, height):
                canvas.box(x - 1.5 * STRIP, y + offset, STRIP - 1, length, INK, tip)
        else:
            canvas.box(x, y - 1.5 * STRIP, width, STRIP - 1, FAINT, tip)
            for offset, length in scaled(holding.stored, axis, width):
                canvas.box(x + offset, y - 1.5 * STRIP, length, STRIP - 1, INK, tip)
