"""The whole mesh. Picking a device and a weight shows who holds what; picking a collective, the links that it crosses.

The picture answers clicks by itself: it holds each device's rank along the axes that matter, and compares those.
"""

import math
from typing import Any

import altair as alt
import numpy as np

from jaxtrain import planner
from jaxtrain.config import Config
from jaxtrain.errors import InputError, suggest
from jaxtrain.parallel.layout import MESH_AXES, Axes, Layout
from jaxtrain.text import counted, size
from jaxtrain.viz.layouts import holdings, links, shards
from jaxtrain.viz.layouts.canvas import Canvas, positioned
from jaxtrain.viz.layouts.grid import COLUMNS, Cell, Grid, ranks_of
from jaxtrain.viz.layouts.holdings import Device
from jaxtrain.viz.picture import BLUE, FAINT, GREEN, INK, MUTED, ORANGE, LivePicture, Rows, heading, table, tint

WIDTH, LIST_SPLIT, ROW = 900, 500, 17
MOST_DEVICES, MOST_WITH_SHARDS, MOST_NUMBERED = max(COLUMNS), 64, 256
COPY, PARTNER, INSIDE, ACROSS = tint(BLUE, 0.75), "#f3dc8c", tint(GREEN, 0.8), tint(ORANGE, 0.9)
OTHER, NOTHING = "white", "#9aa5b1"
BOXES = (
    "Each GPU's box is the whole weight. Dark: the part that it stores. Pale: what it gathers. "
    "Black strips: its layers (left) and experts (top)."
)
View = dict[str, Any]


def mesh(
    config: Config, cluster: str | planner.Cluster = "h100", pick: str | None = None, device: int = 0
) -> LivePicture:
    """`cluster` gives the size of a node. `device` and `pick`, a weight or a collective, are picked at first."""
    layout, cluster = holdings.layout_of(config, [device]), planner.load_cluster(cluster)
    config = layout.config
    if config.mesh.devices > MOST_DEVICES:
        raise InputError(f"mesh {config.mesh} is too large to draw. Up to {MOST_DEVICES:,} devices would work.")
    grid = Grid(config.mesh, cluster.gpus_per_node, WIDTH)
    drawing = _Drawing(layout, grid)
    listed = {pick, *holdings.unrepeated_weights(layout)}
    weights = [name for name in layout.splits if name in listed]
    exchanges = links.exchanges(config)
    names = [*weights, *(exchange.name for exchange in exchanges)]
    if pick is not None and pick not in names:
        raise InputError(f"pick={pick} is neither a weight nor a collective of this step. {suggest(pick, names)}")
    for line, name in enumerate(weights):
        drawing.add_weight(name, line)
    for line, exchange in enumerate(exchanges):
        drawing.add_exchange(exchange, line)
    first = pick or next((name for name in weights if layout.splits[name].weight.role == "matrix"), weights[0])
    nodes = math.ceil(config.mesh.devices / grid.per_node)
    title = heading(
        f"{holdings.model_name(config)} on {config.mesh}, ZeRO-{config.parallel.zero}",
        f"{counted(config.mesh.devices, 'GPU')} on {counted(nodes, f'{cluster.name} node')}. "
        "Click a GPU, and a weight or a collective in the lists."
        + " A weight that several groups of layers have is listed once."
        * (len(weights) < len(layout.splits)),
    )
    return drawing.picture(title, device, names.index(first))


