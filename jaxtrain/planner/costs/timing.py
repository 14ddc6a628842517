"""Where jaxtrain's step spends its time, at the rates at which `explain --target` prices a compiled step."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxtrain.planner.costs import attention, experts, matmuls, work
from jaxtrain.planner.costs.groups import Layers
from jaxtrain.planner.costs.layouts import Layouts
from jaxtrain.planner.costs.traffic import layer_transfers, other_transfers
from jaxtrain.planner.costs.transfer import Transfer
from jaxtrain.planner.hardware import rates
from jaxtrain.planner.hardware.collectives import collective_seconds
from jaxtrain.planner.hardware.kernel_rates import KernelRates
from jaxtrain.planner.hardware.profiles import Cluster
from jaxtrain.planner.hardware.rates import Values

AXES = ("dp", "tp", "cp", "pp", "ep")
# Counted in compiled steps: the kernels of a pass for each of its matmuls, and those of one hop of attention.
KERNELS_PER_MATMUL, KERNELS_PER_HOP = 7, 40
# Each action of a pipeline's tick is conditional, and the host reads every condition back before it launches more.
SYNCS_PER_TICK = 9
# A GPU runs one collective at a time. The share of a pass that is left for ZeRO's beside a ring's hops, and between a
# layer's other exchanges.
BESIDE_A_RING, BETWEEN_EXCHANGES = 1 / 3, 3 / 4
# Of the time that a layer's values take to come back from the host, the share that compiled steps leave exposed.
EXPOSED_RETURN = 0.15
# Stages wait for their neighbours only at transfers, so a stage makes up for this share of its spare layer slots.
SPARE_SLOTS_REGAINED = 0.4


class Pass(NamedTuple):
    """Seconds of one layer's kernels."""

    matmuls: Values
    experts: Values
    attention: Values
    other: Values


def time_parts(layouts: Layouts, cluster: Cluster) -> dict[str, Values]:
    """Seconds a step: `compute`, what each axis and the copies to the `host` leave exposed, and `idle` time."""
    choices, outline, kernels = layouts.choices, layouts.outline, cluster.kernel_rates
    parts: dict[str, Values] = dict.fromkeys(("compute", *AXES, "host", "idle"), np.zeros(len(choices.dp)))
    parts["pp"] = (choices.pp > 1) * outline.ticks * SYNCS_PER_TICK * kernels.host_sync_us * 1e-6
    fewer, places = layouts.by_layer
    chunk_backward: Values = 0
    # A tick lasts about as long as its fullest chunk, so spare layer slots are idle time too.
    spare = layouts.chunk_layers - np.ceil(layouts.model.layers / choices.pp) / choices.chunks
    tick_layers = layouts.chunk_layers - SPARE_SLOTS_REGAINED * spare
    for group, alike in zip(layouts.groups, fewer.groups, strict=True):
        passes = layer_passes(fewer, alike, cluster)
        busy = {kind: layouts.runs_of(kind) * np.sum(seconds, 0)[places] for kind, seconds in passes.items()}
        parts["compute"] = parts["compute"] + group.useful_passes * sum(busy.values())
        turn = dict(busy)
        copy = _host_seconds(kernels, alike.offloaded_bytes)[places]
        waits = EXPOSED_RETURN * copy + np.maximum(copy - busy["forward"], 0)
        parts["host"] = parts["host"] + group.useful_passes * waits
        for (axis, when), seconds in _exposed_in_layer(fewer, alike, cluster, passes).items():
            exposed = layouts.runs_of(when) * seconds[places]
            parts[axis], turn[when] = parts[axis] + exposed * group.useful_passes, turn[when] + exposed
        per_chunk = np.where(layouts.aligned, group.depth, tick_layers * group.count / layouts.model.layers)
        for turns, seconds in zip(outline[:3], turn.values(), strict=True):
            parts["idle"] = parts["idle"] + (turns * per_chunk - group.useful_passes) * seconds
        chunk_backward = chunk_backward + (busy["backward"] + busy["weight"]) * per_chunk
    parts["idle"] = np.maximum(parts["idle"], 0)

    head = matmuls.head_seconds(fewer, kernels) + _memory_seconds(kernels, work.head_work(fewer).traffic_bytes)
    update = work.update_work(layouts)
    once = update.flops / (kernels.matmul_tflops * 1e12) + _memory_seconds(kernels, update.traffic_bytes)
    parts["compute"] = parts["compute"] + head[places] * choices.micro_batches + once
    parts["host"] = parts["host"] + 2 * _host_seconds(kernels, layouts.offloaded_moments)
    repeats = {"micro_batch": choices.micro_batches, "tick": outline.ticks, "step": 1}
    priced = [_priced(layouts, cluster, it) for it in other_transfers(layouts)]
    for (axis, when), seconds in _exposed(priced, cluster, lambda *_: chunk_backward).items():
        parts[axis] = parts[axis] + seconds * repeats[when]
    return parts


