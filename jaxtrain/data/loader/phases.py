"""The batch size and the mixture at each step, and the number of steps in a run."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jaxtrain.data.loader.schedule import Schedule


class PhaseSteps(NamedTuple):
    """The steps from `step` until the next phase begins."""

    step: int
    rows: int
    weights: tuple[int, ...]


class Phases:
    def __init__(self, schedule: Schedule, sizes: Mapping[str, int]) -> None:
        """`sizes` are the sources' numbers of rows, which serve as weights where none are given."""
        weights = [size if (given := schedule.weights[name]) is None else given for name, size in sizes.items()]
        self.spans = [PhaseSteps(1, schedule.global_batch, _whole_numbers(weights))]
        for phase in schedule.phases:
            last, named = self.spans[-1], dict(phase.weights or ())
            changed = _whole_numbers([named[name] for name in sizes]) if named else last.weights
            self.spans.append(PhaseSteps(phase.step, phase.global_batch or last.rows, changed))

    def at(self, step: int) -> PhaseSteps:
        if step < 1:
            raise ValueError(f"steps count from 1, not from {step}")
        return self.spans[bisect.bisect_right(self.spans, step, key=lambda span: span.step) - 1]

    def lengths(self, first: int, stop: int) -> Iterator[tuple[PhaseSteps, int]]:
        """Each span with the number of its steps that lie in [first, stop)."""
        ends = [span.step for span in self.spans[1:]] + [stop]
        for span, end in zip(self.spans, ends, strict=True):
            yield span, max(0, min(end, stop) - max(span.step, first))

    def steps_for(self, rows: Fraction) -> int:
        """The fewest steps that hold so many rows."""
        for span, following in itertools.pairwise(self.spans):
            held = span.rows * (following.step - span.step)
            if rows <= held:
                break
            rows -= held
        else:
            span = self.spans[-1]
        return span.step - 1 + math.ceil(rows / span.rows)


def _whole_numbers(weights: Sequence[float]) -> tuple[int, ...]:
    """The same proportions, exactly: 0.7 and 0.3 are 7 and 3."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    numbers = [int(fraction * scale) for fraction in fractions]
    divisor = math.gcd(*numbers)
    return tuple(number // divisor for number in numbers)
