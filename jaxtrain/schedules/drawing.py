"""Draws a table as plain text: one line a stage, with time running to the right."""

import math

from jaxtrain.schedules.simulator import Simulation, TimedAction, simulate
from jaxtrain.schedules.table import Table

LETTERS = {"forward": "F", "backward": "B", "weight": "W"}
MOST_STAGES = 16
IDLE = "."


def draw(table: Table, width: int = 120) -> str:
    """The timeline at equal F, B and W, in lines of at most `width` characters.

    Micro-batches are numbered where they fit. A long table loses its middle, and a tall one its middle stages.
    """
    run = simulate(table)
    units = round(run.duration * table.chunks)
    margin = len(f"stage {table.stages - 1} ")
    room = max(width - margin, 20)
    numbered = len(f"F{table.micro_batches - 1} ")
    cell = numbered if units * numbered <= room else 1
    cells = [[IDLE.ljust(cell)] * units for _ in range(table.stages)]
    for span in run.timeline:
        first, stop = round(span.start * table.chunks), round(span.end * table.chunks)
        cells[span.stage][first:stop] = _label(span, cell, stop - first)

    lines = [f"stage {stage}".ljust(margin) + _shorten("".join(row), room).rstrip() for stage, row in enumerate(cells)]
    if table.stages > MOST_STAGES:
        half = MOST_STAGES // 2
        lines[half:-half] = [f"(stages {half} to {table.stages - half - 1} left out)"]
    return "\n".join([*_heading(run), *lines, _legend(table, shortened=units * cell > room)])


def _label(span: TimedAction, cell: int, units: int) -> list[str]:
    letter = LETTERS[span.kind].lower() if span.chunk % 2 else LETTERS[span.kind]
    if cell == 1:
        return [letter] * units
    text = f"{letter}{span.micro_batch}".ljust(cell * units - 1, "-" if units > 1 else " ") + " "
    return [text, *[""] * (units - 1)]


def _shorten(line: str, room: int) -> str:
    half = (room - 3) / 2
    return line if len(line) <= room else f"{line[: math.ceil(half)]} ~ {line[-math.floor(half) :]}"


def _heading(run: Simulation) -> list[str]:
    table = run.table
    return [
        f"{table.name}{' (aligned)' if table.aligned else ''}: stages {table.stages}, chunks {table.chunks}, "
        f"micro-batches {table.micro_batches}",
        f"idle {run.idle_fraction:.1%} of busy time; activations held: {run.slots.activations.depth} chunk passes",
    ]


def _legend(table: Table, shortened: bool) -> str:
    entries = ["F forward", "B input gradient  W weight gradient" if table.splits_backward else "B backward"]
    entries += [f"{IDLE} idle"] + ["lower case: odd chunks"] * (table.chunks > 1) + ["~ left out"] * shortened
    return "  ".join(entries)
