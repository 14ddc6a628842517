"""Compiles a step for GPUs on a machine that has none, and reports what the GPU compiler made of it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.mlir import ir

from jaxtrain.analysis import attention_stand_in, gpu_devices
from jaxtrain.analysis.attention_stand_in import CudnnStandIn, Labelled
from jaxtrain.analysis.estimate.result import COSTLIEST, Estimate, estimate_step
from jaxtrain.analysis.estimate.sources import source_line
from jaxtrain.analysis.estimate.tally import CannotPrice
from jaxtrain.analysis.gpu_schedule import GpuProgram, Traffic
from jaxtrain.config import Config
from jaxtrain.job.xla import GPU_MEMORY_FRACTION, gpu_flags
from jaxtrain.kernels import mxfp8
from jaxtrain.methods import rule
from jaxtrain.methods.race import device_bytes
from jaxtrain.methods.racing import gpus_of
from jaxtrain.planner import load_cluster
from jaxtrain.planner.hardware.profiles import GIB, HEADROOM
from jaxtrain.planner.hardware.rates import peak_flops
from jaxtrain.step.offloading import HOST_MEMORY
from jaxtrain.step.program import StepProgram

# The machine code never runs, and polishing it changes neither the schedule nor the memory.
SKIP_POLISHING = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_disable_gpuasm_optimizations": True,
    # With no device to time kernels on, the autotuner would compile each one only to keep its default.
    "xla_gpu_autotune_level": 0,
}


@dataclasses.dataclass(frozen=True)
class TargetReport:
    """Figures are per device and per step. They come from compiling; nothing has run."""

    target: str
    devices: int
    attention: str
    state_bytes: int
    temp_bytes: int
    usable_bytes: int
    """XLA's share of the GPU's memory, less the headroom that its allocator needs."""
    matmul_types: list[str]
    collectives: list[Traffic]
    notices: list[str]
    estimate: Estimate | None = None
    """None if the program holds an operation whose cost is not known. A notice then names it."""
    program: str = dataclasses.field(default="", repr=False)
    """The scheduled HLO."""

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + self.temp_bytes

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.usable_bytes

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "program"} | {
            "collectives": [dataclasses.asdict(row) for row in self.collectives],
            "estimate": self.estimate and self.estimate.to_json(),
            "fits": self.fits,
            "overlapped_fraction": overlapped(self.collectives),
        }

    def lines(self, operations: int = COSTLIEST) -> list[str]:
        lines = [
            f"Compiled, not run, for {self.devices} × {self.target}, with {self.attention} attention and "
            f"{', '.join(self.matmul_types) or 'no cuBLAS'} matmuls.",
            *self.notices,
            f"Memory a GPU: {self.state_bytes / GIB:.2f} GiB of state + {self.temp_bytes / GIB:.2f} GiB temporary = "
            f"{self.total_bytes / GIB:.2f} GiB, which {'fits' if self.fits else 'does not fit'} in the "
            f"{self.usable_bytes / GIB:.1f} GiB that a step may fill.",
        ]
        if self.estimate:
            return [*lines, "", *self.estimate.text(operations).splitlines()]
        if self.collectives:
            share = overlapped(self.collectives)
            lines.append(f"A matmul or attention is scheduled during {share:.0%} of the collectives' bytes:")
            lines.append(f"  {'kind':<15} {'axes':<20} {'count':>9} {'MiB':>14} {'overlapped':>11}")
        for row in self.collectives:
            figures = f"{row.count:>9,.0f} {row.bytes / 2**20:>14,.1f} {overlapped([row]):>11.0%}"
            lines.append(f"  {row.kind:<15} {','.join(row.axes):<20} {figures}")
        return lines


def overlapped(rows: list[Traffic]) -> float | None:
    """The share of these rows' bytes that travel during compute; None if they move nothing."""
    total = sum(row.bytes for row in rows)
    return sum(row.overlapped_bytes for row in rows) / total if total else None


