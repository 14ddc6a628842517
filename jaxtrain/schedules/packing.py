"""Zero-bubble scheduling: places the weight gradients of a split backward where they fill the pipeline's bubble."""

import collections
import dataclasses

from jaxtrain.schedules.table import Action, Table, TickWork


def add_weight_gradients(table: Table) -> Table:
    """A stage does a weight gradient when all stages do one, or in a tick in which another stage is busier.

    Forwards and backwards stay in their ticks. Moving them too would gain a little if all three kinds of work took
    equally long, and lose more when they do not.
    """
    waiting: list[collections.deque[Action]] = [collections.deque() for _ in range(table.stages)]
    rows = iter(table.ticks)
    ticks = []
    while (row := next(rows, None)) or any(waiting):
        row = row or (TickWork(),) * table.stages
        for queue, work in zip(waiting, row, strict=True):
            if work.backward:
                queue.append(work.backward)
        loads = [bool(work.forward) + bool(work.backward) for work in row]
        if table.aligned or min(loads) == max(loads):
            takes = [all(waiting) or not any(loads)] * table.stages
        else:
            takes = [load < max(loads) for load in loads]
        ticks.append(
            tuple(
                work._replace(weight=queue.popleft()) if take and queue else work
                for work, queue, take in zip(row, waiting, takes, strict=True)
            )
        )
    return dataclasses.replace(table, ticks=tuple(ticks), splits_backward=True)
