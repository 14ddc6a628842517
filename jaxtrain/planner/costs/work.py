"""The arithmetic of jaxtrain's step on one device: matmul FLOPs and memory traffic."""

from typing import NamedTuple

import numpy as np

from jaxtrain.model.token_rows import ROWS
from jaxtrain.planner.costs import experts
from jaxtrain.planner.costs.attention import attended_pairs, share_without_window
from jaxtrain.planner.costs.groups import Layers
from jaxtrain.planner.costs.layouts import Layouts
from jaxtrain.planner.costs.shards import FP32
from jaxtrain.planner.hardware.rates import Values

NEWTON_SCHULZ_STEPS = 5
# Reading and writing the master weight and both moments, and reading the gradient for its norm and the update.
OPTIMIZER_TRAFFIC = 8 * FP32
# Two reductions read the logits, and a third kernel turns them into their gradient.
LOGIT_PASSES = 4


class Work(NamedTuple):
    flops: Values
    """Of matmuls."""
    traffic_bytes: Values
    """Of the other kernels."""


def layer_traffic(layouts: Layouts, group: Layers, copy_share: float) -> dict[str, Values]:
    """The bytes that one layer's other kernels move, by pass. Of a plain copy, only `copy_share` counts."""
    choices, size, costs = layouts.choices, layouts.itemsize, group.costs
    merged: Values = 0
    for heads in group.attention:
        # Each hop's result is added to a running fp32 sum; Ulysses reorders what it exchanges.
        hops = layouts.hops * share_without_window(layouts, heads.windows)
        per_entry = 2 * (FP32 + size) * hops + 4 * size * layouts.uses("ulysses") + 4 * FP32 * (layouts.hops > 0)
        merged = merged + layouts.tokens * (heads.outputs + heads.keys_and_values / 2) * per_entry
    # Values are copied into the stacks that keep them for a later pass, and some of them out again. Those that
    # element-wise work makes are only written a second time.
    kept = group.total(costs.saved)
    cheap = np.maximum(kept - group.total(group.saved_under("selective")), 0)
    exchanged = (1 - group.recomputed_share) * size * experts.saved_entries(layouts, group)
    saved = copy_share * (2 * (kept + exchanged) - cheap)
    deferred = layouts.schedule_has("splits_backward") * 2 * group.total(costs.deferred)
    moved = {"forward": saved, "backward": saved / 2 + deferred / 2, "weight": deferred}
    for it in (it for it in group.shards if it.large):
        is_expert = it.like.role == "expert"
        # A layer's weights are copied out of their stack, and their gradients' sums out and back in.
        sliced = 2 * layouts.held_itemsize(it) * np.where(choices.zero == 3, it.shard, it.working)
        summed = (4 + is_expert) * FP32 * np.where(choices.zero >= 2, it.shard, it.working)
        halves = is_expert * (choices.ep > 1) * (FP32 + size * group.rows.parts) * it.working
        moved["forward"] = moved["forward"] + sliced
        moved["backward"] = moved["backward"] + sliced + it.like.trains * (summed + halves)
    for kind, part in costs.passes.items():
        # Element-wise work runs over all of the experts' slots, used or not.
        own = part.traffic.per_token * layouts.tokens + part.traffic.per_row * group.rows.slots
        own += merged * (part.attention_forward + 1.5 * part.attention_backward)
        own += part.row_moves * size * experts.entries_per_move(layouts, group)
        moved[kind] = moved[kind] + own
    return moved


def head_work(layouts: Layouts) -> Work:
    """Of one micro-batch, with the embedding."""
    table, head = layouts.vocab_rows * layouts.model.hidden, layouts.head
    tokens, trains, zero = layouts.loss_chunks * layouts.loss_chunk_tokens, head.like.trains, layouts.choices.zero
    # Where ZeRO keeps only a shard of a table's gradient, a whole one is filled with zeros, and later transposed.
    tables = 2 * (head.zero_ranks > 1) * table * (3 * FP32 * trains * (zero >= 2))
    logits = (LOGIT_PASSES + 2 * (layouts.runs_of("forward") - 1)) * layouts.itemsize * tokens * layouts.vocab_rows
    # Every rank multiplies by all the trained rows of a frozen head.
    rows = layouts.blueprint.weights.get(layouts.blueprint.head + ROWS)
    entries = (layouts.runs_of("forward") + 1 + trains) * table
    entries = entries + (layouts.runs_of("forward") + 2) * (rows.size if rows else 0)
    return Work(2 * tokens * entries, logits + tables)


def update_work(layouts: Layouts) -> Work:
    entries = sum(it.shard * layers for it, layers in layouts.all_shards if it.like.trains)
    flops = 0.0
    if layouts.config.optimizer.name == "muon":
        for weight in layouts.blueprint.trained.values():
            if weight.role in ("matrix", "expert"):
                short, long = sorted(weight.shape[-2:])
                flops += NEWTON_SCHULZ_STEPS * weight.size * (4 * short + 2 * short**2 / long)
    return Work(flops * layouts.head.copies / layouts.gpus, OPTIMIZER_TRAFFIC * entries)


def step_flops(layouts: Layouts) -> Values:
    """What one device executes for the gradients, masked and padded work included, as `explain` counts it."""
    total = layouts.choices.micro_batches * head_work(layouts).flops
    for group in layouts.groups:
        scores: Values = 0
        outputs: Values = 0
        for heads in group.attention:
            pairs = 2 * layouts.choices.micro_batch * attended_pairs(layouts, heads.windows)
            scores, outputs = scores + pairs * heads.queries, outputs + pairs * heads.outputs
        for kind, it in group.costs.passes.items():
            attention = it.attention_forward * (scores + outputs) + it.attention_backward * (3 * scores + 2 * outputs)
            total = total + group.passes(kind) * (group.total(it.flops) + attention)
    return total
