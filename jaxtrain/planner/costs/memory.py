"""A device's peak memory: which of the strategies' buffers the compiler keeps alive at the same time."""

import functools

import numpy as np

from jaxtrain.parallel.costing.layouts import FP32, Values
from jaxtrain.parallel.data import costs as zero
from jaxtrain.parallel.expert import costs as expert
from jaxtrain.parallel.pipeline import costs as pipeline
from jaxtrain.parallel.traced.layer_costs import Amount
from jaxtrain.planner.costs import attention, objective
from jaxtrain.planner.costs.groups import GroupCosts
from jaxtrain.planner.costs.steps import Steps

STATE = ("master_weights", "optimizer")
# XLA packs its temporaries into one block, with gaps. Erring high keeps the best layout from running out of memory.
PACKING_SLACK = 0.04
PINNED_SLACK = 1.15
# The grouped matmul is done with one of an expert's three matrices before it computes the other two's gradients.
MATRICES_AT_ONCE = 2 / 3
# The share of a layer's activations whose gradients or fp32 copies are alive at one time during its backward.
GRADIENT_SHARE = 0.3


def memory_parts(steps: Steps) -> dict[str, Values]:
    """Bytes by part. Those in `STATE` live between steps, and the others are the compiler's temporaries."""
    fewer, places = steps.by_layer
    weights = zero.weight_bytes(fewer, fewer.outer_shards)[:, places]
    activations = pipeline.inbox_bytes(steps, steps.outline, steps.stream) + objective.column_bytes(steps)
    for group, alike in zip(steps.groups, fewer.groups, strict=True):
        weights += group.slots.per_stage * zero.weight_bytes(fewer, alike.shards)[:, places]
        saved = (
            _saved_bytes(alike, alike.costs.saved, alike.slots.recomputed, alike.experts_recomputed)
            - alike.offloaded_bytes
        )
        deferred = fewer.splits_backward * alike.total(alike.costs.deferred)
        waiting = pipeline.waiting_bytes(steps, steps.outline, saved[places], deferred[places])
        activations = activations + group.slots.depth * waiting
    master, moments, working, sums = weights
    master = master + _carried_bytes(steps) + objective.reference_bytes(steps)
    # Offloaded moments come back for the update, when the activations and the buffers have been freed.
    away = steps.offloads("optimizer") * moments
    buffers = np.maximum(_buffer_bytes(fewer)[places], away - activations)
    sums = sums - np.minimum(_late_gradient_bytes(fewer)[places], activations)
    temporaries = {"working_weights": working, "gradients": sums, "activations": activations, "buffers": buffers}
    temporaries["buffers"] = buffers + PACKING_SLACK * sum(temporaries.values())
    return {"master_weights": master, "optimizer": moments - away, **temporaries}


def _carried_bytes(steps: Steps) -> Values:
    """Of predictors that do not run. Every stage has a slot for them, which its devices share."""
    entries, count = sum(steps.blueprint.weights[name].size for name in steps.blueprint.carried), steps.model.mtp_layers
    return steps.itemsize * entries / max(count, 1) * np.ceil(count / steps.choices.pp) * steps.choices.pp / steps.gpus


def host_bytes(steps: Steps) -> Values:
    """What `train.offload` keeps in the host's memory for one device."""
    turn = sum(group.slots.depth * group.offloaded_bytes for group in steps.groups)
    return pipeline.waiting_bytes(steps, steps.outline, turn) + steps.offloaded_moment_bytes


def pinned_bytes(steps: Steps) -> Values:
    """The pool of pinned host memory that offloading needs. A checkpoint's arrays pass through it too."""
    largest = functools.reduce(np.maximum, (it.largest / it.zero_ranks * layers for it, layers in steps.all_shards))
    return (steps.choices.offload > 0) * (PINNED_SLACK * host_bytes(steps) + 2 * FP32 * largest + 2**30)


def checkpoint_bytes(steps: Steps) -> Values:
    """The copy of one device's state that waits in the host's memory while a checkpoint is written."""
    return sum(
        (FP32 * it.shard + zero.moment_bytes(steps, it) + zero.average_bytes(steps, it)) * layers
        for it, layers in steps.all_shards
    )


def _late_gradient_bytes(steps: Steps) -> Values:
    """With one micro-batch, an untied embedding's gradient is computed only after the activations have been freed."""
    blueprint = steps.blueprint
    is_apart = blueprint.embedding != blueprint.head and blueprint.weights[blueprint.embedding].trains
    return is_apart * steps.single_pass * (steps.choices.zero < 2) * FP32 * steps.head.working


