"""A pipeline schedule as data."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple


class Action(NamedTuple):
    micro_batch: int
    chunk: int = 0


class TickWork(NamedTuple):
    """What one stage does in one tick, in this order. Results reach other stages at the end of the tick."""

    backward: Action | None = None
    weight: Action | None = None
    forward: Action | None = None


class Ends(NamedTuple):
    """Whether each is left to the stage at its end of the model. If not, all stages run it together."""

    embedding: bool = False
    head: bool = False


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

    def actions(self) -> Iterator[tuple[int, int, str, Action]]:
        """Every action with its tick, its stage and its field of `TickWork`, in the order in which they run."""
        for tick, row in enumerate(self.ticks):
            for stage, work in enumerate(row):
                for kind, action in zip(TickWork._fields, work, strict=True):
                    if action:
                        yield tick, stage, kind, action

    def neighbour(self, stage: int, action: Action, step: int) -> tuple[int, Action] | None:
        """The same micro-batch in the next layers (`step` 1) or the previous ones (-1). None past the model's ends."""
        place = self._places[stage, action.chunk] + step
        if not 0 <= place < len(self.placement):
            return None
        stage, chunk = self.placement[place]
        return stage, Action(action.micro_batch, chunk)

    @functools.cached_property
    def _places(self) -> dict[tuple[int, int], int]:
        return {chunk: place for place, chunk in enumerate(self.placement)}
