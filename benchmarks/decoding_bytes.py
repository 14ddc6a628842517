"""The bytes that one decoding step moves, compiled for an H100, over those of its weights and its live cache.

XLA's kernels are counted from the compiled program. The fused attention is opaque there: it counts as its other
operands and results, and blocks that its loop reads. The weights leave out the embedding, of which few rows are read.
"""

import argparse
import collections
import dataclasses

import jax
import numpy as np

from jaxtrain.analysis import gpu_devices
from jaxtrain.analysis.estimate.kernel_prices import FREE
from jaxtrain.analysis.estimate.memory_traffic import moved_bytes
from jaxtrain.analysis.hlo import ENTRY, Instruction, Module
from jaxtrain.config import Config, load_config, resolve
from jaxtrain.engine.gpu_target import SKIP_POLISHING
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.job.xla import gpu_flags
from jaxtrain.kernels.pallas_cached_attention import in_place
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.placement import Placement
from jaxtrain.sampling.sampler import Demand, Sampler
from jaxtrain.sampling.working_weights import WorkingWeights
from jaxtrain.text import table

TARGET, BLOCK = 1.3, 64
# The slots, and the places of each one's ring.
CASES = (1, 4096), (64, 2048), (256, 1024)


def compiled_for(config: Config, slots: int, ring: int, how: Decoding) -> Module:
    placement = Placement(Layout(config), gpu_devices.described_devices("h100", 1))
    working = WorkingWeights(placement)
    demand = Demand(slots, slots, 1, ring)
    programs = Sampler(placement, working, demand, how, (), attention=in_place).programs
    numbers = np.float32(1), np.int32(1), np.int32(0)
    lowered = programs.advance.lower(working.structs, jax.eval_shape(programs.blank), *numbers)
    options = gpu_devices.compiler_options(gpu_flags(False)) | SKIP_POLISHING
    return Module(lowered.compile(options).as_text())


def step_bytes(module: Module, ring: int, share_read: float) -> collections.Counter[str]:
    """By kind of kernel. A loop inside the step counts for all its trips, and a conditional for all its branches."""
    moved: collections.Counter[str] = collections.Counter()

    def count(op: Instruction, times: float) -> None:
        if op.opcode in ("while", "conditional", "call"):
            trips = op.known_trips if op.opcode == "while" else 1
            assert trips is not None, f"{op.scope} has a loop of unknown length"
            for inner in module.body(op):
                count(inner, times * trips)
        elif "cached_attention" in op.attributes and op.opcode == "custom-call":
            arrays = *module.operands(op), *op.results
            moved["attention"] += times * sum(
                it.bytes * (share_read if it.shape[2:3] == (ring,) else 1) for it in arrays
            )
        elif op.target.startswith("__cublas"):
            moved["matmuls"] += times * sum(it.bytes for it in (*module.operands(op), op.results[0]))
        elif op.opcode not in FREE:
            is_matmul = any(it.opcode == "dot" for it in module.within(op))
            moved["matmuls" if is_matmul else "others"] += times * moved_bytes(module, op)

    (steps,) = (op for op in module.computations[ENTRY] if op.opcode == "while")
    for op in module.body(steps):
        count(op, 1)
    return moved


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="such as model.layers=4")
    parser.add_argument("--top-p", type=float, default=1.0)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    config = resolve(load_config("model.preset=llama3-8b", "train.precision=bf16", *args.settings, mesh="dp=1"))
    model, rows, ratios = config.model, [], []
    weights = 2 * (sum(it.size for it in Layout(config).blueprint.weights.values()) - model.vocab * model.hidden)
    for slots, ring in CASES:
        filled = np.random.default_rng(0).integers(1, ring + 1, slots)
        live = 4 * model.layers * model.kv_heads * model.head_dim * int(filled.sum())
        module = compiled_for(config, slots, ring, dataclasses.replace(Decoding(), top_p=args.top_p))
        moved = step_bytes(module, ring, (filled + -filled % BLOCK).mean() / ring)
        ratios.append(moved.total() / (weights + live))
        sizes = weights, live, *(moved[it] for it in ("matmuls", "attention", "others"))
        rows.append((str(slots), str(ring), *(f"{it / 1e9:.2f}" for it in sizes), f"{ratios[-1]:.3f}"))
    print(
        table(("slots", "ring", "weights, GB", "live cache", "matmuls", "attention", "others", "ratio"), rows, ">" * 8)
    )
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
