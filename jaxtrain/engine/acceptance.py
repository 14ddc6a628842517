"""`doctor --full`: whether jaxtrain is right along each axis of this cluster, and as fast as estimated."""

import dataclasses
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtrain import planner
from jaxtrain.config import Config, load_config, resolve
from jaxtrain.diagnostics import nccl_log
from jaxtrain.diagnostics.diagnosis import Diagnosis
from jaxtrain.engine.loop import train
from jaxtrain.engine.running.pace import SLOW_SHARE
from jaxtrain.engine.verification import Answer, Verification, answer, compare, on_one_device
from jaxtrain.job import backend, coordination
from jaxtrain.job.faults import Watchdog
from jaxtrain.job.launchers import Process
from jaxtrain.monitoring import metrics
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.step.program import StepProgram
from jaxtrain.text import Notify

# The most ranks on each axis; `dp` takes the rest. With 16, an axis crosses nodes of 8.
LARGEST = {"dp": math.inf, "tp": 8, "cp": 16, "pp": 4, "ep": 16}
# The fused kernels take only 16 bits, and only fp32 shows a small fault. So both run, beside fp32 on one device.
TOLERANCES: dict[str, dict[str, float]] = {"fp32": {}, "bf16": {"loss_tolerance": 1e-2, "gradient_tolerance": 5e-2}}
STEPS, WARM_UP_STEPS = 12, 3


@dataclasses.dataclass(frozen=True)
class AxisCheck:
    precision: str
    attention: str
    notices: Sequence[str]
    verification: Verification


@dataclasses.dataclass(frozen=True)
class ShortRun:
    """Speeds are tokens a second and device."""

    model: str
    mesh: str
    measured: float
    estimated: float
    non_finite_steps: int


@dataclasses.dataclass(frozen=True)
class Acceptance:
    checks: list[AxisCheck]
    run: ShortRun
    networks: list[str | None]
    """NCCL's, by rank."""
    problems: list[str]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        checks = [vars(check) | {"verification": check.verification.to_json()} for check in self.checks]
        return vars(self) | {"checks": checks, "run": vars(self.run)}

    def lines(self) -> list[str]:
        lines = ["Gradients beside one device's in fp32", f"{'worst':>47}{'allowed':>10}"]
        for check in self.checks:
            found = check.verification
            figures = f"{np.max(list(found.errors.values())):>10.1e}{found.gradient_tolerance:>10.0e}"
            verdict = "ok" if found.ok else "MISMATCH"
            lines.append(f"  {found.mesh:<19}{check.precision:<6}{check.attention:<10}{figures}  {verdict}")
        run = self.run
        lines += [
            "",
            f"Short run   {run.model} on {run.mesh}: {run.measured:,.0f} tokens/s a device measured, "
            f"{run.estimated:,.0f} estimated",
        ]
        if named := sorted(set(filter(None, self.networks))):
            lines.append(f"NCCL        uses {', '.join(named)}")
        return [*lines, *(f"Warning: {warning}" for warning in self.warnings)]


def accept(
    diagnosis: Diagnosis, network: str | None, settings: ClusterConfig, process: Process, notify: Notify
) -> Acceptance:
    """After `diagnose`, in every process. `network` is what NCCL's log names in this one."""
    found, on_gpus = backend.by_node(jax.devices())[: len(diagnosis.devices)], diagnosis.platform == "gpu"
    checks = []
    with Watchdog(process, settings.stall_timeout_s) as watchdog:
        for precision in TOLERANCES:
            configs = axis_configs(len(found), diagnosis.profile.gpus_per_node, precision, diagnosis.platform == "cpu")
            plain = on_one_device(configs[0].replace(train={"precision": "fp32"}))
            watchdog.doing("computing gradients on one device")
            reference = _answer(StepProgram(plain, jax.local_devices()[:1]))
            for config in configs:
                watchdog.doing(f"verifying {config.mesh} in {precision}")
                notify(f"Verifying {config.mesh} in {precision}.")
                checks.append(_check(config, found, reference))
    notify(f"Training for {STEPS} steps.")
    run, networks = _short_run(diagnosis, settings, process), coordination.gather(network)

    # A replica that differs is seen only on its own host.
    own = [f"{c.verification.mesh} in {c.precision} {c.verification.verdict}." for c in checks if not c.verification.ok]
    problems = list(dict.fromkeys(problem for theirs in coordination.gather(own) for problem in theirs))
    if run.non_finite_steps:
        problems.append(f"{run.non_finite_steps} steps of the short run had a gradient that is not finite.")
    # In fp32 the fused kernels are expected to decline.
    warnings = list(dict.fromkeys(notice for check in checks if check.precision != "fp32" for notice in check.notices))
    if on_gpus and len({host["host"] for host in diagnosis.hosts}) > 1:
        warnings += network_warnings(networks)
    if on_gpus and run.measured < SLOW_SHARE * run.estimated:
        warnings.append(f"the short run reached only {run.measured / run.estimated:.0%} of its estimated speed.")
    return Acceptance(checks, run, networks, problems, warnings)


