"""What data parallelism and ZeRO hold and send on one device. `zero.py` has the table of stages."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxtrain.model.weights import Weight
from jaxtrain.parallel.costing.layouts import FP32, Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.data.zero import is_held_in_fp8
from jaxtrain.parallel.layout import RULES, defers_gradient, working_size, zero_dimension

# The share of a layer's reduce-scatters that overlaps with its backward. The last gradient has no compute after it.
EARLY_GRADIENTS = 0.95
# The same for experts under `ep`, whose gradients are ready only when attention's backward is all that is left.
EARLY_EXPERT_GRADIENTS = 0.4


class Shards(NamedTuple):
    """Weights that are sharded alike. Sizes count entries on one device; for a layer's weights, those of one layer."""

    like: Weight
    """The first of them."""
    working: Values
    """What the device computes with, after ZeRO's all-gather."""
    shard: Values
    """Its shard of the master weights, with ZeRO's padding."""
    largest: Values
    """The working size of the largest of them."""
    zero_ranks: Values
    copies: Values
    """How many ranks hold the same shard."""
    arrays: int
    """How many weights they are."""
    itemsize: int
    """The bytes of one working entry."""
    stages: Values = 1
    """For a table that one stage computes with: how many stages' master shards make it up."""

    @property
    def stage_shard(self) -> Values:
        """ZeRO's shard of what the stage computes with."""
        return self.shard * self.stages

    @property
    def large(self) -> bool:
        return self.like.low_precision


def shards_of(layouts: Layouts, names: Iterable[str]) -> list[Shards]:
    alike = collections.defaultdict(list)
    for weight_name in names:
        weight = layouts.blueprint.weights[weight_name]
        mesh_axes = frozenset(axis for name in weight.axes for axis in RULES.get(name, ()))
        by_zero = zero_dimension(weight) is None, _is_transposed_to_gather(weight)
        table = weight_name if "vocab" in weight.axes else None
        alike[table, weight.role, weight.trains, mesh_axes, by_zero].append(weight)
    return [_shards(layouts, each, table) for (table, *_), each in alike.items()]


def _shards(layouts: Layouts, alike: list[Weight], table: str | None) -> Shards:
    choices, first, vocab = layouts.choices, alike[0], layouts.model.vocab
    split_ranks = math.prod(layouts.axis_sizes[axis] for name in first.axes for axis in RULES.get(name, ()))
    if "vocab" in first.axes:
        share = working_size("vocab", vocab, split_ranks) / vocab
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
        zero_ranks = _zero_ranks(layouts, "expert" in first.axes)
        shard = share * sum(size / length * np.ceil(length / zero_ranks) for length, size in by_length.items())
    copies = layouts.gpus / (split_ranks * zero_ranks)
    in_fp8 = layouts.config.holds_fp8_weights and is_held_in_fp8(first)
    itemsize = 1 if in_fp8 else layouts.itemsize if first.low_precision else FP32
    stages = choices.pp / layouts.stages_sharing(table) if table else 1
    largest = share * max(sizes) * stages
    return Shards(first, working * stages, shard, largest, zero_ranks, copies, len(alike), itemsize, stages)


def _zero_ranks(layouts: Layouts, of_experts: bool = False) -> Values:
    choices = layouts.choices
    return np.where(choices.zero, choices.zero_group * choices.cp * (1 if of_experts else choices.ep), 1)


def _is_transposed_to_gather(weight: Weight) -> bool:
    """XLA all-gathers along the outermost dimension, so it copies a frozen weight that ZeRO shards along another."""
    return weight.is_large_and_frozen and zero_dimension(weight) not in (None, int(weight.stacked))


def weight_bytes(layouts: Layouts, shards: list[Shards]) -> np.ndarray:
    """[part, layout]: the master weights, the optimizer's moments, the working copies and the summed gradients."""
    zero = layouts.choices.zero
    master, moments, working, sums = parts = np.zeros((4, len(zero)))
    for it in shards:
        stored = layouts.itemsize if it.like.is_large_and_frozen else FP32
        master += it.shard * stored
        held = held_entries(layouts, it)
        # The master weight serves as the working copy, unless it must be gathered, cast or transposed.
        transposed = (zero == 3) & (it.zero_ranks > 1) & _is_transposed_to_gather(it.like)
        working += held * it.itemsize * ((held > it.shard) | (it.itemsize < stored) | transposed)
        if it.like.trains:
            moments += moment_bytes(layouts, it)
            master += average_bytes(layouts, it)
            # Without gradient accumulation, a layer's gradient is reduced as soon as it is computed.
            at_once = it.large & it.like.stacked & layouts.single_pass
            sums += FP32 * np.where(at_once, it.shard, summed_entries(layouts, it))
    return parts


def held_entries(layouts: Layouts, it: Shards) -> Values:
    """The working weights that stay in memory through a step."""
    return np.where(layouts.choices.zero == 3, it.stage_shard, it.working) if it.large else it.working


def summed_entries(layouts: Layouts, it: Shards) -> Values:
    """The buffer in which the micro-batches' gradients are accumulated."""
    return np.where(layouts.choices.zero >= 2, it.stage_shard, it.working) if it.large else it.working


def moment_bytes(layouts: Layouts, it: Shards) -> Values:
    """Muon keeps one moment of a matrix, where AdamW keeps two."""
    has_one = layouts.config.optimizer.name == "muon" and it.like.role in ("matrix", "expert")
    itemsize = FP32 if layouts.config.optimizer.moments == "fp32" else 2
    return itemsize * it.like.trains * (1 if has_one else 2) * it.shard


def average_bytes(layouts: Layouts, it: Shards) -> Values:
    """Of `optimizer.ema`."""
    return FP32 * bool(layouts.config.optimizer.ema and it.like.trains) * it.shard


