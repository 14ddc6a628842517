"""Values that a later tick needs are kept in fixed buffers. This gives each value its slot: an index in one."""

import dataclasses
import heapq
from typing import NamedTuple

from jaxtrain.schedules.table import Action, Table


class Buffer(NamedTuple):
    slot: dict[tuple[int, Action], int]
    """By stage and action."""
    depths: tuple[int, ...]
    """The slots that each stage uses."""

    @property
    def depth(self) -> int:
        """Every stage runs one program, so each allocates the deepest stage's buffer."""
        return max(self.depths)


@dataclasses.dataclass(frozen=True)
class Slots:
    activations: Buffer
    """What forward saves for backward."""
    deferred: Buffer
    """What backward saves for the weight gradients."""
    forward_inbox: Buffer
    """Activations that have arrived from the layers before, until their forward runs."""
    backward_inbox: Buffer
    """Gradients that have arrived from the layers after, until their backward runs."""


def assign_slots(table: Table) -> Slots:
    forward, backward, weight = (_ticks_of(table, kind) for kind in ("forward", "backward", "weight"))
    order = {place: index for index, place in enumerate(table.placement)}

    def neighbour(key: tuple[int, Action], step: int) -> tuple[int, Action] | None:
        index = order[key[0], key[1].chunk] + step
        if not 0 <= index < len(order):
            return None
        stage, chunk = table.placement[index]
        return stage, Action(key[1].micro_batch, chunk)

    # Each span is (the first tick that needs the slot, the first tick in which another value may take it).
    forward_waits, backward_waits = {}, {}
    for key in forward:
        before, after = neighbour(key, -1), neighbour(key, +1)
        forward_waits[key] = (forward[before] + 1 if before else forward[key], forward[key] + 1)
        backward_waits[key] = ((backward[after] if after else forward[key]) + 1, backward[key] + 1)
    return Slots(
        activations=_pack(table, {key: (forward[key], backward[key]) for key in forward}),
        deferred=_pack(table, {key: (backward[key], weight[key] + 1) for key in weight}),
        forward_inbox=_pack(table, forward_waits),
        backward_inbox=_pack(table, backward_waits),
    )


def _ticks_of(table: Table, kind: str) -> dict[tuple[int, Action], int]:
    return {
        (stage, action): tick
        for tick, row in enumerate(table.ticks)
        for stage, work in enumerate(row)
        if (action := getattr(work, kind)) is not None
    }


def _pack(table: Table, spans: dict[tuple[int, Action], tuple[int, int]]) -> Buffer:
    """Takes the values in the order of their first tick, and reuses the earliest free slot. That needs the fewest."""
    in_use: list[list[tuple[int, int]]] = [[] for _ in range(table.stages)]
    slots = {}
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        heap = in_use[key[0]]
        slots[key] = heapq.heappop(heap)[1] if heap and heap[0][0] <= start else len(heap)
        heapq.heappush(heap, (end, slots[key]))
    return Buffer(slots, tuple(len(heap) for heap in in_use))