def network_warnings(networks: Sequence[str | None]) -> list[str]:
    """For a job on several hosts."""
    if slow := [rank for rank, network in enumerate(networks) if network == nccl_log.TCP]:
        return [
            f"NCCL fell back to TCP for {coordination.name_ranks(slow)}, which is many times slower than InfiniBand or "
            "RoCE. Check that libibverbs and /dev/infiniband are there, or your cloud's NCCL plugin, and that "
            "NCCL_IB_DISABLE and NCCL_NET are unset."
        ]
    if None in networks:
        return ["NCCL's log names no network, so it may be using TCP. Unset the NCCL_DEBUG variables to find out."]
    return []


def axis_configs(count: int, per_node: int, precision: str, tiny: bool) -> list[Config]:
    """One small model, with experts and alternating windows, along each axis that `count` devices allow."""
    sizes = {
        axis: max(size for size in range(1, count + 1) if count % size == 0 and size <= most)
        for axis, most in (LARGEST | {"tp": min(LARGEST["tp"], per_node)}).items()
    }
    # On a GPU, each rank's part is as wide as the fused kernels need.
    unit, tp, experts = 8 if tiny else 64, sizes["tp"], math.lcm(sizes["ep"], 4)
    length = math.lcm(2 * sizes["cp"], tp) * unit // 2
    model = {
        **{"layers": 2 * sizes["pp"], "hidden": 4 * unit, "head_dim": unit, "mlp": 2 * unit * tp, "init_std": 0.05},
        **{"heads": 2 * tp, "kv_heads": tp, "sliding_window": length // 3},
        "global_layers": list(range(1, 2 * sizes["pp"], 2)),
        # Rounding to 16 bits would send some tokens to other experts, unless they go to all.
        **{"experts": experts, "top_k": 2 if precision == "fp32" else experts},
    }
    steps = {"global_batch": 2 * count, "micro_batch": 1, "precision": precision}
    whole = {"model": model, "data": {"seq_len": length}, "train": steps, "parallel": {"zero": 3}}
    meshes = [{"dp": count // size} | {axis: size} for axis, size in sizes.items() if size > 1 or axis == "dp"]
    return [resolve(load_config(whole, mesh=",".join(f"{axis}={n}" for axis, n in mesh.items()))) for mesh in meshes]


def _check(config: Config, found: Sequence[Any], reference: Answer) -> AxisCheck:
    program, precision = StepProgram(config, found), config.train.precision
    verification = compare(str(config.mesh), _answer(program), reference)
    verification = dataclasses.replace(verification, **TOLERANCES[precision])  # type: ignore[arg-type]
    return AxisCheck(precision, program.lineup.attention.name, program.notices, verification)


def _answer(program: StepProgram) -> Answer:
    """On random weights and tokens, in about three documents a row."""
    config, random = program.config, np.random.default_rng(0)
    rows, length = config.train.global_batch, config.data.seq_len
    inputs, targets = random.integers(config.model.vocab, size=(2, rows, length))
    column = np.arange(length)
    opens = (random.random((rows, length)) < 2 / length) | (column == 0)
    positions = column - np.maximum.accumulate(column * opens, axis=1)
    batch = {"inputs": inputs, "targets": targets, "positions": positions, "segments": opens.cumsum(1)}
    weights = {}
    for name, weight in program.layout.blueprint.weights.items():  # Drawing them on the devices is slow to compile.
        drawn = weight.mean + (weight.std or 0.0) * random.standard_normal(weight.shape, np.float32)
        weights[name] = program.placement.from_portable(name, drawn)
    return answer(program, weights, lambda a, b: {key: x[a:b] for key, x in batch.items()}, rows)


def _short_run(diagnosis: Diagnosis, settings: ClusterConfig, process: Process) -> ShortRun:
    count, preset = len(diagnosis.devices), "tiny" if diagnosis.platform == "cpu" else "llama3-1b"
    sections = {
        "model": {"preset": preset},
        "data": {"train": "synthetic"},
        "train": {"steps": STEPS, "global_batch": 8 * count},
        "checkpoint": {"every": 0},
        "cluster": {"stall_timeout_s": settings.stall_timeout_s},
    }
    best = planner.plan(load_config(sections), count, diagnosis.profile, top=1, axes={"dp": count}).best
    with tempfile.TemporaryDirectory() as own_folder:
        folder = Path(coordination.gather(own_folder)[0])  # Only rank 0 writes to it.
        summary = train(best.config, folder, diagnosis.platform, process, quiet=True)
        rows = [] if process.rank else [row for _, row in metrics.lines_and_rows(folder / "metrics.jsonl") if row]
        speeds = coordination.gather([row["tokens_per_s"] for row in rows if row.get("tokens_per_s")])[0]
    measured = statistics.median(speeds[WARM_UP_STEPS:] or speeds or [0]) / count
    return ShortRun(preset, str(best.config.mesh), measured, best.tokens_per_s_per_gpu, summary.non_finite_steps)
