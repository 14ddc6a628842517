"""How much room the checkpoints that are still to come will take, and which setting would make them fit."""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxtrain.settings.checkpoint import CheckpointConfig


@dataclasses.dataclass(frozen=True)
class Room:
    free_bytes: int
    each_bytes: int
    """Of one checkpoint, without what all share."""
    shared_bytes: int
    """The frozen weights, where they can be linked."""
    steps: range
    """Those still to train."""
    deletable: Sequence[bool] = ()
    """For each checkpoint that is there, newest first: whether it is no milestone."""

    def peak(self, settings: CheckpointConfig) -> int:
        """The most checkpoints that will be there beyond today's: in the last save, before an old one is deleted."""
        steps, window = self.steps, settings.keep + 1
        if (saves := self._saves_from(steps.start, settings)) < window:
            return max(1, saves - sum(self.deletable[window - saves :]))
        before_window = bisect.bisect(steps, False, key=lambda step: self._saves_from(step, settings) < window) - 1
        return max(1, window + _multiples(settings.keep_every, steps[:before_window]) - sum(self.deletable))

    def _saves_from(self, step: int, settings: CheckpointConfig) -> int:
        """The clock may call for a save after any step."""
        earlier, every, keep_every = range(step, self.steps[-1]), settings.every, settings.keep_every
        if settings.minutes:
            return 1 + len(earlier)
        both = _multiples(math.lcm(every, keep_every), earlier)
        return 1 + _multiples(every, earlier) + _multiples(keep_every, earlier) - both

    def shortage(self, settings: CheckpointConfig) -> str | None:
        """What is lacking, and a remedy; None if all will fit."""
        if (needed := self._bytes(settings)) <= self.free_bytes:
            return None
        count, lighter = self.peak(settings), self._lighter(settings)
        changes = next((it for it in lighter if self._bytes(settings.model_copy(update=it)) <= self.free_bytes), None)
        works = " ".join(f"checkpoint.{key}={value}" for key, value in (changes or _no_saves(settings)).items())
        return (
            f"{count:,} {'more ' * bool(self.deletable)}will be there at once, in {needed / 1e6:,.1f} MB, and "
            f"{self.free_bytes / 1e6:,.1f} MB are free. {works} would work{'' if changes else ', and saves nothing'}"
        )

    def _bytes(self, settings: CheckpointConfig) -> int:
        return self.shared_bytes + self.peak(settings) * self.each_bytes

    def _lighter(self, settings: CheckpointConfig) -> Iterator[dict[str, int]]:
        """Changes of the settings, the mildest first."""
        last = self.steps[-1]
        fitting = (self.free_bytes - self.shared_bytes) // self.each_bytes + len(self.deletable)
        sparser = [settings.keep_every << shift for shift in range(1, 64) if 0 < settings.keep_every << shift <= last]
        milestones = [{}, *({"keep_every": each} for each in [*sparser, 0] if settings.keep_every)]
        for keep in range(min(settings.keep, fitting), 0, -1):
            yield from (({"keep": keep} if keep < settings.keep else {}) | each for each in milestones)
        yield {"every": last, "every_minutes": 0} | milestones[-1]


def _no_saves(settings: CheckpointConfig) -> dict[str, int]:
    return {"every": 0} | ({"every_minutes": 0} if settings.every_minutes else {})


def _multiples(number: int, steps: range) -> int:
    return (steps[-1] // number - (steps[0] - 1) // number) if number and steps else 0
