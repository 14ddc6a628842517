"""Steps through a table with no model: checks its dependencies and measures its idle time and buffer depths."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxtrain.schedules.slots import Slots, assign_slots
from jaxtrain.schedules.table import Action, Table, TickWork


class Durations(NamedTuple):
    """The time that one micro-batch takes on all of one stage's layers; a chunk takes its share."""

    forward: float = 1.0
    backward: float = 1.0
    """The input gradient alone. Where backward is not split, it takes `backward + weight`."""
    weight: float = 1.0


EQUAL_COSTS = Durations()


class StageAction(NamedTuple):
    stage: int
    kind: str
    """A field of `TickWork`."""
    action: Action


class TimedAction(NamedTuple):
    """One bar of a timeline."""

    stage: int
    kind: str
    micro_batch: int
    chunk: int
    tick: int
    start: float
    end: float


class BrokenTable(Exception):
    """A table that the executor cannot run: a fault in a generator, never in the user's settings."""


@dataclasses.dataclass(frozen=True)
class Simulation:
    table: Table
    costs: Durations
    duration: float
    critical: Durations
    """How many actions of each kind make up the duration: those of each tick's slowest stage, masked or not."""
    timeline: tuple[TimedAction, ...] = dataclasses.field(repr=False)

    @property
    def busy(self) -> float:
        """Each stage's time on useful work."""
        return self.table.micro_batches * sum(self.costs)

    @property
    def idle(self) -> float:
        """Each stage's time spent waiting or on masked work."""
        return max(round(self.duration - self.busy, 9), 0.0)

    @property
    def idle_fraction(self) -> float:
        """The bubble: idle time over busy time."""
        return self.idle / self.busy

    @functools.cached_property
    def slots(self) -> Slots:
        """The buffers that the table needs; `slots.activations.depth` counts chunks, not whole stages."""
        return assign_slots(self.table)


def simulate(table: Table, costs: Sequence[float] = EQUAL_COSTS) -> Simulation:
    """Raises `BrokenTable` unless every action runs once, after what it needs. `costs` is (F, B, W)."""
    _check(table)
    costs = Durations(*costs)
    lengths = _lengths(table, costs)
    timeline, clock = [], 0.0
    critical: collections.Counter[str] = collections.Counter()
    for tick, row in enumerate(table.ticks):
        masked = [table.aligned and any(actions) for actions in zip(*row, strict=True)]
        ends = []
        for stage, work in enumerate(row):
            now, kinds = clock, []
            for kind, action, length, anyway in zip(TickWork._fields, work, lengths, masked, strict=True):
                if action:
                    timeline.append(TimedAction(stage, kind, *action, tick, now, now + length))
                if action or anyway:
                    now += length
                    kinds.append(kind)
            ends.append((now, kinds))
        clock, kinds = max(ends)
        critical.update(kinds)
    weights = critical["weight" if table.splits_backward else "backward"]
    return Simulation(
        table, costs, clock, Durations(critical["forward"], critical["backward"], weights), tuple(timeline)
    )


def idle_fraction(table: Table) -> float:
    """Idle over busy time, for equal F, B and W."""
    return simulate(table).idle_fraction


def _needed_by(table: Table, event: StageAction) -> StageAction | None:
    """The event whose result it consumes."""
    stage, kind, action = event
    if kind == "weight":
        return StageAction(stage, "backward", action)
    if source := table.neighbour(stage, action, 1 if kind == "backward" else -1):
        return StageAction(source[0], kind, source[1])
    return StageAction(stage, "forward", action) if kind == "backward" else None


def _lengths(table: Table, costs: Durations) -> list[float]:
    backward = costs.backward if table.splits_backward else costs.backward + costs.weight
    return [cost / table.chunks for cost in (backward, costs.weight, costs.forward)]


def _check(table: Table) -> None:
    if sorted(table.placement) != [(stage, chunk) for stage in range(table.stages) for chunk in range(table.chunks)]:
        raise BrokenTable("The placement does not name each stage's chunks once.")
    for (stage, _), (following, _) in zip(table.placement, table.placement[1:], strict=False):
        if (following - stage) % table.stages not in (0, 1, table.stages - 1):
            raise BrokenTable(f"Stages {stage} and {following} hold neighbouring layers but are not neighbours.")
    kinds = TickWork._fields if table.splits_backward else ("backward", "forward")
    ran: dict[StageAction, int] = {}
    for tick, stage, kind, action in table.actions():
        event, (index, chunk) = StageAction(stage, kind, action), action
        if kind not in kinds or not (0 <= index < table.micro_batches and 0 <= chunk < table.chunks):
            raise BrokenTable(f"Tick {tick}: {event} is no part of this step.")
        if event in ran:
            raise BrokenTable(f"Tick {tick}: {event} runs twice.")
        needed = _needed_by(table, event)
        # Only a weight gradient may share a tick with what it needs; all else waits for the tick's sends.
        if needed and ran.get(needed, tick + 1) > tick - (kind != "weight"):
            raise BrokenTable(f"Tick {tick}: {event} runs before the result of {needed} has arrived.")
        ran[event] = tick
    if missing := len(kinds) * len(table.placement) * table.micro_batches - len(ran):
        raise BrokenTable(f"{missing} actions never run.")
