"""Where a step spends its time, at the same rates that `explain --target` uses for a compiled step."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxtrain.parallel.costing.layouts import Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.expert.costs import ExpertRows, busiest_share
from jaxtrain.parallel.expert.sizes import updates_a_peer
from jaxtrain.parallel.pipeline.costs import busiest_loads
from jaxtrain.parallel.traced.flops import layer_loads
from jaxtrain.planner.costs import attention, matmuls, objective, work
from jaxtrain.planner.costs.groups import GroupCosts
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.costs.traffic import layer_transfers, micro_batch_transfers, step_transfers
from jaxtrain.planner.hardware import rates
from jaxtrain.planner.hardware.collectives import collective_seconds, ragged_seconds
from jaxtrain.planner.hardware.profiles import Cluster
from jaxtrain.settings.mesh import AXES

# Kernel launches, as counted in compiled steps: for each matmul of a pass, and for each hop of ring attention.
KERNELS_PER_MATMUL, KERNELS_PER_HOP = 7, 40
# Each action of a pipeline's tick is conditional, and the host waits for the GPU to read each condition.
SYNCS_PER_TICK = 9
# A GPU runs one collective at a time. The share of a pass that is left for ZeRO's collectives to overlap with: under
# ring attention, and under any other use of `tp`, `cp` or `ep`.
BESIDE_A_RING, BETWEEN_EXCHANGES = 1 / 3, 3 / 4
# The share of the prefetch of offloaded activations that compiled steps leave exposed.
EXPOSED_RETURN = 0.15
# The share of a pass's matmuls and attention during which a paired collective runs, if there are enough of those.
PAIRED_COVER = 0.82
# Stages wait for each other only at sends, so a stage with fewer layers wins back this share of the difference.
SPARE_SLOTS_REGAINED = 0.4


class PassSeconds(NamedTuple):
    """One layer's kernels in one pass."""

    matmuls: Values
    experts: Values
    attention: Values
    other: Values


def time_parts(steps: Steps, cluster: Cluster) -> dict[str, Values]:
    """Seconds a step: `compute`, each axis's exposed communication, exposed copies to the `host`, and `idle` time."""
    choices, outline, kernels = steps.choices, steps.outline, cluster.kernel_rates
    parts: dict[str, Values] = dict.fromkeys(("compute", *AXES, "host", "idle"), np.zeros(len(choices.dp)))
    parts["pp"] = (choices.pp > 1) * outline.ticks * SYNCS_PER_TICK * kernels.host_sync_us * 1e-6
    fewer, places = steps.by_layer
    chunk_backward: Values = 0
    layer_seconds: Values = 0
    # A tick lasts about as long as its busiest chunk, so layers that divide unevenly add to the bubble.
    chunk, stage, last_chunk = busiest_loads(
        steps, layer_loads(steps.model, steps.config.tuning, steps.config.data.seq_len)
    )
    tick_layers = chunk - SPARE_SLOTS_REGAINED * (chunk - stage / choices.chunks)
    for group, alike in zip(steps.groups, fewer.groups, strict=True):
        passes = _layer_passes(fewer, alike, cluster)
        busy = {kind: steps.runs_of(kind) * np.sum(seconds, 0)[places] for kind, seconds in passes.items()}
        parts["compute"] = parts["compute"] + group.useful_passes * sum(busy.values())
        turn = dict(busy)
        copy = kernels.host_seconds(alike.offloaded_bytes)[places]
        waits = EXPOSED_RETURN * copy + np.maximum(copy - busy["forward"], 0)
        parts["host"] = parts["host"] + group.useful_passes * waits
        for (axis, when), seconds in _exposed_in_layer(fewer, alike, cluster, passes).items():
            exposed = steps.runs_of(when) * seconds[places]
            parts[axis], turn[when] = parts[axis] + exposed * group.useful_passes, turn[when] + exposed
        per_chunk = np.where(steps.aligned, group.slots.masked_layers, tick_layers * group.count / steps.model.depth)
        for turns, seconds in zip(outline[:3], turn.values(), strict=True):
            parts["idle"] = parts["idle"] + (turns * per_chunk - group.useful_passes) * seconds
        layer_seconds = layer_seconds + sum(turn.values()) * group.count / steps.model.depth
        chunk_backward = chunk_backward + (busy["backward"] + busy["weight"]) * per_chunk

    head = matmuls.head_seconds(fewer, kernels) + kernels.memory_seconds(work.head_traffic(fewer))
    head += work.outer_flops(fewer) / (kernels.matmul_tflops * 1e12)
    update = work.update_flops(steps) / (kernels.matmul_tflops * 1e12) + kernels.memory_seconds(
        work.update_traffic(steps)
    )
    head, owned = head[places] * choices.micro_batches, steps.owns(steps.blueprint.head)
    mean_head = head * steps.share_running(steps.blueprint.head)
    parts["compute"] = parts["compute"] + mean_head + update + objective.sampling_seconds(steps, kernels)
    # A stage that owns the head runs it in the time that its last chunk leaves free. Beyond that, the others wait.
    free = (tick_layers - last_chunk) * ~steps.aligned * layer_seconds * choices.micro_batches
    parts["idle"] = np.maximum(parts["idle"] + owned * (np.maximum(head - free, 0) - mean_head), 0)
    parts["host"] = parts["host"] + 2 * kernels.host_seconds(steps.offloaded_moment_bytes)
    for it in micro_batch_transfers(fewer):  # None of these overlaps with compute.
        parts[it.axis] = parts[it.axis] + _priced(fewer, cluster, it)[1][places] * choices.micro_batches
    priced = [_priced(steps, cluster, it) for it in step_transfers(steps)]
    cover = cluster.efficiency.overlap * chunk_backward
    for (axis, when), seconds in _exposed(priced, cluster, lambda _, __, beside: np.minimum(beside, cover)).items():
        parts[axis] = parts[axis] + seconds * steps.repeats[when]
    return parts