def layer_passes(layouts: Layouts, group: Layers, cluster: Cluster) -> dict[str, Pass]:
    kernels = cluster.kernel_rates
    traffic = work.layer_traffic(layouts, group, 1 - kernels.hidden_copy_share)
    attending = attention.attention_seconds(layouts, group, cluster)
    hops = layouts.hops * sum(attention.share_without_window(layouts, heads.windows) for heads in group.attention)
    passes = {}
    for (kind, costs), dense, grouped, count in zip(
        group.costs.passes.items(), *matmuls.layer_matmuls(layouts, group, kernels), strict=True
    ):
        calls = costs.attention_forward + costs.attention_backward
        launches = KERNELS_PER_MATMUL * count * group.rows.parts + KERNELS_PER_HOP * hops * calls
        # Packed rows choose between two forms of attention, and the experts check for rows that are left over.
        syncs = calls * (1 + 2 * hops) + costs.row_moves * (layouts.choices.ep > 1)
        waits = (launches * kernels.kernel_us + syncs * kernels.host_sync_us) * 1e-6
        passes[kind] = Pass(dense, grouped, attending[kind], _memory_seconds(kernels, traffic[kind]) + waits)
    return passes


def _memory_seconds(kernels: KernelRates, moved_bytes: Values) -> Values:
    return moved_bytes / (kernels.memory_gbps * 1e9)


def _host_seconds(kernels: KernelRates, moved_bytes: Values) -> Values:
    return moved_bytes / (kernels.host_gbps * 1e9)


def _gap(layouts: Layouts) -> Values:
    """The share of a pass that one of ZeRO's collectives can run beside."""
    exchanges = layouts.choices.tp * layouts.choices.cp * layouts.choices.ep > 1
    return np.where(layouts.uses("ring"), BESIDE_A_RING, np.where(exchanges, BETWEEN_EXCHANGES, 1))


def _exposed_in_layer(
    layouts: Layouts, group: Layers, cluster: Cluster, passes: dict[str, Pass]
) -> dict[tuple[str, str], Values]:
    def cover(axis: str, when: str) -> Values:
        if axis == "cp":
            return passes[when].attention
        if axis == "ep":
            return passes[when].experts
        is_joined = (when == "backward") & ~layouts.schedule_has("splits_backward")
        busy = sum(passes[when]) + is_joined * sum(passes["weight"])
        return busy * (_gap(layouts) if axis == "dp" else 1)

    priced = [_priced(layouts, cluster, it, group.rows) for it in layer_transfers(layouts, group)]
    return _exposed(priced, cluster, cover)


def _exposed(
    priced: list[tuple[Transfer, Values]], cluster: Cluster, cover: Callable[[str, str], Values]
) -> dict[tuple[str, str], Values]:
    """Seconds by axis and occasion. `cover` gives the compute that an overlapped transfer can hide behind."""
    totals: dict[tuple[str, str], list[Values]] = collections.defaultdict(lambda: [0, 0])
    for transfer, seconds in priced:
        total = totals[transfer.axis, transfer.when]
        total[0], total[1] = total[0] + seconds, total[1] + seconds * transfer.overlaps
    gain = 1 - cluster.kernel_rates.overlap_slowdown
    return {
        key: whole - gain * np.minimum(beside, cluster.efficiency.overlap * cover(*key)) if np.any(beside) else whole
        for key, (whole, beside) in totals.items()
    }


def _priced(
    layouts: Layouts, cluster: Cluster, transfer: Transfer, rows: experts.Rows | None = None
) -> tuple[Transfer, Values]:
    kernels, local = cluster.kernel_rates, rates.ranks_in_node(cluster, transfer.ranks, transfer.stride)
    if transfer.axis == "dp":  # ZeRO spans `cp` too, whose ranks lie closer than an expert's others.
        closest = rates.ranks_in_node(cluster, np.minimum(layouts.choices.cp, transfer.ranks), layouts.choices.tp)
        local = np.where(transfer.stride == layouts.choices.tp * layouts.choices.ep, np.maximum(local, closest), local)
    local = np.where(layouts.gpus <= cluster.gpus_per_node, transfer.ranks, local)
    if rows and transfer.kind == "exchange":
        seconds = experts.exchange_seconds(layouts, rows, cluster, transfer, local)
        # Of blocks, XLA joins the two halves' exchanges into one.
        most_hidden = kernels.hidden_ragged_share * ~experts.sends_blocks(layouts)
    else:
        seconds = collective_seconds(cluster, transfer.kind, transfer.size, transfer.ranks, local, transfer.arrays)
        most_hidden = kernels.hidden_all_to_all_share if transfer.kind == "all_to_all" else 1
    transfer = transfer._replace(overlaps=transfer.overlaps * most_hidden)
    if cluster.network.stall_us:
        seconds += rates.stall_seconds(cluster, layouts.gpus) * (1 if transfer.kind == "send" else transfer.ranks - 1)
    return transfer, transfer.count * seconds
