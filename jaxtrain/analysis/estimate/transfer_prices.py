"""The time that a collective, or a copy to or from the host, spends on its link."""

import math
from typing import NamedTuple

from jaxtrain.analysis.counting import users_axes
from jaxtrain.analysis.estimate.memory_traffic import written_bytes
from jaxtrain.analysis.estimate.tally import HOST_COPIES, Link
from jaxtrain.analysis.gpu_schedule import GpuProgram, kind_of
from jaxtrain.analysis.hlo import Instruction
from jaxtrain.planner import Cluster
from jaxtrain.planner.hardware.collectives import collective_seconds, ragged_seconds

COLLECTIVES = "collectives"


class PricedTransfer(NamedTuple):
    link: Link
    lane: str
    """The stream that it runs on, which carries one transfer at a time."""
    part: str
    what: str
    seconds: float
    skew_seconds: float = 0
    """The part of `seconds` that is due to the busiest `ep` rank's extra rows."""
    most_hidden: float = 1
    """The share of `seconds` that can overlap with compute."""


def price_transfer(schedule: GpuProgram, op: Instruction, cluster: Cluster, busiest: float) -> PricedTransfer | None:
    """None if `op` is neither a collective nor a copy to or from the host. `busiest` is as in `KernelPrices`."""
    if not kind_of(op):
        return _host_copy(schedule, op, cluster)
    link, size = Link(kind_of(op), users_axes(schedule.axes(op))), schedule.message_bytes(op)
    seconds = _collective_seconds(schedule, op, size, cluster)
    skewed = _collective_seconds(schedule, op, size * busiest, cluster) if schedule.rows_sent(op) else seconds
    axes = " × ".join(link.axes)
    what = f"{link.kind} of {size / 2**20:,.1f} MiB over {axes}"
    part = f"exposed communication over {axes}"
    return PricedTransfer(
        link, COLLECTIVES, part, what, skewed, skewed - seconds, cluster.kernel_rates.most_hidden(link.kind)
    )


def _collective_seconds(schedule: GpuProgram, op: Instruction, size: float, cluster: Cluster) -> float:
    kind, per_node = kind_of(op), cluster.gpus_per_node
    if kind == "ppermute":
        crosses = any(source // per_node != target // per_node for source, target in op.pairs())
        return float(collective_seconds(cluster, "send", size, 2, 2 - crosses))
    group = op.first_group(schedule.devices)
    local = sum(member // per_node == group[0] // per_node for member in group)
    if kind == "ragged_all_to_all" and local == len(group):
        return float(ragged_seconds(cluster, size, updates=math.prod(schedule.operands(op)[2].shape)))
    return float(collective_seconds(cluster, kind.removeprefix("ragged_"), size, len(group), local, len(op.operands)))


def _host_copy(schedule: GpuProgram, op: Instruction, cluster: Cluster) -> PricedTransfer | None:
    if op.opcode not in ("copy", "dynamic-slice", "dynamic-update-slice", "slice", "fusion"):
        return None
    to_host = any(array.on_host for array in op.results)
    if not to_host and not any(array.on_host for array in schedule.operands(op)):
        return None
    size, lane = written_bytes(schedule, op), "to the host" if to_host else "from the host"
    seconds = cluster.kernel_rates.host_seconds(size)
    return PricedTransfer(
        Link(f"copy {lane}", ()), lane, HOST_COPIES, f"copy of {size / 2**20:,.1f} MiB {lane}", seconds
    )
