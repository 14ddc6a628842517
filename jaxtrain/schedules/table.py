"""A pipeline schedule as data."""

import dataclasses
from typing import NamedTuple


class Action(NamedTuple):
    micro_batch: int
    chunk: int = 0


class TickWork(NamedTuple):
    """What one stage does in one tick, in this order. Results reach other stages at the end of the tick."""

    backward: Action | None = None
    weight: Action | None = None
    forward: Action | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    stages: int
    micro_batches: int
    chunks: int
    placement: tuple[tuple[int, int], ...]
    """The stage of each chunk of layers and its number on that stage, in the model's order."""
    ticks: tuple[tuple[TickWork, ...], ...]
    """Indexed by tick, then stage."""
    splits_backward: bool
    """Whether weight gradients are actions of their own; if not, `backward` computes them too."""
    aligned: bool
    """Whether all stages must run the same kinds of work in a tick, because the layers call `ppermute`.

    A stage that has no such work then runs it on dummy values and drops the result. That is called masked work.
    """
