"""Values that a later tick needs are kept in fixed buffers. This gives each value its slot: an index in one."""

import dataclasses
import heapq
from typing import NamedTuple

from jaxtrain.schedules.table import Action, Table, TickWork


class Buffer(NamedTuple):
    slot: dict[tuple[int, Action], int]
    """By stage and action."""
    depth: int
    """The slots of the stage that uses the most. Every stage runs one program, so each allocates that many."""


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
    ticks: dict[str, dict[tuple[int, Action], int]] = {kind: {} for kind in TickWork._fields}
    for tick, stage, kind, action in table.actions():
        ticks[kind][stage, action] = tick
    forward, backward, weight = ticks["forward"], ticks["backward"], ticks["weight"]

    # Each span is (the first tick that needs the slot, the first tick in which another value may take it).
    forward_waits, backward_waits = {}, {}
    for key in forward:
        before, after = table.neighbour(*key, -1), table.neighbour(*key, +1)
        forward_waits[key] = (forward[before] + 1 if before else forward[key], forward[key] + 1)
        backward_waits[key] = ((backward[after] if after else forward[key]) + 1, backward[key] + 1)
    return Slots(
        activations=_pack(table, {key: (forward[key], backward[key]) for key in forward}),
        deferred=_pack(table, {key: (backward[key], weight[key] + 1) for key in weight}),
        forward_inbox=_pack(table, forward_waits),
        backward_inbox=_pack(table, backward_waits),
    )


def _pack(table: Table, spans: dict[tuple[int, Action], tuple[int, int]]) -> Buffer:
    """Takes the values in the order of their first tick, and reuses the earliest free slot. That needs the fewest."""
    in_use: list[list[tuple[int, int]]] = [[] for _ in range(table.stages)]
    slots = {}
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        heap = in_use[key[0]]
        slots[key] = heapq.heappop(heap)[1] if heap and heap[0][0] <= start else len(heap)
        heapq.heappush(heap, (end, slots[key]))
    return Buffer(slots, max(map(len, in_use)))
