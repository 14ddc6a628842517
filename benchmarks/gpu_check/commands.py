"""`jaxtrain train` as a user types it, on real text."""

import contextlib
import json
import math
import statistics
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import machine, steps
from benchmarks.gpu_check.job import Context, Unavailable
from benchmarks.gpu_check.models import COMMON, DENSE, EXPERTS, HYBRID, LORA
from jaxtrain import train

# NeMo Automodel's tokens/s on one H100, for the model, rank and batch of `LORA`.
PUBLISHED_LORA = 12_473
# What a run says of a method that failed its check, or if it has no fused kernel.
FALLBACKS = "disagrees with", "does not run here", "No fused attention kernel"


def dense(context: Context) -> None:
    with context.result("jaxtrain train") as facts:
        facts |= run(context, DENSE.of(context))


def lora(context: Context) -> None:
    with context.result("LoRA") as facts:
        facts |= run(context, LORA.of(context))
        if "H100" in machine.facts(context)["device"]:
            facts["speed_over_published"] = facts["tokens_per_s"] / PUBLISHED_LORA


def hybrid(context: Context) -> None:
    with context.result("Qwen3.5") as facts:
        facts |= run(context, HYBRID.of(context))


def across_gpus(context: Context, axis: str) -> None:
    """The run's own race then checks and times the exchange, or `tp`'s overlap, inside whole layers."""
    with context.result(f"jaxtrain train with {axis}") as facts:
        if (count := machine.facts(context)["count"]) == 1:
            raise Unavailable("it needs several GPUs")
        mesh = f"{axis}={math.gcd(count, context.size(8, 2))},dp=-1"
        facts |= run(context, (EXPERTS if axis == "ep" else DENSE).of(context), mesh)


def run(context: Context, settings: str, mesh: str | None = None) -> dict[str, Any]:
    """With no `mesh`, on one GPU at the planner's pick. It runs in this process, so that the time limit ends it."""
    here = machine.facts(context)
    mesh = mesh or ("auto" if here["profile"] and here["count"] == 1 else "dp=1")
    number = len(list(Path(context.scratch).glob("run-*.log")))
    folder, log = Path(context.scratch, f"run-{number}"), Path(context.scratch, f"run-{number}.log")
    words = f"{COMMON} train.steps={steps.STEPS} checkpoint.every=0 {settings}".split()
    options = ["--mesh", mesh, "--platform", context.platform, "--out", str(folder)]
    with log.open("w") as output, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = train.main([*words, *context.changes, *options])
    said = log.read_text()
    if status:
        raise RuntimeError(f"exit status {status}: {said.strip().rpartition(chr(10))[2]}\n{said[-4000:]}")
    rows = [row for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if "loss" in row]
    timed, losses = rows[steps.WARM_UP_STEPS :], [row["loss"] for row in rows]
    facts = {key: statistics.median(row[key] for row in timed) for key in ("tokens_per_s", "mfu") if timed[0].get(key)}
    facts["seconds_to_first_step"] = json.loads((folder / "summary.json").read_text())["time_to_first_step_s"]
    if fallbacks := [line for line in said.splitlines() if any(words in line for words in FALLBACKS)]:
        facts["reason"] = fallbacks[0]
    is_finite = all(loss is not None and math.isfinite(loss) for loss in losses)
    facts |= {"losses": losses, "log": said[-6000:], "config": (folder / "config.yaml").read_text().splitlines()}
    return facts | {"ok": len(rows) == steps.STEPS and is_finite and not fallbacks}
