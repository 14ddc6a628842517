"""One short generator per schedule. Each says in which tick every forward and backward runs.

The layers are cut into `stages × chunks` chunks. A chunk's place is its position in the model, counted from the input.
In one tick, every stage works and then sends its results to its neighbours. Once the pipeline is
full, every stage does one forward and one backward in each tick, so none waits for another, whatever those cost.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Visit(NamedTuple):
    """When one micro-batch runs forward and backward through one chunk."""

    micro_batch: int
    place: int
    forward_tick: int
    backward_tick: int


def breadth_first(stages: int, micro_batches: int, chunks: int) -> Iterator[Visit]:
    """Every micro-batch goes through a chunk before any enters the next. With one chunk, this is AFAB (GPipe)."""
    lap = max(micro_batches, stages)  # Ticks from a micro-batch's start in one chunk to its start in the next.
    turn = (chunks - 1) * lap + stages - 1  # The tick in which the first micro-batch reaches the last layers.
    for index in range(micro_batches):
        for place in range(stages * chunks):
            distance = place // stages * lap + place % stages
            yield Visit(index, place, index + distance, index + micro_batches + 2 * turn - distance)


def depth_first(stages: int, micro_batches: int, chunks: int) -> Iterator[Visit]:
    """Groups of about `stages` micro-batches go through all chunks and straight back. With one chunk, this is 1F1B."""
    groups = max(micro_batches // stages, 1)
    longest_lap = max(-(-micro_batches // groups), stages)
    first_backward = (chunks - 1) * longest_lap + stages
    for group in range(groups):
        first, stop = group * micro_batches // groups, (group + 1) * micro_batches // groups
        lap = max(stop - first, stages)
        for index in range(first, stop):
            start = first * chunks + index - first
            for place in range(stages * chunks):
                chunk, stage = divmod(place, stages)
                way_back = (chunks - 1 - chunk) * lap + stages - 1 - stage
                yield Visit(index, place, start + chunk * lap + stage, start + first_backward + way_back)


def down_and_up(stages: int, micro_batches: int, chunks: int) -> Iterator[Visit]:
    """The first chunks run from the first stage to the last, and the second chunks back again, like a V.

    A micro-batch starts every other tick, so each stage alternates between its two chunks.
    """
    places = stages * chunks
    for index in range(micro_batches):
        for place in range(places):
            yield Visit(index, place, 2 * index + place, 2 * index + 2 * places - 1 - place)


@dataclasses.dataclass(frozen=True)
class ScheduleKind:
    """How to make the table of one named schedule."""

    generate: Callable[[int, int, int], Iterator[Visit]]
    default_chunks: int
    takes_other_chunks: bool = False
    splits_backward: bool = False
    v_shaped: bool = False
    """Whether every other chunk runs from the last stage back to the first."""


SCHEDULES = {
    "afab": ScheduleKind(breadth_first, 1),
    "1f1b": ScheduleKind(depth_first, 1),
    "interleaved": ScheduleKind(depth_first, 2, takes_other_chunks=True),
    "breadth_first": ScheduleKind(breadth_first, 2, takes_other_chunks=True),
    "zero_bubble": ScheduleKind(depth_first, 1, takes_other_chunks=True, splits_backward=True),
    "dualpipe_v": ScheduleKind(down_and_up, 2, splits_backward=True, v_shaped=True),
}
