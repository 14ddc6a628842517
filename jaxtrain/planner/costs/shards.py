"""How many entries of each weight a device holds: the arithmetic of `parallel.layout`, for many layouts at once."""

import collections
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxtrain.model.weights import Weight
from jaxtrain.parallel.layout import RULES, defers_gradient, zero_dimension
from jaxtrain.planner.hardware.rates import Values

if TYPE_CHECKING:
    from jaxtrain.planner.costs.layouts import Layouts

FP32 = 4


class Shards(NamedTuple):
    """Weights that are split and treated alike. Sizes are entries on one device; in a group, those of one layer."""

    like: Weight
    """The first of them."""
    working: Values
    shard: Values
    """Of the master weight, with ZeRO's padding."""
    largest: Values
    """The working size of the largest one."""
    zero_ranks: Values
    copies: Values
    """The ranks that hold the same shard."""
    arrays: int
    """How many weights they are."""

    @property
    def large(self) -> bool:
        return self.like.low_precision

    @property
    def deferred(self) -> bool:
        return defers_gradient(self.like)


def is_frozen_and_split_inside(weight: Weight) -> bool:
    """Whether ZeRO splits it along another dimension than a layer's first. XLA gathers along the outermost."""
    return weight.is_large_and_frozen and zero_dimension(weight) not in (None, int(weight.stacked))


def shards_of(layouts: "Layouts", weights: Iterable[Weight]) -> list[Shards]:
    alike = collections.defaultdict(list)
    for weight in weights:
        mesh_axes = frozenset(axis for name in weight.axes for axis in RULES.get(name, ()))
        by_zero = zero_dimension(weight) is None, is_frozen_and_split_inside(weight)
        alike[weight.role, weight.trains, mesh_axes, by_zero].append(weight)
    return [_split(layouts, each) for each in alike.values()]


def _split(layouts: "Layouts", alike: list[Weight]) -> Shards:
    choices, first = layouts.choices, alike[0]
    split_ranks = math.prod(layouts.axis_sizes[axis] for name in first.axes for axis in RULES.get(name, ()))
    if "vocab" in first.axes:
        share = layouts.vocab_rows / layouts.model.vocab
    else:
        share = (choices.pp / first.shape[0] if first.stacked else 1) / split_ranks
    sizes = [weight.size for weight in alike]
    by_length: collections.Counter[int] = collections.Counter()
    for weight in alike:
        if (dimension := zero_dimension(weight)) is not None:
            by_length[weight.shape[dimension]] += weight.size
    zero_ranks: Values = 1
    shard = working = share * sum(sizes)
    if by_length:
        sharers = choices.zero_group * choices.cp * (1 if "expert" in first.axes else choices.ep)
        zero_ranks = np.where(choices.zero, sharers, 1)
        shard = share * sum(size / length * np.ceil(length / zero_ranks) for length, size in by_length.items())
    copies = layouts.gpus / (split_ranks * zero_ranks)
    return Shards(first, working, shard, share * max(sizes), zero_ranks, copies, len(alike))
