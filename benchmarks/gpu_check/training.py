"""Whole training steps on packed text: dense, in FP8 and with experts."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.gpu_check import machine, steps, twins
from benchmarks.gpu_check.job import Context
from benchmarks.gpu_check.models import COMMON, DENSE, EXPERTS
from jaxtrain.config import load_config, resolve
from jaxtrain.data import open_training_data
from jaxtrain.parallel.traced.flops import model_flops_per_token
from jaxtrain.step.program import StepProgram

FP8_LOSS_TOLERANCE = 2e-2
FP8_RECIPES = {"fp8": {"precision": "fp8"}, "delayed fp8": {"precision": "fp8", "fp8_scaling": "delayed"}}


def beside_the_peer(context: Context) -> None:
    """Leaves the config, first weights and batches in the shared folder, for the peer."""
    machine.start(context)
    with context.result("jaxtrain") as facts:
        _train(_config(context, DENSE.of(context)), facts, Path(context.scratch))


def fp8(context: Context) -> None:
    machine.start(context)
    config = _config(context, DENSE.of(context))
    for name, recipe in (FP8_RECIPES | {"bf16": {}}).items():
        with context.result(name) as facts:
            _train(config.replace(train=recipe), facts)
    for name in FP8_RECIPES:
        if all("losses" in context.earlier(each) for each in (name, "bf16")):
            with context.result(f"{name} over bf16") as facts:
                facts |= steps.beside(context.earlier(name), context.earlier("bf16"), FP8_LOSS_TOLERANCE)


def experts(context: Context) -> None:
    machine.start(context)
    with context.result("fp32 gradients beside the CPU's") as facts:
        facts |= twins.gradients_beside_the_cpu(context, "model.preset=tiny-moe")
    with context.result("bf16") as facts:
        _train(_config(context, EXPERTS.of(context)), facts)


def _config(context: Context, model: str) -> Any:
    return resolve(load_config(*f"{model} {COMMON} train.micro_batch=4".split(), *context.changes, mesh="dp=1"))


def _train(config: Any, facts: dict[str, Any], peer_folder: Path | None = None) -> None:
    """Fills in `facts` as it goes, so that a step that runs out of memory still leaves its compiler's figures."""
    program, batches = StepProgram(config), _batches(config)
    facts |= {"attention": program.lineup.attention.name, "notices": program.notices}
    facts["config"] = config.model_dump(mode="json", include={"model", "train", "optimizer"})
    state, history = program.init_state(), []
    if peer_folder:
        weights = {name: program.placement.to_portable(name, weight) for name, weight in state.weights.items()}
        np.savez(peer_folder / "weights.npz", **jax.device_get(weights))
        del weights
        np.savez(peer_folder / "batches.npz", **{key: np.stack([each[key] for each in batches]) for key in batches[0]})
        (peer_folder / "config.json").write_text(json.dumps(facts["config"]))

    start = time.perf_counter()
    compiled = program.compile_step()
    memory = compiled.memory_analysis()
    facts["compile_seconds"] = time.perf_counter() - start
    facts["compiled_gib"] = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30
    if config.train.precision == "fp8":
        facts["cublas_fp8_calls"] = compiled.as_text().count('"__cublas$lt$matmul$f8"')

    def step(batch: steps.Batch) -> float:
        nonlocal state

        def read(start: int, stop: int) -> steps.Batch:
            return {key: column[start:stop] for key, column in batch.items()}

        state, metrics = program.step(state, program.place_batch(read, len(batch["inputs"])), config.optimizer.lr)
        history.append(jax.block_until_ready(metrics))
        return float(metrics["loss"])

    facts |= steps.time_steps(step, batches)
    facts["keys_per_query"] = statistics.mean(float(metrics["keys_per_query"]) for metrics in history)
    flops = facts["tokens_per_s"] * model_flops_per_token(config.model, facts["keys_per_query"])
    facts["model_tflops"] = flops / 1e12
    if peak := machine.peak_flops():
        facts["mfu"] = flops / peak
    if config.model.experts:
        load = np.asarray(history[-1]["reports"]["expert_load"])
        facts["busiest_expert_over_mean"] = float(load.max() / load.mean())
    # A notice means that a faster attention kernel failed its trial.
    facts["ok"] = all(bool(metrics["applied"]) for metrics in history) and not program.notices


def _batches(config: Any) -> list[steps.Batch]:
    data, batches = open_training_data(config), []
    position = data.start()
    for step in range(1, steps.STEPS + 1):
        planned = data.plan(step, position)
        batches.append(planned.read(0, planned.rows))
        position = planned.next_position
    return batches
