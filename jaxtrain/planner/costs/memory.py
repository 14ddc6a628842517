"""The bytes that jaxtrain's step holds on one device at its peak."""

import functools

import numpy as np

from jaxtrain.parallel.traced.layer_costs import Amount
from jaxtrain.planner.costs import attention, experts
from jaxtrain.planner.costs.groups import Layers
from jaxtrain.planner.costs.layouts import Layouts
from jaxtrain.planner.costs.shards import FP32, Shards, is_frozen_and_split_inside
from jaxtrain.planner.hardware.rates import Values

STATE = ("master_weights", "optimizer")
# Temporaries share one block, with gaps between them. Erring high keeps the best layout from running out of memory.
PACKING_SLACK = 0.04
PINNED_SLACK = 1.15
# The experts' backward holds their rows; and for one half at a time, the gradients of their outputs and of their rows.
ROW_GRADIENTS = 2
# An exchange across nodes holds the blocks that leave and those that arrive, of the tokens and of their gradients.
CROSSING_BUFFERS = 4
# The grouped kernel is done with the last of an expert's three matrices before it makes the other two's gradients.
MATRICES_AT_ONCE = 2 / 3
# Of a layer's values, those whose gradients or fp32 copies are held beside them at one time.
GRADIENT_SHARE = 0.3


def memory_parts(layouts: Layouts) -> dict[str, Values]:
    """The first two parts are the state, which lives between steps; the compiler calls the rest temporaries."""
    fewer, places = layouts.by_layer
    outline, spare = layouts.outline, layouts.aligned
    weights = _weight_bytes(fewer, fewer.outer_shards)[:, places]
    activations = _inbox_slots(layouts) * layouts.activation_bytes / layouts.choices.tp
    for group, alike in zip(layouts.groups, fewer.groups, strict=True):
        weights += group.slots * _weight_bytes(fewer, alike.shards)[:, places]
        saved, deferred = (each[places] for each in _waiting_bytes(fewer, alike))
        waiting = (outline.activation_slots + spare) * saved + (outline.deferred_slots + spare) * deferred
        activations = activations + group.depth * waiting
    master, moments, working, sums = weights
    # Offloaded moments come back for the update, when the activations and the buffers have gone.
    away = layouts.offloads("optimizer") * moments
    buffers = np.maximum(_buffer_bytes(fewer)[places], away - activations)
    sums = sums - np.minimum(_late_gradient_bytes(fewer)[places], activations)
    temporaries = {"working_weights": working, "gradients": sums, "activations": activations, "buffers": buffers}
    temporaries["buffers"] = buffers + PACKING_SLACK * sum(temporaries.values())
    return {"master_weights": master, "optimizer": moments - away, **temporaries}


def _weight_bytes(layouts: Layouts, shards: list[Shards]) -> np.ndarray:
    """[part, layout]: their master copies, moments, working copies and summed gradients."""
    zero = layouts.choices.zero
    master, moments, working, sums = parts = np.zeros((4, len(zero)))
    for it in shards:
        stored = layouts.itemsize if it.like.is_large_and_frozen else FP32
        master += it.shard * stored
        held = np.where(zero == 3, it.shard, it.working) if it.large else it.working
        # A weight that is stored as it is used has no copy, unless it is gathered, or transposed for its gathers.
        transposed = (zero == 3) & (it.zero_ranks > 1) & is_frozen_and_split_inside(it.like)
        has_copy = (held > it.shard) | (layouts.held_itemsize(it) < stored) | transposed
        working += held * layouts.held_itemsize(it) * has_copy
        if it.like.trains:
            moments += layouts.moment_bytes(it)
            # With a single pass, a layer's gradient is reduced at once and never summed.
            is_sharded = it.large & ((zero >= 2) | (it.like.stacked & layouts.single_pass))
            sums += FP32 * np.where(is_sharded, it.shard, it.working)
    return parts


def _late_gradient_bytes(layouts: Layouts) -> Values:
    """With one micro-batch, the embedding's own gradient is made when the activations have gone."""
    blueprint, table = layouts.blueprint, layouts.head
    is_apart = blueprint.embedding != blueprint.head and blueprint.weights[blueprint.embedding].trains
    return is_apart * layouts.single_pass * (layouts.choices.zero < 2) * FP32 * table.working


def host_bytes(layouts: Layouts) -> Values:
    """What one device keeps in its host's memory."""
    waiting = (layouts.outline.activation_slots + layouts.aligned) * sum(
        group.depth * group.offloaded_bytes for group in layouts.groups
    )
    return waiting + layouts.offloaded_moments


def pinned_bytes(layouts: Layouts) -> Values:
    """The pinned pool that a device needs for that. Each array that a save copies passes through it as well."""
    largest = functools.reduce(np.maximum, (it.largest / it.zero_ranks * layers for it, layers in layouts.all_shards))
    return (layouts.choices.offload > 0) * (PINNED_SLACK * host_bytes(layouts) + 2 * FP32 * largest + 2**30)


def saved_bytes(layouts: Layouts) -> Values:
    """A save's copy of one device's state, which waits in the host's memory until it is written."""
    return sum((FP32 * it.shard + layouts.moment_bytes(it)) * layers for it, layers in layouts.all_shards)


def _waiting_bytes(layouts: Layouts, group: Layers) -> tuple[Values, Values]:
    """What one layer keeps of one micro-batch: for backward, and for a separate weight pass."""
    saved = _saved_bytes(layouts, group, group.costs.saved, 1 - group.recomputed_share) - group.offloaded_bytes
    return saved, layouts.schedule_has("splits_backward") * group.total(group.costs.deferred)