def gathered_bytes(layouts: Layouts, shards: list[Shards]) -> Values:
    """The buffer that ZeRO-3 all-gathers these weights into, for one use."""
    gathers = (layouts.choices.zero == 3) & (_zero_ranks(layouts) > 1)
    return gathers * sum(it.itemsize * it.working for it in shards if it.large)


def unsharded_gradient_bytes(layouts: Layouts, it: Shards) -> Values:
    """One micro-batch's whole gradient, which ZeRO-2 and ZeRO-3 hold until they have reduce-scattered it."""
    return FP32 * it.working * (it.like.trains & (layouts.choices.zero >= 2) & (it.zero_ranks > 1))


def padded_gradient_bytes(shards: list[Shards]) -> Values:
    """A gradient that ZeRO's ranks do not divide is copied, with padding, before its reduce-scatter."""
    uneven: list[Values] = [np.where(it.stage_shard * it.zero_ranks > it.working + 1, it.largest, 0) for it in shards]
    return FP32 * functools.reduce(np.maximum, uneven, 0)


def layer_transfers(layouts: Layouts, shards: list[Shards], cold_starts: Values) -> Iterator[Transfer]:
    """ZeRO-3's all-gathers of one layer's weights, and ZeRO-2's and ZeRO-3's reduce-scatters of its gradients."""
    zero = layouts.choices.zero
    for it in (it for it in shards if it.large):
        whole, ranks = it.shard * it.zero_ranks, (it.zero_ranks, _stride(layouts, it))
        # Beside ring attention's sends, XLA overlaps the all-gather in only one of the two passes.
        beside, gathered = np.where(layouts.uses("ring"), 0.5, 1), it.itemsize * whole
        for when in "forward", "backward":
            yield Transfer("dp", when, "all_gather", gathered, zero == 3, *ranks, beside, it.arrays)
            # Where a layer's weights were not prefetched, one more all-gather fetches them, and nothing overlaps it.
            yield Transfer("dp", when, "all_gather", gathered, (zero == 3) * cold_starts, *ranks, arrays=it.arrays)
        if it.like.trains:
            is_late = (it.like.role == "expert") & (layouts.choices.ep > 1)
            early = np.where(is_late, EARLY_EXPERT_GRADIENTS, EARLY_GRADIENTS)
            waits = layouts.splits_backward & defers_gradient(it.like)
            for when, now in ("backward", ~waits), ("weight", waits):
                count = now & (zero >= 2)
                yield Transfer("dp", when, "reduce_scatter", FP32 * whole, count, *ranks, early, it.arrays)


def outer_transfers(layouts: Layouts, shards: list[Shards], uses: int) -> Iterator[Transfer]:
    """The same for weights outside the layers, which a micro-batch `uses` so often and computes one gradient of."""
    zero = layouts.choices.zero
    for it in (it for it in shards if it.large):
        whole, ranks = it.stage_shard * it.zero_ranks, (it.zero_ranks, _stride(layouts, it))
        yield Transfer("dp", "micro_batch", "all_gather", it.itemsize * whole, uses * (zero == 3), *ranks)
        yield Transfer("dp", "micro_batch", "reduce_scatter", FP32 * whole, it.like.trains & (zero >= 2), *ranks)


def first_prefetch(layouts: Layouts, shards: list[Shards], cold_starts: Values) -> Iterator[Transfer]:
    """ZeRO-3 starts a step by all-gathering a group's first layer, unless each turn does that for itself."""
    count = (layouts.choices.zero == 3) & (cold_starts == 0)
    for it in (it for it in shards if it.large):
        ranks = it.zero_ranks, _stride(layouts, it)
        yield Transfer("dp", "step", "all_gather", it.itemsize * it.shard * it.zero_ranks, count, *ranks)


def step_transfers(layouts: Layouts, held: list[tuple[Shards, Values]]) -> Iterator[Transfer]:
    """The collectives that run once a step. `held` has all weights, each with the number of layers that hold it."""
    choices, zero = layouts.choices, layouts.choices.zero
    small: Values = 0
    sharded: Values = 0
    for it, layers in held:
        if not it.large:
            small += FP32 * layers * it.working
            sharded += FP32 * layers * it.working * (zero_dimension(it.like) is not None)
            continue
        of_stages = it.stages, layouts.gpus / choices.pp
        yield Transfer("pp", "step", "all_gather", it.itemsize * it.stage_shard, 1, *of_stages)
        yield Transfer("pp", "step", "reduce_scatter", FP32 * it.stage_shard, it.like.trains, *of_stages)
        whole, stride, trains = it.stage_shard * it.zero_ranks, _stride(layouts, it), it.like.trains
        weights, gradients, ranks = it.itemsize * whole, FP32 * whole, (it.zero_ranks, stride)
        # Without a pipeline, each layer's gradient is reduced during the last micro-batch's backward.
        early, arrays = (choices.pp == 1) & it.like.stacked, layers * it.arrays
        yield Transfer("dp", "step", "all_gather", layers * weights, zero < 3, *ranks, arrays=arrays)
        count = (zero < 2) & trains
        yield Transfer("dp", "step", "reduce_scatter", layers * gradients, count, *ranks, early, arrays)
        copies = it.copies, stride * it.zero_ranks
        yield Transfer("dp", "step", "all_reduce", FP32 * layers * it.shard, trains, *copies, early)
    yield Transfer("dp", "step", "all_gather", sharded, 1, _zero_ranks(layouts), choices.tp)
    yield Transfer("dp", "step", "all_reduce", small, 1, layouts.gpus / choices.pp, 1)


def _stride(layouts: Layouts, it: Shards) -> Values:
    return layouts.choices.tp * (layouts.choices.ep if "expert" in it.like.axes else 1)