def compile_for(config: Config, target: str, **own_code: Any) -> TargetReport:
    """`config` is resolved. It needs the `cuda` extra, but no driver, and allocates nothing.

    `own_code` is the `optimizer` and `loss` of `StepProgram`.
    """
    config = config.for_platform("gpu")
    devices = gpu_devices.described_devices(target, config.mesh.devices)
    gpu, cluster = gpu_devices.GPUS[target], load_cluster(config.cluster.profile or target)
    peak_flops(cluster, config.train.precision)  # A GPU without this arithmetic is refused before compiling.
    contests = rule.contests_of(config, gpus_of(config, devices))
    lineup, notices = rule.usual_lineup(contests), [notice for contest in contests for notice in contest.notices]
    for key, method in (("train.attention", lineup.attention), ("train.grouped_matmul", lineup.grouped_matmul)):
        if method.name == "tokamax":
            rule.refuse(key, method.name, "chooses its kernels by the GPU at hand, so it cannot compile without one")
    kernel, options = lineup.attention, {}
    if kernel.name == "cudnn":
        kernel, options = CudnnStandIn(gpu.capability, config.train.deterministic), attention_stand_in.COMPILER_OPTIONS
        notices.append("An opaque call stands in for cuDNN's attention, which compiles only where there is a driver.")
    if lineup.scaled_matmul is mxfp8.through_cudnn:
        lineup = dataclasses.replace(lineup, scaled_matmul=mxfp8.stand_in)
        notices.append("A plain FP8 matmul stands in for cuDNN's MXFP8, which compiles only where there is a driver.")
    program = StepProgram(config, devices, dataclasses.replace(lineup, attention=Labelled(kernel)), **own_code)
    compiled = compile_unrun(program, options)
    memory, text = compiled.memory_analysis(), compiled.as_text() or ""
    assert memory is not None
    schedule, estimate = GpuProgram(text, program.mesh.shape), None
    try:
        estimate = estimate_step(schedule, program.config, cluster)
    except CannotPrice as refusal:
        place = f", from {source_line(schedule, refusal.op)}," if refusal.op else ""
        notices.append(f"No estimate of the step's time: the cost of {refusal}{place} is not known.")
    return TargetReport(
        target=target,
        devices=len(devices),
        attention=kernel.name,
        state_bytes=device_bytes(compiled) - memory.temp_size_in_bytes,
        temp_bytes=memory.temp_size_in_bytes,
        usable_bytes=int(gpu.memory_bytes * GPU_MEMORY_FRACTION * (1 - HEADROOM)),
        matmul_types=sorted(schedule.matmul_types()),
        collectives=[row for row in schedule.traffic() if row.bytes],
        notices=notices,
        estimate=estimate,
        program=text,
    )


def compile_unrun(program: StepProgram, options: dict[str, Any]) -> jax.stages.Compiled:
    """For described devices, with the flags that a run on GPUs has."""
    flags = gpu_devices.compiler_options(gpu_flags(program.config.train.deterministic))
    options = flags | SKIP_POLISHING | program.compiler_options | options
    with warnings.catch_warnings(), whole_tracebacks():
        # With no device, JAX cannot load a cached program, and compiles it again.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
        return _with_host_arguments(program).compile(options)


def _with_host_arguments(program: StepProgram) -> jax.stages.Lowered:
    """A described GPU knows of no host memory, so JAX leaves out the marks on arguments that wait there."""
    lowered = program.trace_step().lower()
    module: Any = lowered.compiler_ir()
    main: Any = ir.SymbolTable(module.operation)["main"]
    paths = (path for path, _ in jax.tree.leaves_with_path(program.abstract_state()) if program.waits_on_host(path))
    if not (names := {f"state{jax.tree_util.keystr(path)}" for path in paths}):
        return lowered
    marks = [{each.name: each.attr for each in attributes} for attributes in main.arg_attrs]
    for mark, argument in zip(marks, main.arguments, strict=True):
        if str(argument.location).removeprefix('loc("').removesuffix('")') in names:
            mark["mhlo.memory_kind"] = ir.StringAttr.get(HOST_MEMORY, module.context)
    main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(mark, module.context) for mark in marks], module.context)
    return lowered


@contextlib.contextmanager
def whole_tracebacks() -> Iterator[None]:
    """JAX keeps ten Python frames for each instruction. The model's line can lie further out."""
    before = jax.config.jax_traceback_in_locations_limit  # type: ignore[attr-defined]
    jax.config.update("jax_traceback_in_locations_limit", -1)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", before)
