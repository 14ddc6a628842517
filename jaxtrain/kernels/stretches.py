"""The form of a recurrence whose effect on the state can be summarised, so that `cp` need not join a row's pieces."""

import abc
import dataclasses
from collections.abc import Callable

from jax import Array


class Stretch(abc.ABC):
    """Consecutive tokens, with all the work that needs no state done. States and summaries are [rows, heads, ...]."""

    @abc.abstractmethod
    def blank(self) -> Array:
        """The state before a row's first token."""

    @abc.abstractmethod
    def run(self, state: Array) -> tuple[Array, Array]:
        """The state after these tokens, and their output."""

    @abc.abstractmethod
    def summary(self) -> Array:
        """What these tokens do to any state. Its size does not depend on their number."""

    @abc.abstractmethod
    def advance(self, state: Array, summary: Array) -> Array:
        """The state after any stretch as long as this one, for one head of one row."""


@dataclasses.dataclass(frozen=True)
class Summarised:
    """The step of `ops.recur` for such a recurrence. Its output has the last array's heads and width."""

    stretch: Callable[..., Stretch]
    """From `(starts, *arrays, *weights)`."""
    is_element_wise: bool = False
    """If so, it is as cheap to compute again as any of a layer's own element-wise work."""

    def __call__(self, state: Array | None, starts_bs: Array, *operands: Array) -> tuple[Array, Array]:
        tokens = self.stretch(starts_bs, *operands)
        return tokens.run(tokens.blank() if state is None else state)