def _saved_bytes(group: GroupCosts, traced: Amount, recomputed: Values = 0, experts_recomputed: Values = 0) -> Values:
    """What a layer saves for backward. It was traced without `cp` and `ep`, which save what they exchange."""
    exchanged = sum(call.saved_bytes for call in group.attention)
    exchanged = exchanged + sum(call.saved_bytes for call in group.recurrences)
    return group.total(traced) + (1 - recomputed) * exchanged + (1 - experts_recomputed) * group.dispatched_bytes


def _buffer_bytes(steps: Steps) -> Values:
    """What lives only during one layer's backward, one chunk of the loss, or the embedding's gradient."""
    logits, is_loop = steps.itemsize * steps.logits.tokens * steps.logits.vocab, steps.logits.chunks > 1
    table, gradient = zero.gathered_bytes(steps, [steps.head]), zero.unsharded_gradient_bytes(steps, steps.head)
    # A chunk holds its logits and their gradient. With a single chunk, the logits go before the table's gradient comes.
    head = table + logits + np.where(is_loop, logits + gradient, np.maximum(logits, gradient))
    prefetched = [zero.gathered_bytes(steps, group.shards) for group in steps.groups]
    layer = functools.reduce(np.maximum, map(functools.partial(_layer_bytes, steps), steps.groups, prefetched))
    # With one micro-batch, XLA keeps the gathered table and its gradient through the layers' backward. With a single
    # chunk too, it may keep the logits' gradient instead, and compute the table's last.
    kept = steps.single_pass * (table + np.where(is_loop, gradient, np.minimum(logits, gradient)))
    tables = (zero.unsharded_gradient_bytes(steps, it) for it in steps.tables)
    embedding = np.maximum(zero.gathered_bytes(steps, steps.tables), sum(tables))
    # A block's input and its gradient are gathered over `tp`. A tick holds a stream and a gradient, each in and out.
    always = sum(prefetched) + 2 * steps.activation_bytes + 4 * steps.stream.whole
    return np.maximum(np.maximum(head, embedding), layer + kept) + always


def _layer_bytes(steps: Steps, group: GroupCosts, prefetched: Values) -> Values:
    """The peak of one layer's backward: at the input's gradient, at the weights', in attention or in a recurrence."""
    # XLA finishes one matrix's gradient before it starts the next, but computes all the experts' together.
    trained = [it for it in group.shards if it.large and it.like.trains]
    at_once = (it.working if it.like.role == "expert" else it.largest for it in trained)
    widest: Values = functools.reduce(np.maximum, at_once, 0)
    # A recomputed layer holds all its activations. Another copies them out of their buffers as it needs them.
    values = _saved_bytes(group, group.saved_under("none")) * np.where(group.experts_recomputed, 1, 0.5)
    # The experts' weights are copied out of the stacked weights, unless ZeRO-3 has just gathered them.
    copied = (prefetched == 0) * steps.itemsize * sum(it.working for it in group.shards if it.like.role == "expert")
    gradients, sums, padded = GRADIENT_SHARE * values, FP32 * widest, zero.padded_gradient_bytes(trained)
    if (rows := group.rows).choices:
        other_half = group.saved_under("none").per_row * rows.slots * (1 - 1 / rows.parts)
        gradients = expert.gradient_bytes(steps, rows, group.experts_train | (group.experts_recomputed > 0))
        gradients += GRADIENT_SHARE * np.maximum(values - other_half, 0)
        # A loop of plain matmuls holds all the weights' gradients from the start.
        copied, padded = copied + ~rows.fused * sums, rows.fused * padded
        # So does the grouped matmul under `ep`, where later rounds of the dispatch add to them.
        by_turns = rows.fused & (steps.choices.ep == 1)
        copied = copied * np.where(by_turns, MATRICES_AT_ONCE, 1)
        sums = np.where(by_turns, MATRICES_AT_ONCE * sums + prefetched, sums)
        sums += rows.slots * steps.model.hidden * steps.itemsize
    recurring = (call.workspace_bytes for call in group.recurrences)
    workspace = functools.reduce(np.maximum, recurring, attention.workspace_bytes(steps, group))
    mixing = workspace + GRADIENT_SHARE * values + prefetched
    # The next layer's offloaded activations are being prefetched from the host.
    held = values + copied + group.offloaded_bytes
    return np.maximum(held + np.maximum(gradients + prefetched, sums + padded), held / 2 + mixing)
