"""Compile the ready configs for H100s with cuDNN itself, with no GPU, and hold `explain` and the planner to the result.

python -m benchmarks.gpu_compile [CASE ...] [section.key=value ...] [--details N] [--keep FOLDER]

A case is a file of configs/, by its name. `picks` stands for the planner's picks of the runs that others have
published, on their batch. It fails on a fault, and never on a speed. Rows are packed, and priced as one document each.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchmarks import real_cudnn
from benchmarks.published import PUBLISHED
from jaxtrain.errors import InputError
from jaxtrain.text import table

if TYPE_CHECKING:
    from jaxtrain.config import Config
    from jaxtrain.engine.gpu_target import TargetReport

GIB = 2**30
# The other two are for a CPU.
CONFIGS = {
    path.stem: path
    for path in sorted(Path(__file__).parents[1].glob("configs/*.yaml"))
    if "H100" in (text := path.read_text(encoding="utf-8")) or "one node" in text
}
MATMUL_TYPES = {"bf16": {"bf16"}, "fp8": {"f8e4m3fn", "f8e5m2"}}
# FLOPs run over those needed, without recomputation.
MOST_FLOPS, MOST_FLOPS_WITH_EXPERTS = 1.01, 1.08
MOST_EXPLAIN_ERROR_GIB, MOST_ABOVE_THE_PLAN = 1, 0.10
COLUMNS = "case", "tokens/s", "published", "MFU", "FLOPs run", "GiB", "explain's", "planner's", "deterministic"


class Whole(NamedTuple):
    """A step compiled with the kernels that a run would take."""

    gib: float
    host_gib: float
    attention: str


def compile_whole(config: "Config") -> Whole:
    from jaxtrain.analysis import gpu_devices
    from jaxtrain.engine import gpu_target
    from jaxtrain.methods import race, rule
    from jaxtrain.methods.racing import gpus_of
    from jaxtrain.step.program import StepProgram

    devices = gpu_devices.described_devices("h100", config.mesh.devices)
    lineup = rule.usual_lineup(rule.contests_of(config, gpus_of(config, devices)))
    compiled = gpu_target.compile_unrun(StepProgram(config, devices, lineup), real_cudnn.COMPILER_OPTIONS)
    if lineup.attention.name == "cudnn" and "__cudnn$fmha" not in (compiled.as_text() or ""):
        raise RuntimeError("the step was to hold cuDNN's attention, and does not.")
    memory = compiled.memory_analysis()
    assert memory is not None
    on_host = memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
    return Whole(race.device_bytes(compiled) / GIB, on_host / GIB, lineup.attention.name)


def config_of(name: str, changes: list[str]) -> "Config":
    from jaxtrain import planner
    from jaxtrain.config import load_config, resolve

    if name in CONFIGS:
        return resolve(load_config(CONFIGS[name], *changes))
    case = PUBLISHED[name]
    wanted = load_config(*case.settings.split(), *changes)
    return planner.plan(wanted, case.gpus, top=1).best.config


def scores_share(config: "Config") -> float:
    """The FLOPs with attention's scores, which any fused backward computes again, over the model's."""
    from jaxtrain.parallel.traced import flops

    keys = flops.keys_in_a_full_row(config.model, config.data.seq_len)
    needed = flops.model_flops_per_token(config.model, keys, config.tuning)
    return flops.hardware_flops_per_token(config.model, keys, "none", config.tuning) / needed


def faults_of(config: "Config", report: "TargetReport", whole: Whole, deterministic: Whole | None) -> dict[str, bool]:
    """Each fault's description, and whether it is there."""
    from jaxtrain import planner

    plan, usable, estimate = planner.predict(config), report.usable_bytes / GIB, report.estimate
    flops = estimate.flops / estimate.model_flops / scores_share(config) if estimate else 0
    recomputes = config.train.recompute not in ("none", "selective") or bool(config.train.recompute_layers)
    most_flops = MOST_FLOPS_WITH_EXPERTS if config.model.experts else MOST_FLOPS
    wanted_types = MATMUL_TYPES.get(config.train.precision, set())
    return {
        f"needs {whole.gib:.1f} GiB of {usable:.1f}": whole.gib > usable,
        "does not fit with train.deterministic": bool(deterministic and deterministic.gib > usable),
        "is more than 1 GiB from explain's memory": abs(whole.gib - report.total_bytes / GIB) > MOST_EXPLAIN_ERROR_GIB,
        "needs over 10% more memory than planned": whole.gib > (1 + MOST_ABOVE_THE_PLAN) * plan.peak_gib,
        f"pins {whole.host_gib:.1f} GiB, more than its pool": whole.host_gib > plan.pinned_bytes / GIB,
        "has no fused attention": whole.attention == "blockwise",
        "has no estimate": not estimate,
        f"multiplies only {report.matmul_types}": not wanted_types <= {*report.matmul_types},
        f"runs {flops:.2f} times the FLOPs that it needs": flops > most_flops and not recomputes,
    }


