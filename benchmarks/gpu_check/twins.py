"""Each kernel against a twin that computes the same thing the plain way."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks.gpu_check import machine, samples
from benchmarks.gpu_check.job import Context
from jaxtrain.config import load_config, resolve
from jaxtrain.data import open_training_data
from jaxtrain.engine.verification import answer, compare
from jaxtrain.kernels import fp8
from jaxtrain.kernels.attention import Documents, Mask, Options, Use
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.methods import attention_check, expert_check
from jaxtrain.parallel.placement import DTYPES
from jaxtrain.step.program import StepProgram

# The type, and the widths of keys and of values.
RING_CASES = {
    "cudnn": [("bfloat16", 64, 64), ("float16", 128, 128), ("bfloat16", 72, 72), ("bfloat16", 192, 128)],
    "pallas": [("bfloat16", 64, 64), ("float16", 256, 256), ("float32", 48, 48)],
    "tokamax": [("bfloat16", 64, 64), ("bfloat16", 128, 128)],
}
# The widths of Qwen3's experts, of Mixtral's, and of gpt-oss's, which 128 does not divide.
GROUPED_CASES = [("bf16", 2048, 768), ("bf16", 4096, 14336), ("fp16", 2880, 2880), ("bf16", 2880, 720)]
FP8_GROUPED_CASES = [("fp8", 2048, 768), ("fp8", 2880, 720)]
BF16_TOLERANCE = 2e-2
# Leaving out the rounding to FP8 would show as 4% or more.
FP8_TOLERANCE = 1e-2
# The large initial weights make attention and routing far from uniform, so that a wrong mask or route shows.
SMALL = "model.layers=2 model.heads=4 model.kv_heads=2 model.init_std=0.05 train.global_batch=4"
SMALL += " data.long_documents=truncate"


def attention(context: Context, name: str, *layouts: str) -> None:
    machine.start(context)
    for layout in layouts:
        packed = layout == "packed"
        for dtype, keys, values in context.size(RING_CASES[name], RING_CASES[name][:1]):
            with context.result(f"{name} attention, {layout}, two ring hops, {dtype}, {keys} and {values}") as facts:
                use = Use(dtype, keys, values, packed)
                facts |= _verdict(attention_check.disagreement(machine.attention_kernel(name, use), use))
        with context.result(f"{name} attention, {layout}, at training size") as facts:
            kernel = machine.attention_kernel(name, Use("bfloat16", 64, 64, packed))
            facts |= _whole_rows(kernel, packed, *context.size((4096, 32), (128, 4)))


def _whole_rows(kernel: Any, packed: bool, length: int, heads: int) -> dict[str, Any]:
    """Packed, the rows hold one document, a few, very many, and a few followed by padding."""
    ids = samples.document_ids(length, [1, 5, length // 4, 5])
    ids[-1, length * 2 // 3 :] = length
    inputs = *samples.attention_inputs(len(ids), length, heads, 64), Documents(ids, ids) if packed else None

    def both_passes(kernel: Any, q: Any, k: Any, v: Any, d_out: Any, documents: Any) -> tuple[jax.Array, ...]:
        out, lse = kernel.forward(q, k, v, Mask(True, documents), Options())
        return out, lse, *kernel.backward(q, k, v, Mask(True, documents), Options(), out, lse, d_out)

    twin = BlockwiseAttention()
    found, expected = (jax.jit(functools.partial(both_passes, each))(*inputs) for each in (kernel, twin))
    return _agreement(["out", "lse", "d_q", "d_k", "d_v"], found, expected, BF16_TOLERANCE)


def experts(context: Context, name: str) -> None:
    mesh = jax.sharding.Mesh([machine.start(context)], "dp")
    for precision, k, n in FP8_GROUPED_CASES if name == "mosaic_fp8" else GROUPED_CASES:
        with context.result(f"{name} grouped matmul beside the loop, {precision}, {k} × {n}") as facts:
            lineup, dtype = machine.grouped_matmul(name, precision, k, n), DTYPES[precision]
            options = lineup.compiler_options
            facts |= _verdict(expert_check.grouped_disagreement(lineup.grouped_matmul, dtype, k, n, mesh, options))


def _verdict(problem: str | None) -> dict[str, Any]:
    return {"ok": False, "reason": problem} if problem else {"ok": True}


def matmuls_and_steps(context: Context) -> None:
    machine.start(context)
    for scaling in ("tensor", "tile"):
        with context.result(f"FP8 matmul, {scaling} scales, beside the CPU's") as facts:
            facts |= _fp8_matmul(scaling, context.size(512, 128))
    with context.result("fp32 gradients beside the CPU's") as facts:
        facts |= gradients_beside_the_cpu(context, "model.preset=tiny")
    for packing in "true", "false":
        with context.result(f"bf16 gradients beside blockwise attention's, data.packing={packing}") as facts:
            facts |= _gradients_beside_blockwise(context, f"train.precision=bf16 data.packing={packing}")


def _fp8_matmul(scaling: Any, size: int) -> dict[str, Any]:
    @jax.jit
    def both_passes(x: jax.Array, w: jax.Array, d_out: jax.Array) -> tuple[jax.Array, ...]:
        out, backward = jax.vjp(lambda x, w: fp8.matmul(x, w, scaling), x, w)
        return out, *backward(d_out)

    inputs = samples.normal((2 * size, size), (size, 3 * size), (2 * size, 3 * size))
    on_cpu = jax.device_put(inputs, jax.devices("cpu")[0])
    return _agreement(["out", "d_x", "d_w"], both_passes(*inputs), both_passes(*on_cpu), FP8_TOLERANCE)


def gradients_beside_the_cpu(context: Context, settings: str) -> dict[str, Any]:
    config = _small_config(context, settings)
    program = StepProgram(config)
    found = compare("dp=1", *_answers(program, StepProgram(config, jax.devices("cpu")[:1])))
    facts = {"attention": program.lineup.attention.name, "notices": program.notices}
    return facts | {"ok": found.ok, "largest_error": max(found.errors.values()), "errors": found.errors}


def _gradients_beside_blockwise(context: Context, settings: str) -> dict[str, Any]:
    """With the kernel that a run would choose. A notice means that a faster one failed its trial."""
    program = StepProgram(_small_config(context, settings))
    found, expected = _answers(program, StepProgram(_small_config(context, f"{settings} train.attention=blockwise")))
    names = list(expected.gradients)
    # Two kernels' roundings each pass through both layers, forward and backward.
    facts = _agreement(names, *([each.gradients[n] for n in names] for each in (found, expected)), 2 * BF16_TOLERANCE)
    chosen = {"attention": program.lineup.attention.name, "notices": program.notices}
    return facts | chosen | {"ok": facts["ok"] and not program.notices}


def _small_config(context: Context, settings: str) -> Any:
    size = context.size("model.hidden=256 model.mlp=512 data.seq_len=512", "model.hidden=32 data.seq_len=32")
    return resolve(load_config(*f"{SMALL} {size} {settings}".split(), mesh="dp=1"))


def _answers(*trainers: StepProgram) -> list[Any]:
    """Each program's loss and gradients, from the same weights and batch."""
    config = trainers[0].config
    rows, length = config.train.global_batch, config.data.seq_len
    data = open_training_data(config)
    batch = data.plan(1, data.start()).read(0, rows)
    if config.data.packing:
        # The built-in text's documents are far longer than these rows.
        ids = samples.document_ids(length, list(range(1, rows + 1)))
        batch["segments"] = ids
        batch["positions"] = np.stack([np.arange(length) - np.searchsorted(row, row) for row in ids]).astype(np.int32)
    weights = jax.device_get(trainers[0].init_state().weights)

    def read(start: int, stop: int) -> dict[str, np.ndarray]:
        return {key: column[start:stop] for key, column in batch.items()}

    return [answer(each, jax.device_put(weights, each.placement.shardings), read, rows) for each in trainers]


def _agreement(names: list[str], found: Any, expected: Any, tolerance: float) -> dict[str, Any]:
    errors = dict(zip(names, map(samples.relative_error, found, expected), strict=True))
    largest = float(np.max(list(errors.values())))  # Unlike Python's, NumPy's keeps a NaN.
    return {"ok": largest <= tolerance, "largest_error": largest, "tolerance": tolerance, "errors": errors}
