"""A collective that a strategy runs in a step."""

from typing import NamedTuple

from jaxtrain.parallel.costing.layouts import Values


class Transfer(NamedTuple):
    axis: str
    """The mesh axis that its time is reported under. All of ZeRO's traffic counts as `dp`."""
    when: str
    """It recurs in each layer's `forward`, `backward` or `weight` pass, or in each `micro_batch`, `tick` or `step`."""
    kind: str
    """`all_gather`, `reduce_scatter`, `all_reduce`, `all_to_all`, `send`, or a `ragged` all-to-all."""
    size: Values
    """The bytes of the whole buffer: an all-gather's result, a reduce-scatter's input."""
    count: Values
    ranks: Values
    stride: Values
    """How many devices apart neighbouring ranks are."""
    overlaps: Values = False
    """The share of it that can overlap with compute."""
    arrays: Values = 1
    """How many arrays make up `size`. Each of them pays a ring's latency."""
    share_of_stages: Values = 1
    """Below 1 if only one stage of a pipeline runs it, and the others wait."""