def check(name: str, args: argparse.Namespace) -> tuple[tuple[str, ...], list[str]]:
    """Prints one case's report. Returns its row of the table, and its faults."""
    from jaxtrain import planner
    from jaxtrain.engine.gpu_target import compile_for

    start, config = time.perf_counter(), config_of(name, args.changes)
    plan = planner.predict(config)
    print(f"### {name}: {plan.command}", flush=True)
    report, whole = compile_for(config, "h100"), compile_whole(config)
    deterministic = compile_whole(config.replace(train={"deterministic": True})) if name in CONFIGS else None
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
        (args.keep / f"{name}.hlo").write_text(report.program, encoding="utf-8")
    print(*report.lines(args.details), f"Took {time.perf_counter() - start:.0f} s.\n", sep="\n", flush=True)
    speed = ["-"] * 4
    if estimate := report.estimate:
        published = f"{PUBLISHED[name].tokens_per_s:,}" if name in PUBLISHED else "-"
        work = f"{estimate.mfu:.1%}", f"{estimate.flops / estimate.model_flops:.2f}"
        speed = [f"{estimate.tokens_per_s_per_gpu:,.0f}", published, *work]
    sizes = whole.gib, report.total_bytes / GIB, plan.peak_gib, deterministic and deterministic.gib
    faults = [
        f"{name} {fault}" for fault, is_there in faults_of(config, report, whole, deterministic).items() if is_there
    ]
    return (name, *speed, *(f"{gib:.1f}" if gib else "-" for gib in sizes)), faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*CONFIGS, "picks", *PUBLISHED]
    parser.add_argument("words", nargs="*", metavar="CASE | KEY=VALUE", help=f"the cases are {', '.join(known)}")
    parser.add_argument("--details", type=int, default=10, metavar="N", help="list the N costliest operations")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write each compiled program there")
    args = parser.parse_intermixed_args()
    args.changes, names = [word for word in args.words if "=" in word], [word for word in args.words if "=" not in word]
    if unknown := set(names) - set(known):
        parser.error(f"{unknown.pop()} is not one of {', '.join(known)}.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    real_cudnn.pretend_to_have("h100")
    from jaxtrain.engine import devices
    from jaxtrain.job import backend

    devices.simulate(1)
    rows, faults = [], []
    for name in (each for word in names or CONFIGS for each in (PUBLISHED if word == "picks" else [word])):
        try:
            row, found = check(name, args)
        except InputError as error:
            row, found = (name, *"-" * 8), [f"{name} was refused: {str(error).removesuffix('.')}"]
        rows.append(row)
        faults += found
    print(f"With JAX {backend.versions()['jax']}, for one GPU. Speeds are estimated:")
    print(table(COLUMNS, rows, "<" + ">" * 8), *[f"Fault: {fault}." for fault in faults] or ["No fault."], sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
