"""Every collective of jaxtrain's step, as `parallel/` issues them."""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxtrain.planner.costs.attention import context_transfers
from jaxtrain.planner.costs.experts import expert_transfers
from jaxtrain.planner.costs.groups import Layers
from jaxtrain.planner.costs.layouts import Layouts
from jaxtrain.planner.costs.shards import FP32, Shards
from jaxtrain.planner.costs.transfer import Transfer
from jaxtrain.planner.hardware.rates import Values

# The share of a layer's gradients that is reduced while the rest are made. The last have nothing to run beside.
EARLY_GRADIENTS = 0.95
# Over `ep`, the experts' are complete only after the loop for rows that were left over, with just attention to come.
EARLY_EXPERT_GRADIENTS = 0.4


def layer_transfers(layouts: Layouts, group: Layers) -> list[Transfer]:
    """Those of one layer's passes."""
    parts = (_tensor, context_transfers, expert_transfers, _zero_in_layer)
    return _live(transfer for part in parts for transfer in part(layouts, group))


def other_transfers(layouts: Layouts) -> list[Transfer]:
    return _live([*_zero_in_step(layouts), *_pipeline(layouts)])


def _live(transfers: Iterable[Transfer]) -> list[Transfer]:
    counted = (transfer._replace(count=transfer.count * (transfer.ranks > 1)) for transfer in transfers)
    return [transfer for transfer in counted if np.any(transfer.count)]


def step_bytes(layouts: Layouts) -> Values:
    """The sum over a step, as `explain` counts it."""
    count = layouts.choices.micro_batches
    repeats = {"micro_batch": count, "tick": layouts.outline.ticks, "step": 1}
    total = sum((it.size * it.count * repeats[it.when] for it in other_transfers(layouts)), np.zeros(len(count)))
    for group in layouts.groups:
        for it in layer_transfers(layouts, group):
            fetches = layouts.runs_of(it.when) * count * group.fetches * it.prefetch
            total += it.size * it.count * np.maximum(group.passes(it.when), fetches)
    return total


def _tensor(layouts: Layouts, group: Layers) -> Iterator[Transfer]:
    tp, rings = layouts.choices.tp, layouts.choices.tp_overlap > 0
    for when, costs in group.costs.passes.items():
        size = group.total(costs.gathered) / np.maximum(costs.gathers, 1)
        # Each block's input gradient travels while its weights' gradients are made, unless those wait for a later pass.
        beside = (when == "backward") * ~layouts.schedule_has("splits_backward") * 2 / np.maximum(costs.gathers, 2)
        for kind in "all_gather", "reduce_scatter":
            yield Transfer("tp", when, kind, size, costs.gathers * ~rings / 2, tp, 1, overlaps=beside)
        yield Transfer("tp", when, "send", size / tp, costs.gathers * rings * (tp - 1), tp, 1, overlaps=True)


def _zero_stride(layouts: Layouts, it: Shards) -> Values:
    return layouts.choices.tp * (layouts.choices.ep if "expert" in it.like.axes else 1)


def _zero_in_layer(layouts: Layouts, group: Layers) -> Iterator[Transfer]:
    zero = layouts.choices.zero
    for it in (it for it in group.shards if it.large):
        whole, ranks = it.shard * it.zero_ranks, (it.zero_ranks, _zero_stride(layouts, it))
        # Among a ring's hops, XLA finds room for the gather in only one of the two passes.
        beside, gathered = np.where(layouts.uses("ring"), 0.5, 1), layouts.held_itemsize(it) * whole
        for when in "forward", "backward":
            yield Transfer(
                "dp", when, "all_gather", gathered, zero == 3, *ranks, beside, prefetch=True, arrays=it.arrays
            )
        if it.like.trains:
            is_late = (it.like.role == "expert") & (layouts.choices.ep > 1)
            early = np.where(is_late, EARLY_EXPERT_GRADIENTS, EARLY_GRADIENTS)
            waits = layouts.schedule_has("splits_backward") & it.deferred
            for when, now in ("backward", ~waits), ("weight", waits):
                yield Transfer(
                    "dp", when, "reduce_scatter", FP32 * whole, now & (zero >= 2), *ranks, early, arrays=it.arrays
                )


def _zero_in_step(layouts: Layouts) -> Iterator[Transfer]:
    choices, zero = layouts.choices, layouts.choices.zero
    small: Values = 0
    for it, layers in layouts.all_shards:
        if not it.large:
            small += FP32 * layers * it.working
            continue
        size = layouts.held_itemsize(it)
        whole, stride, trains = it.shard * it.zero_ranks, _zero_stride(layouts, it), it.like.trains
        # On a single stage, each layer is reduced while the last micro-batch's backward goes on below it.
        ranks, early = (it.zero_ranks, stride), (choices.pp == 1) & it.like.stacked
        arrays = layers * it.arrays
        yield Transfer("dp", "step", "all_gather", size * layers * whole, zero < 3, *ranks, arrays=arrays)
        yield Transfer(
            "dp", "step", "reduce_scatter", FP32 * layers * whole, (zero < 2) & trains, *ranks, early, arrays=arrays
        )
        yield Transfer(
            "dp", "step", "all_reduce", FP32 * layers * it.shard, trains, it.copies, stride * it.zero_ranks, early
        )
        if it.like.stacked:
            yield Transfer("dp", "step", "all_gather", size * whole, zero == 3, *ranks)
        else:
            uses = 1 + (layouts.blueprint.head == layouts.blueprint.embedding)
            reads = uses * layouts.runs_of("forward")
            yield Transfer("dp", "micro_batch", "all_gather", size * whole, reads * (zero == 3), *ranks)
            yield Transfer("dp", "micro_batch", "reduce_scatter", FP32 * whole, uses * trains * (zero >= 2), *ranks)
    yield Transfer("dp", "step", "all_gather", small, 1, layouts.head.zero_ranks, choices.tp)
    yield Transfer("dp", "step", "all_reduce", small, 1, layouts.gpus / choices.pp, 1)


def _pipeline(layouts: Layouts) -> Iterator[Transfer]:
    pp, tp = layouts.choices.pp, layouts.choices.tp
    piece, stride = layouts.activation_bytes / tp, layouts.gpus / pp
    wires = 2 + 2 * (layouts.schedule_has("v_shaped") & (pp > 2))
    forwards = layouts.runs_of("forward")
    # A GPU runs one collective at a time, so a send hides only under layers that have none of their own.
    choices = layouts.choices
    hides = (tp * choices.cp * choices.ep == 1) & ((choices.zero < 2) | (choices.dp == 1))
    yield Transfer("pp", "tick", "send", piece, wires * (forwards + 1) / 2, pp, stride, overlaps=hides)
    # All stages share the vocabulary: the embedding's sum, the head's input, and the gradients of both.
    sums = 2 * forwards + 1 + bool(layouts.blueprint.trained_part(layouts.blueprint.embedding))
    yield Transfer("pp", "micro_batch", "all_reduce", piece, sums, pp, stride)
    yield Transfer("tp", "micro_batch", "all_gather", layouts.activation_bytes, sums, tp, 1)
    statistics = 2 * FP32 * layouts.loss_chunk_tokens * tp * pp
    yield Transfer("tp", "micro_batch", "all_gather", statistics, forwards * layouts.loss_chunks * (pp == 1), tp, 1)
    yield Transfer("pp", "micro_batch", "all_gather", statistics, forwards * layouts.loss_chunks, pp, stride)