def _saved_bytes(layouts: Layouts, group: Layers, traced: Amount, saves_exchanges: Values) -> Values:
    """What the traced layer saves, and the results of the exchanges over `cp` and `ep` that it was traced without."""
    entries = experts.saved_entries(layouts, group)
    for heads in group.attention:
        more = heads.outputs + group.attended_keys_and_values(heads) - heads.keys_and_values
        entries = entries + layouts.tokens * more * layouts.uses("ulysses")
    return group.total(traced) + saves_exchanges * layouts.itemsize * entries


def _inbox_slots(layouts: Layouts) -> Values:
    """If every forward runs first, each micro-batch's gradient waits; and between chunks, so does its input."""
    choices = layouts.choices
    all_at_once = (choices.pp > 1) & (layouts.outline.activation_slots >= choices.micro_batches * choices.chunks)
    return all_at_once * choices.micro_batches * np.minimum(choices.chunks, 2)


def _buffer_bytes(layouts: Layouts) -> Values:
    """What lives only during one layer's backward or one chunk of the loss."""
    size, zero, table = layouts.itemsize, layouts.choices.zero, layouts.head
    sharded = table.zero_ranks > 1
    logits = 2 * size * layouts.loss_chunk_tokens * layouts.vocab_rows
    gathered = sharded * table.working * size * (zero == 3)
    gradient = sharded * table.working * FP32 * (zero >= 2) * table.like.trains
    tables = gathered + gradient
    # With one chunk there is no loop, so the logits have gone when the table's gradient is made. Their gradient stays.
    head = np.where(layouts.loss_chunks > 1, logits + tables, np.maximum(logits + gathered, logits / 2 + tables))
    layer: Values = 0
    all_prefetched: Values = 0
    for group in layouts.groups:
        large = [it for it in group.shards if it.large]
        prefetched = sharded * (zero == 3) * sum(layouts.held_itemsize(it) * it.working for it in large)
        layer, all_prefetched = np.maximum(layer, _layer_bytes(layouts, group, prefetched)), all_prefetched + prefetched
    # With one micro-batch no loop parts the two, and the compiler keeps the whole table and its gradient to the end.
    # Of one chunk, it keeps the logits' gradient instead, and makes the table's last.
    kept = np.where(layouts.loss_chunks > 1, tables, gathered + np.minimum(logits / 2, gradient))
    most = np.maximum(head, layer + layouts.single_pass * kept)
    return most + all_prefetched + layouts.activation_bytes * (2 + 4 / layouts.choices.tp)


def _layer_bytes(layouts: Layouts, group: Layers, prefetched: Values) -> Values:
    """The most that backward holds for one layer: while it makes the input's gradient, or the weights'."""
    # The compiler finishes one matrix's gradient before it starts the next, but the experts' come together.
    trained = [it for it in group.shards if it.large and it.like.trains]
    widest = functools.reduce(np.maximum, (it.working if it.like.role == "expert" else it.largest for it in trained), 0)
    values = _saved_bytes(layouts, group, group.saved_under("none"), True)
    row = group.rows.slots * layouts.model.hidden * layouts.itemsize
    # Unless they are made again, they are copied out of their stacks as backward needs them.
    values = values * np.where(group.recomputed_share, 1, 0.5)
    # Unless they were just gathered, the experts' weights are copied out of their stack.
    copied = (prefetched == 0) * layouts.itemsize * sum(it.working for it in group.shards if it.like.role == "expert")
    gradients, sums = row * (1 + ROW_GRADIENTS), FP32 * widest + row
    # A gradient that ZeRO's ranks do not divide is copied, to be padded.
    uneven: list[Values] = [np.where(it.shard * it.zero_ranks > it.working + 1, it.largest, 0) for it in trained]
    padded = FP32 * functools.reduce(np.maximum, uneven, 0)
    other_half: Values = 0
    if (rows := group.rows).choices:
        parts, buffer = rows.parts, rows.received * layouts.model.hidden * layouts.itemsize
        crossing = CROSSING_BUFFERS * experts.sends_blocks(layouts) * buffer / parts
        other_half = group.saved_under("none").per_row * rows.slots * (1 - 1 / parts)
        # Only the weights' gradients need the rows again, and the outputs' gradients for that long.
        needs_rows = group.experts_train | (group.recomputed_share > 0)
        gradients = row * np.where(needs_rows, 1 + ROW_GRADIENTS / parts, 1 / parts)
        # A loop of plain matmuls holds all its buffers from the start, and makes all gradients together.
        gradients = np.where(rows.fused, np.maximum(gradients, crossing), gradients + crossing)
        copied, padded = copied + ~rows.fused * FP32 * widest, rows.fused * padded
        # With `ep`, the rounds of the exchange add to the gradients of all three.
        by_turns = rows.fused & (layouts.choices.ep == 1)
        copied = copied * np.where(by_turns, MATRICES_AT_ONCE, 1)
        sums = np.where(by_turns, MATRICES_AT_ONCE * FP32 * widest + row + prefetched, sums)
    gradients = gradients + GRADIENT_SHARE * np.maximum(values - other_half, 0)
    attending = attention.workspace_bytes(layouts, group) + GRADIENT_SHARE * values + prefetched
    # What is offloaded of the next layer is on its way back.
    held = values + copied + group.offloaded_bytes
    return np.maximum(held + np.maximum(gradients + prefetched, sums + padded), held / 2 + attending)
