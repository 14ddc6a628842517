"""Which calls of a linear recurrence the fused kernel takes, and what it then moves. This needs no Pallas."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from jaxtrain.kernels.linear_recurrences import CHUNK, LinearRecurrence, delta_rule, state_space, without_strengths
from jaxtrain.kernels.stretches import Summarised

WIDEST, ITEMSIZE = 128, 2


def padded_width(width: int) -> int:
    return max(64, 1 << (width - 1).bit_length())


class LinearUse(NamedTuple):
    is_delta_rule: bool
    decays_by_channel: bool
    key_heads: int
    heads: int
    key_width: int
    value_width: int

    @classmethod
    def of(cls, step: Any, arrays: Sequence[Any]) -> Self | None:
        """None for any other step of `ops.recur`."""
        if step is not delta_rule and step is not state_space:
            return None
        q, _, log_decay, *_, v = arrays
        return cls(step is delta_rule, log_decay.ndim == 4, q.shape[2], v.shape[2], q.shape[3], v.shape[3])

    @property
    def step(self) -> Summarised:
        return delta_rule if self.is_delta_rule else state_space

    @property
    def limit(self) -> str | None:
        """Why the kernel does not take it."""
        if self.decays_by_channel:
            return "takes no decay for each channel"
        return f"takes keys and values of up to {WIDEST}" if max(self.key_width, self.value_width) > WIDEST else None

    def fused_bytes(self) -> tuple[float, float, float]:
        """For each token: those moved in forward; in backward, with the walk that it repeats; and those held then."""
        key, value = padded_width(self.key_width), padded_width(self.value_width)
        state, pairs, shared = key * value / CHUNK, CHUNK * (1 + self.is_delta_rule), key * self.key_heads / self.heads
        walk, outputs = 3 * shared + 2 * pairs - CHUNK + 2 * value + state, shared + CHUNK + 2 * value + state
        gradients, size = 4 * shared + pairs + 7 * value + 3 * state + 2 * key, ITEMSIZE * self.heads
        return size * (walk + outputs), size * (walk + gradients), size * (pairs + 2 * (value + state + key))


def with_kernel(kernel: Callable[..., LinearRecurrence] | None, step: Any, arrays: Sequence[Any]) -> Any:
    """The same step, run by `kernel` if that takes it."""
    if not kernel or not (use := LinearUse.of(step, arrays)) or use.limit:
        return step
    return Summarised(kernel if use.is_delta_rule else without_strengths(kernel))
