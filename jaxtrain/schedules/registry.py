"""From a schedule's name to its table."""

import functools

from jaxtrain.errors import InputError, suggest
from jaxtrain.schedules.generators import SCHEDULES, ScheduleKind
from jaxtrain.schedules.packing import add_weight_gradients
from jaxtrain.schedules.table import Action, Table, TickWork

NAMES = tuple(SCHEDULES)


def _find(name: str, stages: int | None = None) -> ScheduleKind:
    if name not in SCHEDULES:
        raise InputError(f"parallel.schedule={name} is not a schedule. {suggest(name, SCHEDULES)}")
    # A single stage never waits for another, so every schedule is plain gradient accumulation.
    return SCHEDULES["1f1b" if stages == 1 else name]


def default_chunks(name: str) -> int:
    return _find(name).default_chunks


def check(name: str, stages: int, chunks: int | None) -> None:
    """Raises `InputError` unless the schedule exists and takes that many chunks; None is its default."""
    schedule = _find(name, stages)
    if chunks in (None, schedule.default_chunks) or (schedule.takes_other_chunks and (chunks or 0) > 0):
        return
    if stages == 1:
        raise InputError(f"parallel.chunks={chunks} has no effect without a pipeline. parallel.chunks=1 would work.")
    others = (other for other, it in SCHEDULES.items() if it.takes_other_chunks)
    raise InputError(
        f"parallel.schedule={name} cannot take parallel.chunks={chunks}. parallel.chunks={schedule.default_chunks} "
        f"would work; the schedules that take any number are {', '.join(others)}."
    )


def placement(name: str, stages: int, chunks: int) -> tuple[tuple[int, int], ...]:
    """The stage of each chunk of layers and its number on that stage, in the model's order."""
    v_shaped = _find(name, stages).v_shaped
    return tuple(
        (stages - 1 - stage if v_shaped and chunk % 2 else stage, chunk)
        for chunk in range(chunks)
        for stage in range(stages)
    )


@functools.lru_cache(maxsize=16)
def build(
    name: str, stages: int, micro_batches: int, chunks: int | None = None, aligned: bool = False, defers: bool = True
) -> Table:
    """The table to run. `aligned` is for layers whose collectives all stages must enter together: see `Table`.

    Unless it `defers`, a schedule that would split backward keeps it whole.
    """
    check(name, stages, chunks)
    if min(stages, micro_batches) < 1:
        raise InputError(f"A pipeline needs at least 1 stage and 1 micro-batch, not {stages} and {micro_batches}.")
    schedule = _find(name, stages)
    chunks = chunks or schedule.default_chunks
    places = placement(name, stages, chunks)
    forwards, backwards = {}, {}
    for visit in schedule.generate(stages, micro_batches, chunks):
        stage, chunk = places[visit.place]
        forwards[visit.forward_tick, stage] = backwards[visit.backward_tick, stage] = Action(visit.micro_batch, chunk)
    ticks = tuple(
        tuple(TickWork(backwards.get((tick, stage)), None, forwards.get((tick, stage))) for stage in range(stages))
        for tick in range(max(backwards)[0] + 1)
    )
    table = Table(name, stages, micro_batches, chunks, places, ticks, splits_backward=False, aligned=aligned)
    return add_weight_gradients(table) if schedule.splits_backward and defers else table
