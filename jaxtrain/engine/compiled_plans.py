"""`plan --compile`: a plan's best layouts, ranked again by compiling each for the GPU."""

import dataclasses
from typing import Any, NamedTuple

from jaxtrain import planner
from jaxtrain.analysis import gpu_devices
from jaxtrain.engine import devices
from jaxtrain.engine.gpu_target import TargetReport, compile_for
from jaxtrain.errors import InputError
from jaxtrain.kernels.cudnn_sizes import HOPPER
from jaxtrain.planner import display
from jaxtrain.planner.hardware.profiles import GIB
from jaxtrain.text import Notify


class Compiled(NamedTuple):
    planned: int
    """Its rank in the plan."""
    row: planner.Prediction
    report: TargetReport

    @property
    def fits(self) -> bool:
        return self.report.total_bytes <= self.row.cluster.usable_bytes

    @property
    def tokens_per_s_per_gpu(self) -> float:
        """0 if the program holds an operation whose cost is not known."""
        return self.report.estimate.tokens_per_s_per_gpu if self.report.estimate else 0


@dataclasses.dataclass(frozen=True)
class CompiledPlan(display.Displayed):
    rows: tuple[Compiled, ...]
    """Those that fit first, then the fastest."""

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"planned": it.planned, "command": it.row.command, "fits": it.fits, "target": it.report.to_json()}
            for it in self.rows
        ]

    def blocks(self) -> list[display.Paragraph]:
        best, header = self.rows[0], ("#", "layout", "GiB", "planned", "fits", "tokens/s/GPU", "planned tokens/s")
        notices = dict.fromkeys(notice for it in self.rows for notice in it.report.notices)
        verdict: list[display.Paragraph] = ["None of these fits. A larger --compile tries more."]
        if best.fits:
            verdict = [f"The best of these is #{best.planned}:", display.Code(best.row.command)]
        return [
            f"Compiled for {best.report.target}, not run. Memory is the compiler's; speeds are estimates from its "
            f"schedule, at the rates of the {best.row.cluster.name} profile.",
            *notices,
            "",
            display.TextTable(header, [_cells(it) for it in self.rows], left=("layout", "fits")),
            "",
            *verdict,
        ]


def target_for(cluster: planner.Cluster) -> str:
    """Of the GPUs that can be compiled for, one with the same kernels. Rates and memory stay the profile's."""
    if cluster.name in gpu_devices.GPUS:
        return cluster.name
    if cluster.capability < HOPPER:
        return "a100"
    if cluster.capability > HOPPER or not cluster.kernels.has_grouped_matmul:
        return "b200"
    return "h200" if cluster.gpu.memory_gib > planner.load_cluster("h100").gpu.memory_gib else "h100"


def check_can_compile(count: int) -> None:
    if count < 1:
        raise InputError(f"--compile {count} leaves nothing to compile. --compile 3 would work.")
    gpu_devices.check_has_compiler("--compile")


def compile_best(plan: planner.Plan, count: int, profile: str, notify: Notify) -> CompiledPlan:
    """`profile` is the name or file of the plan's cluster."""
    devices.simulate(1)
    rows, compiled = plan.rows[:count], []
    for rank, row in enumerate(rows, 1):
        notify(f"Compiling {rank} of {len(rows)}: {row.summary()}")
        report = compile_for(row.config.replace(cluster={"profile": profile}), target_for(plan.cluster))
        compiled.append(Compiled(rank, row, dataclasses.replace(report, program="")))
    return CompiledPlan(tuple(sorted(compiled, key=lambda it: (not it.fits, -it.tokens_per_s_per_gpu))))


def _cells(it: Compiled) -> tuple[str, ...]:
    memory = f"{it.report.total_bytes / GIB:.1f}", f"{it.row.peak_gib:.1f}", "yes" if it.fits else "no"
    speeds = (f"{speed:,.0f}" if speed else "-" for speed in (it.tokens_per_s_per_gpu, it.row.tokens_per_s_per_gpu))
    return str(it.planned), it.row.summary(), *memory, *speeds