def _layer_passes(steps: Steps, group: GroupCosts, cluster: Cluster) -> dict[str, PassSeconds]:
    kernels = cluster.kernel_rates
    traffic = work.layer_traffic(steps, group, 1 - kernels.hidden_copy_share)
    attending = attention.attention_seconds(steps, group, cluster)
    hops = sum(call.hops * call.share_without_window for call in group.attention)
    passes = {}
    for (kind, costs), dense, grouped, count in zip(
        group.costs.passes.items(), *matmuls.layer_matmuls(steps, group, kernels), strict=True
    ):
        calls = costs.attention_forward + costs.attention_backward
        launches = (
            KERNELS_PER_MATMUL * count * np.maximum(group.rows.parts, steps.halves)
            + KERNELS_PER_HOP * hops * calls * steps.halves
        )
        # The host reads a condition in each call of attention on packed rows, and in each dispatch over `ep`.
        syncs = (calls * (1 + 2 * hops) + costs.row_moves * (steps.choices.ep > 1)) * steps.halves
        waits = (launches * kernels.kernel_us + syncs * kernels.host_sync_us) * 1e-6
        fused = sum(call.fused_bytes(kind, group.slots.recomputed) for call in group.recurrences)
        others = kernels.memory_seconds(traffic[kind] + fused / kernels.recurrence_share) + waits
        passes[kind] = PassSeconds(dense, grouped, attending[kind], others)
    return passes