class _Drawing:
    """A view is what one line of the lists shows on the mesh. The canvas's items may belong to one view."""

    def __init__(self, layout: Layout, grid: Grid) -> None:
        self.layout, self.grid, self.canvas = layout, grid, Canvas()
        self.cells = grid.draw(self.canvas, 0)
        self.key_top = self.cells[-1].y + self.cells[-1].side + 18
        self.lists_top = self.key_top + 66 + 16 * (len(self.cells) <= MOST_WITH_SHARDS)
        self.views: list[View] = []
        self.lines: Rows = []
        self._ranks: dict[tuple[int, ...], int] = {}
        self._words: dict[tuple[str, ...], int] = {}
        self._devices = np.arange(len(self.cells))
        self._shards = Canvas()

    def add_weight(self, name: str, line: int) -> None:
        split, view = self.layout.splits[name], len(self.views)
        splitting = tuple(axis for axes in split.spec for axis in axes)
        dimensions, is_empty = [], np.zeros(len(self.cells), bool)
        for dimension, axes in Device(self.layout, 0).weight(name).split_by.items():
            if axes or dimension == "layer":
                ranks = self._rank(axes)
                firsts = np.unique(ranks, return_index=True)[1]
                spans = [Device(self.layout, int(first)).weight(name).stored[dimension] for first in firsts]
                words = tuple(holdings.in_words({dimension: each}, of_weight=True) for each in spans)
                dimensions.append([self._kept(ranks), self._words.setdefault(words, len(self._words))])
                is_empty |= np.array([not each for each in spans])[ranks]
        part = np.where(is_empty, -1, self._rank(splitting))
        self.views.append(
            {"part": self._kept(part), "group": self._kept(self._group(split.zero_axes)), "dimensions": dimensions}
        )
        parts, copies = len(set(part.tolist()) - {-1}), self.layout.ranks(split.copy_axes)
        cuts = shards.describe_split(Device(self.layout, 0).weight(name))
        key = {"holds a copy of its part": COPY} if copies > 1 else {}
        key |= {"in its ZeRO group, whose parts it gathers": PARTNER} if split.zero_axes else {}
        key |= {"holds another part": OTHER} if parts > 1 else {}
        key |= {"holds none": NOTHING} if is_empty.any() else {}
        cut = f"cut into {parts:,} parts ({', '.join(cuts)}), each" if parts > 1 else "whole"
        self._explain(view, f"{name} is {cut} on {counted(copies, 'GPU')}.", key)
        self._list(view, 0, LIST_SPLIT - 16, line, name)
        if len(self.cells) <= MOST_WITH_SHARDS:
            with self._shards.tagged(view=view), self.canvas.tagged(view=view):
                self.canvas.label(4, self.key_top + 39, BOXES, colour=MUTED)
                for index, (x, y, side) in enumerate(self.cells):
                    frame = shards.Frame(x + 9, y + 18, side - 14, side - 22)
                    shards.draw_part(self._shards, Device(self.layout, index).weight(name), frame, "#1f3f6b")

    def add_exchange(self, exchange: links.AxisTraffic, line: int) -> None:
        view, ranks = len(self.views), self.layout.ranks(exchange.axes)
        group, rank = self._group(exchange.axes), self._rank(exchange.axes)
        self.views.append(
            {"group": self._kept(group), "rank": self._kept(rank), "size": ranks, "hops": list(exchange.hops)}
        )
        # Each row is one group's nodes, in the order of its ranks.
        nodes = (self._devices // self.grid.per_node)[np.lexsort((rank, group))].reshape(-1, ranks)
        if exchange.hops:
            is_near = np.array([nodes == np.roll(nodes, hop, axis=1) for hop in exchange.hops])
        else:
            is_near = np.diff(np.sort(nodes)) == 0
        inside, across = is_near.any(), not is_near.all()
        where = "in and between nodes" if inside and across else "inside a node" if inside else "between nodes"
        key = {"partner in its node, over NVLink": INSIDE} if inside else {}
        key |= {"partner on another node, over the network": ACROSS} if across else {}
        who = f"between neighbours in a ring of {ranks:,}" if exchange.hops else f"in groups of {ranks:,} GPUs"
        self._explain(view, f"{exchange.name} runs {who}, on buffers of {size(exchange.bytes)} a GPU and step.", key)
        y = self._list(view, LIST_SPLIT, WIDTH, line, exchange.name)
        self.canvas.label(WIDTH - 138, y, size(exchange.bytes), align="right")
        self.canvas.label(WIDTH - 126, y, where, colour="#b35c00" if across else "#2f7a3d")

    def picture(self, title: alt.Title, device: int, view: int) -> LivePicture:
        canvas, y = self.canvas, self.lists_top - ROW
        has_exchanges = any("hops" in each for each in self.views)
        canvas.label(LIST_SPLIT + 4, y, "The step's collectives" if has_exchanges else "No collectives", 12, bold=True)
        if has_exchanges:
            canvas.label(WIDTH - 138, y, "a step", colour=MUTED, align="right")
            canvas.label(WIDTH - 126, y, "links", colour=MUTED)
        canvas.box(0, y + 8, WIDTH, 1, FAINT)
        height = max(line["y2"] for line in self.lines)
        values = {"ranks": list(map(list, self._ranks)), "words": list(map(list, self._words)), "views": self.views}
        params = [alt.param(name, value) for name, value in values.items()]
        params += [alt.param(name, expr=f"picked_{name}.{name}[0]") for name in ("gpu", "view")]
        drawing = alt.layer(*self._layers(device, view), width=WIDTH, height=height, title=title).add_params(*params)
        drawing.usermeta = {"picks": {"gpus": len(self.cells), "names": [line["name"] for line in self.lines]}}
        gpus = [self._gpu(index, cell) for index, cell in enumerate(self.cells)]
        tables = canvas.tables() | self._shards.tables("shards_") | {"gpus": gpus, "lines": self.lines}
        return LivePicture(drawing, tables)

    def _layers(self, device: int, view: int) -> list[alt.Chart]:
        """From the bottom up."""
        count, most = len(self.cells), max(len(each.get("dimensions", ())) for each in self.views)
        gpus, lines, boxes = table("gpus"), table("lines"), positioned(corners=True)
        picked, in_view = gpus.transform_filter("datum.gpu == gpu"), "!isValid(datum.view) || datum.view == view"
        text: dict[str, Any] = {"align": "left", "baseline": "middle", "fill": INK, "aria": False}
        highlight = lines.transform_filter("datum.view == view").mark_rect(fill=tint(BLUE, 0.2), aria=False)
        cells = gpus.mark_rect(fill=alt.ExprRef(_colour(self.grid.per_node)), aria=False).properties(name="cells")
        numbers = gpus.mark_text(dx=2, dy=7, fontSize=9 + (count <= MOST_WITH_SHARDS), **text)
        outline = picked.mark_rect(
            fill=INK, fillOpacity=int(count > MOST_NUMBERED), stroke=INK, strokeWidth=2.5, aria=False
        )
        holder = picked.transform_calculate(heading="datum.name + ' holds'").mark_text(
            fontSize=12, fontWeight=700, **text
        )
        held = lines.transform_filter("views[datum.view].dimensions")
        held = held.transform_calculate(part=_part("datum.view", "gpu", most)).properties(name="held")
        held = held.mark_text(dx=180, dy=ROW / 2, fontSize=11, limit=LIST_SPLIT - 196, **text)
        tip = f"datum.name + (views[view].dimensions ? ': ' + ({_part('view', 'datum.gpu', most)}) : '')"
        return [
            highlight.encode(**boxes),
            *(layer.transform_filter(in_view) for layer in self.canvas.layers()),
            cells.encode(**boxes),
            self._shards.layers("shards_")[0].transform_filter(in_view),
            *[numbers.encode(text="gpu:N", **positioned())] * (count <= MOST_NUMBERED),
            outline.encode(**boxes),
            holder.encode(x=alt.value(4), y=alt.value(self.lists_top - ROW), text="heading:N"),
            held.encode(text="part:N", **positioned()),
            _clickable(gpus.transform_calculate(tip=tip), "gpu", device).encode(tooltip="tip:N"),
            _clickable(lines, "view", view),
        ]

    def _gpu(self, index: int, cell: Cell) -> dict[str, Any]:
        ranks = (f"{axis} {rank}" for axis, rank in ranks_of(self.grid.mesh, index).items())
        name = f"GPU {index} ({', '.join([f'node {index // self.grid.per_node}', *ranks])})"
        corners = {"x": cell.x, "y": cell.y, "x2": cell.x + cell.side, "y2": cell.y + cell.side}
        return {"gpu": index, "name": name} | {key: round(value, 2) for key, value in corners.items()}

    def _explain(self, view: int, sentence: str, key: dict[str, str]) -> None:
        with self.canvas.tagged(view=view):
            self.canvas.label(4, self.key_top, sentence, 12)
            self.canvas.key(4, self.key_top + 20, {"the picked GPU": INK} | key, border=FAINT)
            if len(self.cells) <= MOST_NUMBERED:
                self.canvas.box(6, self.key_top + 16, 8, 8, OTHER)

    def _list(self, view: int, left: float, right: float, line: int, name: str) -> float:
        top = self.lists_top - ROW / 2 + 2 + line * ROW
        self.lines.append({"view": view, "name": name, "x": left, "x2": right, "y": top, "y2": top + ROW})
        self.canvas.label(left + 4, top + ROW / 2, name, colour=BLUE)
        return top + ROW / 2

    def _rank(self, axes: Axes) -> np.ndarray:
        return np.broadcast_to(holdings.rank_along(self.layout, axes, self._devices), self._devices.shape)

    def _group(self, axes: Axes) -> np.ndarray:
        """Equal for the devices that differ only along these axes."""
        return self._rank(tuple(axis for axis in MESH_AXES if axis not in axes))

    def _kept(self, ranks: np.ndarray) -> int:
        """The array's index in the picture's `ranks`."""
        return self._ranks.setdefault(tuple(ranks.tolist()), len(self._ranks))


def _clickable(marks: alt.Chart, field: str, first: int) -> alt.Chart:
    on = f"@{field}_marks:click"
    choice = alt.selection_point(f"picked_{field}", [{field: first}], fields=[field], on=on, toggle=False, clear=False)
    marks = marks.mark_rect(fill="transparent", cursor="pointer").encode(
        description="name:N", **positioned(corners=True)
    )
    return marks.properties(name=field).add_params(choice)


def _part(view: str, gpu: str, most: int) -> str:
    """The Vega expression for a device's part of a weight, in words."""
    each = [f"views[{view}].dimensions[{index}]" for index in range(most)]
    terms = [f"({it} ? '{', ' * bool(at)}' + words[{it}[1]][ranks[{it}[0]][{gpu}]] : '')" for at, it in enumerate(each)]
    return f"ranks[views[{view}].part][{gpu}] < 0 ? 'none of it' : {' + '.join(terms)} || 'all of it'"


def _colour(per_node: int) -> str:
    """The Vega expression for a device's colour, which says how it stands to the picked one."""

    def of(field: str, gpu: str) -> str:
        return f"ranks[views[view].{field}][{gpu}]"

    part, group = (f"{of(field, 'datum.gpu')} == {of(field, 'gpu')}" for field in ("part", "group"))
    weight = f"{of('part', 'datum.gpu')} < 0 ? '{NOTHING}' : {part} ? '{COPY}' : {group} ? '{PARTNER}' : '{OTHER}'"
    hop = f"({of('rank', 'datum.gpu')} - {of('rank', 'gpu')} + views[view].size) % views[view].size"
    is_partner = f"datum.gpu != gpu && {group} && (!length(views[view].hops) || indexof(views[view].hops, {hop}) >= 0)"
    link = f"floor(datum.gpu / {per_node}) == floor(gpu / {per_node}) ? '{INSIDE}' : '{ACROSS}'"
    return f"views[view].dimensions ? ({weight}) : {is_partner} ? ({link}) : '{OTHER}'"
