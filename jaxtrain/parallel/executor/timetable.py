"""Spells a schedule's table out as the integers that the executor reads: one per column, tick and stage."""

import collections

import numpy as np

from jaxtrain.schedules import Action, Ends, Slots, Table

Columns = dict[str, np.ndarray]


def wires(table: Table, kind: str) -> list[int]:
    """The distances, in stages, over which forward or backward results are sent. Each is one `ppermute` a tick."""
    steps = zip(table.placement, table.placement[1:], strict=False)
    sign = 1 if kind == "forward" else -1
    return sorted({sign * (after[0] - before[0]) % table.stages for before, after in steps})


def timetable(table: Table, slots: Slots, ends: Ends, backward: bool = True) -> Columns:
    """The columns are named `ACTION` (1 where it runs) and `ACTION.ARGUMENT`, and hold 0 where nothing is said.

    The actions are `forward`, `backward` and `weight`; `embed`, `head` and `embed_gradient`, which
    one stage or all run; and `forward<WIRE>` and `backward<WIRE>`, the arrival of a result from another stage.
    """
    columns: Columns = collections.defaultdict(lambda: np.zeros((len(table.ticks), table.stages), np.int32))
    order = {place: index for index, place in enumerate(table.placement)}
    inboxes = {"forward": slots.forward_inbox, "backward": slots.backward_inbox}
    at_entry = table.placement[0][0] if ends.embedding else slice(None)
    at_exit = table.placement[-1][0] if ends.head else slice(None)

    def enter(name: str, tick: int, stages: int | slice, **arguments: int) -> None:
        columns[name][tick, stages] = 1
        for argument, value in arguments.items():
            columns[f"{name}.{argument}"][tick, stages] = value

    def send(kind: str, tick: int, stage: int, micro_batch: int, place: int) -> None:
        receiver, chunk = table.placement[place]
        slot = inboxes[kind].slot[receiver, Action(micro_batch, chunk)]
        enter(f"{kind}<{(receiver - stage) % table.stages}>", tick, receiver, slot=slot)

    for tick, row in enumerate(table.ticks):
        for stage, work in enumerate(row):
            for kind, action in work._asdict().items():
                if action is None or not (backward or kind == "forward"):
                    continue
                key, place = (stage, action), order[stage, action.chunk]
                used = {"saved": slots.activations.slot[key], "deferred": slots.deferred.slot.get(key, 0)}
                inbox = inboxes[kind].slot[key] if kind in inboxes else 0
                enter(kind, tick, stage, **action._asdict(), **used, inbox=inbox)
                if kind == "forward":
                    if place == 0:
                        enter("embed", tick, at_entry, micro_batch=action.micro_batch, slot=inbox)
                    if place + 1 < len(order):
                        send(kind, tick + 1, stage, action.micro_batch, place + 1)
                    else:
                        slot = slots.backward_inbox.slot[key]
                        enter("head", tick + 1, at_exit, micro_batch=action.micro_batch, slot=slot)
                elif kind == "backward" and place > 0:
                    send(kind, tick, stage, action.micro_batch, place - 1)
                elif kind == "backward":
                    enter("embed_gradient", tick, at_entry, micro_batch=action.micro_batch)
    return _with_lookahead(dict(columns), table.aligned)


def _with_lookahead(columns: Columns, aligned: bool) -> Columns:
    """Adds the chunk and direction of each stage's next pass, so that ZeRO-3 can prefetch that pass's first layer."""
    kinds = [kind for kind in ("backward", "forward") if kind in columns]
    ticks, stages = columns["forward"].shape
    for kind in kinds:
        columns[f"{kind}.next_chunk"], columns[f"{kind}.next_is_backward"] = np.zeros((2, ticks, stages), np.int32)
    upcoming = np.zeros((2, stages), np.int32)
    for tick in reversed(range(ticks)):
        for kind in reversed(kinds):
            columns[f"{kind}.next_chunk"][tick], columns[f"{kind}.next_is_backward"][tick] = upcoming
            runs = columns[kind][tick].any() if aligned else columns[kind][tick].astype(bool)
            upcoming = np.where(runs, [columns[f"{kind}.chunk"][tick], [kind == "backward"] * stages], upcoming)
    return columns
