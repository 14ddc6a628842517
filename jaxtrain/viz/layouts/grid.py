"""Where each device of a mesh is drawn: inner axes run across, outer axes down, and a plate joins a node."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from jaxtrain.settings.mesh import MeshShape
from jaxtrain.viz.layouts.canvas import Canvas
from jaxtrain.viz.picture import FAINT, MUTED

OUTERMOST_FIRST = ("pp", "dp", "ep", "cp", "tp")
# The most columns, by the most devices.
COLUMNS = {64: 16, 256: 32, 1024: 64, 16384: 128}
PLATE, OTHER_PLATE = "#cbd2d9", "#a9b4c0"
LINE, NODE_GAP, WIDEST = 14, 4, 64


def ranks_of(mesh: MeshShape, device: int) -> dict[str, int]:
    """The device's rank on each axis that is longer than 1, outermost first."""
    ranks = {}
    for axis in reversed(OUTERMOST_FIRST):
        if (size := getattr(mesh, axis)) > 1:
            device, ranks[axis] = divmod(device, size)
    return dict(reversed(ranks.items()))


class Cell(NamedTuple):
    x: float
    y: float
    side: float


@dataclasses.dataclass(frozen=True)
class Grid:
    mesh: MeshShape
    per_node: int
    width: float

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        return {axis: size for axis in OUTERMOST_FIRST if (size := self.mesh.sizes[axis]) > 1}

    @functools.cached_property
    def _across(self) -> dict[str, int]:
        """How many ranks of each axis a row holds, the innermost first. The last of them may go on in the next row."""
        room, across = next(most for devices, most in COLUMNS.items() if self.mesh.devices <= devices), {}
        for axis, size in reversed(self._sizes.items()):
            if room > 1:
                across[axis] = math.ceil(size / math.ceil(size / room))
            room //= size
        return across

    @functools.cached_property
    def _rows(self) -> list[list[int]]:
        def row_of(device: int) -> list[int]:
            return [rank // self._across.get(axis, 1) for axis, rank in ranks_of(self.mesh, device).items()]

        return [list(row) for _, row in itertools.groupby(range(self.mesh.devices), row_of)]

    def draw(self, canvas: Canvas, top: float) -> list[Cell]:
        """Draws the axes' ranks and the nodes, and returns each device's place."""
        names, columns = [self._row_name(row) for row in self._rows], len(self._rows[0])
        left = max(30, 12 + 5.6 * max(map(len, names)))
        # Nodes stand apart where every row starts with a new one. Elsewhere they alternate in shade.
        gap = NODE_GAP * all(row[0] % self.per_node == 0 for row in self._rows)
        room = self.width - left - 76 * (self.mesh.devices > 256)
        pitch = min(WIDEST, (room - gap * ((columns - 1) // self.per_node)) / columns)
        xs = [left + column * pitch + gap * (column // self.per_node) for column in range(columns)]
        y, margin = self._draw_column_ranks(canvas, top, xs, pitch), min(2, pitch / 10)
        caption, cells = 13 * (self.mesh.devices <= 256), []
        every = math.ceil(11 / (pitch + 3))
        for index, (row, name) in enumerate(zip(self._rows, names, strict=True)):
            for node, members in itertools.groupby(enumerate(row), lambda pair: pair[1] // self.per_node):
                edges = [xs[column] for column, _ in members]
                shade = PLATE if gap or node % 2 else OTHER_PLATE
                canvas.box(edges[0], y, edges[-1] - edges[0] + pitch, caption + pitch, shade)
                if caption and len(edges) * pitch > 44:
                    canvas.label(edges[0] + 3, y + 8, f"node {node}", 10)
            middle = y + caption + pitch / 2
            if index % every == 0:
                canvas.label(left - 8, middle, name, align="right")
                if not caption:
                    nodes = _run_of("node", row[0] // self.per_node, row[-1] // self.per_node)
                    canvas.label(xs[-1] + pitch + 6, middle, nodes, 10, MUTED)
            cells += [Cell(x + margin, y + caption + margin, pitch - 2 * margin) for x in xs[: len(row)]]
            y += caption + pitch + (4 if caption else 3)
        return cells

    def _row_name(self, row: list[int]) -> str:
        first, last = ranks_of(self.mesh, row[0]), ranks_of(self.mesh, row[-1])
        down = [axis for axis, size in self._sizes.items() if self._across.get(axis, 1) < size]
        return " · ".join(_run_of(axis, first[axis], last[axis]) for axis in down)

    def _draw_column_ranks(self, canvas: Canvas, y: float, xs: list[float], pitch: float) -> float:
        columns = len(xs)
        for axis, count in reversed(self._across.items()):
            columns //= count
            sign = "+" * (count < self._sizes[axis])
            every = math.ceil(5.5 * len(f"{sign}{count - 1}") / (columns * pitch))
            canvas.label(xs[0] - 8, y + 5, axis, align="right", bold=True)
            for index, start in enumerate(xs[::columns]):
                span = xs[(index + 1) * columns - 1] + pitch - start
                if columns > 1:
                    canvas.box(start + 1, y + 11, span - 2, 1, FAINT)
                if index % count % every == 0:
                    canvas.label(start + span / 2, y + 5, f"{sign}{index % count}", 10, MUTED, "center")
            y += LINE
        return y


def _run_of(name: str, first: int, last: int) -> str:
    return f"{name} {first}" if first == last else f"{name} {first}–{last}"
