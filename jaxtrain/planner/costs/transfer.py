"""One kind of collective in a step."""

from typing import NamedTuple

from jaxtrain.planner.hardware.rates import Values


class Transfer(NamedTuple):
    axis: str
    """The mesh axis that it is charged to. Whatever ZeRO moves is `dp`'s."""
    when: str
    """Once per layer's `forward`, `backward` or `weight` pass; or per `micro_batch`, `tick` or `step`."""
    kind: str
    """As for `collective_seconds`; or `exchange`, for tokens on their way to the experts or back."""
    size: Values
    """Bytes of the whole, gathered buffer."""
    count: Values
    ranks: Values
    stride: Values
    """How many devices apart neighbouring ranks are."""
    overlaps: Values = False
    """The share of it that compute can run beside."""
    prefetch: bool = False
    """Whether it also runs for a stage's spare layer slots."""
    arrays: Values = 1
    """How many make up its `size`. Each pays a ring's latency."""