def _exposed_in_layer(
    steps: Steps, group: GroupCosts, cluster: Cluster, passes: dict[str, PassSeconds]
) -> dict[tuple[str, str], Values]:
    exchanges = steps.choices.tp * steps.choices.cp * steps.choices.ep > 1
    left_for_zero = np.where(steps.uses("ring"), BESIDE_A_RING, np.where(exchanges, BETWEEN_EXCHANGES, 1))

    def cover(axis: str, when: str) -> Values:
        if axis == "cp":
            return passes[when].attention
        has_weight_pass = (when == "backward") & ~steps.splits_backward
        busy = sum(passes[when]) + has_weight_pass * sum(passes["weight"])
        return busy * (left_for_zero if axis == "dp" else 1)

    priced = [_priced(steps, cluster, it, group.rows) for it in layer_transfers(steps, group)]
    shares = _paired_shares(steps, priced, passes)

    def hidden(axis: str, when: str, beside: Values) -> Values:
        unpaired = np.minimum(beside, cluster.efficiency.overlap * cover(axis, when))
        return np.where(steps.overlaps, beside * shares[when], unpaired)

    return _exposed(priced, cluster, hidden)


def _paired_shares(
    steps: Steps, priced: list[tuple[Transfer, Values]], passes: dict[str, PassSeconds]
) -> dict[str, Values]:
    """By pass, the share of what could overlap for which there is compute. All axes take turns at that."""
    work = {when: PAIRED_COVER * sum(seconds[:3]) for when, seconds in passes.items()}
    wanted = {when: sum(seconds * it.overlaps for it, seconds in priced if it.when == when) for when in passes}
    shares = {when: work[when] / np.maximum(wanted[when], 1e-12) for when in passes}
    together = (work["backward"] + work["weight"]) / np.maximum(wanted["backward"] + wanted["weight"], 1e-12)
    shares |= {when: np.where(steps.splits_backward, shares[when], together) for when in ("backward", "weight")}
    return {when: np.minimum(share, 1) for when, share in shares.items()}


def _exposed(
    priced: list[tuple[Transfer, Values]], cluster: Cluster, hidden: Callable[[str, str, Values], Values]
) -> dict[tuple[str, str], Values]:
    """Seconds by `axis` and `when`. `hidden` says how many do overlap, of those seconds that could."""
    totals: dict[tuple[str, str], list[Values]] = collections.defaultdict(lambda: [0, 0])
    for transfer, seconds in priced:
        total = totals[transfer.axis, transfer.when]
        total[0], total[1] = total[0] + seconds, total[1] + seconds * transfer.overlaps
    gain = 1 - cluster.kernel_rates.overlap_slowdown
    return {
        key: whole - gain * hidden(*key, beside) if np.any(beside) else whole for key, (whole, beside) in totals.items()
    }


def _priced(
    steps: Steps, cluster: Cluster, transfer: Transfer, rows: ExpertRows | None = None
) -> tuple[Transfer, Values]:
    """The transfer, with no more overlap than its kind allows, and the seconds of all its calls."""
    choices, kernels, ranks = steps.choices, cluster.kernel_rates, transfer.ranks
    local = rates.ranks_in_node(cluster, ranks, transfer.stride)
    if (
        transfer.axis == "dp"
    ):  # An expert's ZeRO group skips over `ep`, but its `cp` ranks are still next to each other.
        closest = rates.ranks_in_node(cluster, np.minimum(choices.cp, ranks), choices.tp)
        local = np.where(transfer.stride == choices.tp * choices.ep, np.maximum(local, closest), local)
    local = np.where(steps.gpus <= cluster.gpus_per_node, ranks, local)
    if rows and transfer.kind == "ragged":
        used = transfer.size * rows.travelling * busiest_share(steps) / rows.received
        inside = ragged_seconds(cluster, used, ranks * updates_a_peer(ranks))
        seconds = np.where(local < ranks, collective_seconds(cluster, "all_to_all", used, ranks, local), inside)
        most_hidden = kernels.most_hidden("ragged_all_to_all")
    else:
        seconds = collective_seconds(cluster, transfer.kind, transfer.size, ranks, local, transfer.arrays)
        most_hidden = kernels.most_hidden(transfer.kind)
    if cluster.network.stall_us:
        seconds += rates.stall_seconds(cluster, steps.gpus) * (1 if transfer.kind == "send" else ranks - 1)
    return transfer._replace(overlaps=np.minimum(transfer.overlaps, most_hidden)), transfer.count * seconds
