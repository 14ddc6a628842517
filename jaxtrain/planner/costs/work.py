"""One device's matmul FLOPs, and the memory traffic of its other kernels."""

import numpy as np

from jaxtrain.model.token_rows import ROWS
from jaxtrain.parallel.costing.layouts import FP32, Values
from jaxtrain.parallel.data import costs as zero
from jaxtrain.parallel.expert import costs as expert
from jaxtrain.planner.costs.groups import GroupCosts
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.hardware.rates import multiplied_width

NEWTON_SCHULZ_STEPS = 5
# The update reads and writes the master weight and both moments, and reads the gradient twice: once for its norm.
OPTIMIZER_TRAFFIC = 8 * FP32
# The softmax's two reductions read the logits. A third kernel reads them and writes their gradient.
LOGIT_PASSES = 4
# The barriers that pair collectives with matmuls keep some element-wise kernels apart.
UNFUSED_BY_BARRIERS = 1.15


def layer_traffic(steps: Steps, group: GroupCosts, copy_share: float) -> dict[str, Values]:
    """Bytes by pass, outside one layer's matmuls and attention. Matmuls hide all but `copy_share` of a plain copy."""
    size, costs, rows = steps.itemsize, group.costs, group.rows
    # Saving an activation copies it into its buffer: a read and a write. An element-wise kernel only adds a write.
    kept = group.total(costs.saved)
    cheap = np.maximum(kept - group.total(group.saved_under("selective")), 0)
    saved = ~steps.unrolls * copy_share * (2 * (kept + (1 - group.experts_recomputed) * group.dispatched_bytes) - cheap)
    deferred = steps.splits_backward * 2 * group.total(costs.deferred)
    moved = {"forward": saved, "backward": saved / 2 + deferred / 2, "weight": deferred}
    for it in (it for it in group.shards if it.large):
        is_expert = it.like.role == "expert"
        # A layer's weights are copied out of the stacked weights. Its gradients are added to their sums.
        sliced = 2 * it.itemsize * zero.held_entries(steps, it) * (~steps.unrolls | (steps.choices.zero == 3))
        by_cublas = steps.unrolls & (not is_expert) & (zero.summed_entries(steps, it) >= it.working)
        summed = 3 * FP32 * zero.summed_entries(steps, it) * ~by_cublas
        # Under `ep` the parts' gradients are added in the weights' type and widened. Without it they come in fp32.
        halves = is_expert * np.where(steps.choices.ep > 1, FP32 + size * rows.parts, 3 * FP32 * (rows.parts - 1))
        halves = halves * it.working
        moved["forward"] = moved["forward"] + sliced
        moved["backward"] = moved["backward"] + sliced + it.like.trains * (summed + halves)
    merged, permuted = sum(call.merging_bytes for call in group.attention), expert.permuted_bytes(steps, rows)
    for kind, part in costs.passes.items():
        # Element-wise kernels run over all of the experts' slots, used or not.
        own = part.traffic.per_token * steps.tokens + part.traffic.per_row * rows.slots
        own += merged * (part.attention_forward + 1.5 * part.attention_backward) + part.row_moves * permuted
        own += sum(call.memory_traffic(kind, group.slots.recomputed) for call in group.recurrences)
        moved[kind] = moved[kind] + own * np.where(steps.overlaps, UNFUSED_BY_BARRIERS, 1)
    return moved


def head_traffic(steps: Steps) -> Values:
    """Bytes for one micro-batch, in the loss and in the gradients of the head and the embedding."""
    # Each table's unsharded gradient is filled with zeros, and later transposed for its reduce-scatter.
    tables = 3 * sum(zero.unsharded_gradient_bytes(steps, it) for it in (steps.head, *steps.tables))
    passes, logits = LOGIT_PASSES + 2 * (steps.runs_of("forward") - 1), steps.logits
    return passes * steps.itemsize * logits.chunks * logits.tokens * logits.vocab + tables


def update_traffic(steps: Steps) -> Values:
    traffic = OPTIMIZER_TRAFFIC + 2 * FP32 * bool(steps.config.optimizer.ema)
    return traffic * sum(it.shard * layers for it, layers in steps.all_shards if it.like.trains)


def update_flops(steps: Steps) -> Values:
    """Muon's Newton-Schulz iterations."""
    flops = 0.0
    if steps.config.optimizer.name == "muon":
        for weight in steps.blueprint.trained.values():
            if weight.role in ("matrix", "expert"):
                short, long = sorted(weight.shape[-2:])
                flops += NEWTON_SCHULZ_STEPS * weight.size * (4 * short + 2 * short**2 / long)
    return flops * steps.head.copies / steps.gpus


def step_flops(steps: Steps) -> Values:
    """Forward and backward, with masked and padded work, as `explain` counts them."""
    total = steps.choices.micro_batches * (
        _head_flops(steps) * steps.share_running(steps.blueprint.head) + outer_flops(steps)
    )
    for group in steps.groups:
        forward: Values = 0
        backward: Values = 0
        for call in group.attention:
            pairs = 2 * steps.choices.micro_batch * call.heads * call.blockwise_pairs
            forward = forward + pairs * multiplied_width(True, call.head_dim, call.value_dim)
            backward = backward + pairs * multiplied_width(False, call.head_dim, call.value_dim)
        for kind, it in group.costs.passes.items():
            attention = it.attention_forward * forward + it.attention_backward * backward
            total = total + steps.passes(group, kind) * (group.total(it.flops) + attention)
    return total


def _head_flops(steps: Steps) -> Values:
    forwards, logits = steps.runs_of("forward"), steps.logits
    entries = (forwards + 1 + steps.head.like.trains) * logits.vocab * steps.model.hidden
    # Every rank multiplies by all the trained rows of a frozen head.
    if rows := steps.blueprint.weights.get(steps.blueprint.head + ROWS):
        entries = entries + (forwards + 2) * rows.size
    return 2 * logits.chunks * logits.tokens * entries


def outer_flops(steps: Steps) -> Values:
    """One micro-batch's matmuls with a family's own matrices in the embedding, the final norm and the head."""
    blueprint, uses, entries = steps.blueprint, steps.outer_uses, 0
    at_entry = dict.fromkeys(blueprint.dense_names("embed"), uses.tables + blueprint.embedding_trains)
    for name, runs in (at_entry | dict.fromkeys(blueprint.dense_names("final_norm", "head"), uses.head + 1)).items():
        if (weight := blueprint.weights[name]).role == "matrix":
            table = blueprint.embedding if name in at_entry else blueprint.head
            entries += (runs + weight.trains) * weight.size * steps.share_running(table)
    return 2 * entries * steps.tokens / steps.choices.tp
