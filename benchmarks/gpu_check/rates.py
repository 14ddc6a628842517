"""How fast each kind of kernel runs on its own."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.gpu_check import machine, samples
from benchmarks.gpu_check.job import Context
from jaxtrain.kernels import fp8
from jaxtrain.kernels.attention import Documents, Mask, Options, Use
from jaxtrain.kernels.blocks import sort_into_blocks
from jaxtrain.kernels.matmul import matmul

# Rows, summed width and columns: a square, then the MLPs of llama3-1b and llama3-8b.
MATMULS = [(8192, 8192, 8192), (16384, 2048, 8192), (8192, 4096, 14336)]
# Experts, rows, summed width and columns: Mixtral's, one of eight ranks' share of Qwen3's, and gpt-oss's.
GROUPED_MATMULS = [(8, 16384, 4096, 14336), (16, 65536, 2048, 768), (32, 65536, 2880, 2880)]


def seconds(context: Context, function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """The median of five rounds. A round's calls are queued together, which hides the time to launch each."""
    compiled, calls, rounds = jax.jit(function, compiler_options=options), context.size(10, 1), []
    jax.block_until_ready(compiled(*arguments))
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            out = compiled(*arguments)
        jax.block_until_ready(out)
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def matmuls_and_overheads(context: Context) -> None:
    machine.start(context)
    for shape in context.size(MATMULS, [(64, 32, 64)]):
        _matmuls(context, *shape)
    _overheads(context)


def grouped_matmuls(context: Context, name: str) -> None:
    machine.start(context)
    for shape in context.size(GROUPED_MATMULS, [(4, 64, 32, 16)]):
        _grouped_matmuls(context, name, *shape)


def _both_passes(multiply: Callable[[Array, Array], Array], x: Array, w: Array, d_out: Array) -> tuple[Array, ...]:
    out, backward = jax.vjp(multiply, x, w)
    return out, *backward(d_out)


def _matmuls(context: Context, m: int, k: int, n: int) -> None:
    x, w, d_out = samples.normal((m, k), (k, n), (m, n))
    shape, teraflops = f"{m} × {k} × {n}", 2 * m * k * n / 1e12
    with context.result(f"bf16 matmul, {shape}") as facts:
        facts["tflops"] = teraflops / seconds(context, matmul, x, w)
        facts["both_passes_tflops"] = (
            3 * teraflops / seconds(context, functools.partial(_both_passes, matmul), x, w, d_out)
        )
    with context.result(f"FP8 matmul, {shape}") as facts:
        # Already rounded, and with the summed dimension last, as the FP8 units want it.
        bare = functools.partial(jnp.einsum, "mk,nk->mn", preferred_element_type=jnp.bfloat16)
        facts["tflops"] = teraflops / seconds(context, bare, x.astype(fp8.E4M3), w.T.astype(fp8.E4M3))
        scaled = functools.partial(_both_passes, lambda x, w: fp8.matmul(x, w, "tensor"))
        facts["both_passes_tflops"] = 3 * teraflops / seconds(context, scaled, x, w, d_out)


def _grouped_matmuls(context: Context, name: str, experts: int, rows: int, k: int, n: int) -> None:
    """Only the real rows count as work. The experts' loads fall from 1.5 to 0.5 times the even share."""
    with context.result(f"{name} grouped matmul, {experts} experts, {rows} × {k} × {n}") as facts:
        loads = np.linspace(1.5, 0.5, experts)
        expert_of_row = np.random.default_rng(0).choice(experts, rows, p=loads / loads.sum())
        lineup = machine.grouped_matmul(name, "bf16", k, n)
        kernel, options = lineup.grouped_matmul, lineup.compiler_options
        sizes = experts, kernel.block_size(rows, experts), rows, rows
        shuffle, blocks = jax.jit(lambda chosen: sort_into_blocks(chosen, *sizes))(expert_of_row[:, None])
        slots, teraflops = len(shuffle.choice_s), 2 * rows * k * n / 1e12
        x, w, d_out = samples.normal((slots, k), (experts, k, n), (slots, n))

        def multiply(x: Array, w: Array) -> Array:
            return kernel(matmul, x, [w], blocks, 1)[0]

        facts["tflops"] = teraflops / seconds(context, multiply, x, w, **options)
        both = functools.partial(_both_passes, multiply)
        facts["both_passes_tflops"] = 3 * teraflops / seconds(context, both, x, w, d_out, **options)


def _overheads(context: Context) -> None:
    with context.result("elementwise kernel") as facts:
        (x,) = samples.normal((context.size(2**28, 2**10),))
        facts["terabytes_per_s"] = 2 * x.nbytes / 1e12 / seconds(context, lambda x: x * 3, x)
    count, small = context.size(500, 5), jnp.arange(128.0)

    def chain(x: Array) -> Array:
        for _ in range(count):
            x = lax.optimization_barrier(jnp.sin(x))
        return x

    with context.result("smallest kernel") as facts:
        facts["microseconds"] = 1e6 * seconds(context, chain, small) / count

    def loop(trips: Array, x: Array) -> Array:
        return lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), x)

    # The compiler does not know the trip count, so the host reads the condition back at every trip.
    with context.result("host sync, with a loop's small kernels") as facts:
        facts["microseconds"] = 1e6 * seconds(context, loop, jnp.int32(count), small) / count


def attention(context: Context, name: str) -> None:
    machine.start(context)
    rows, length, heads = context.size((4, 4096, 32), (2, 128, 4))
    for documents in (1, 4):
        for head_dim in context.size([64, 128], [16]):
            layout = f"{documents} documents a row" if documents > 1 else "unpacked"
            with context.result(f"{name} attention, {layout}, head {head_dim}") as facts:
                kernel = machine.attention_kernel(name, Use("bfloat16", head_dim, head_dim, documents > 1))
                ids = samples.document_ids(length, [documents] * rows)
                facts |= _attention(context, kernel, ids, samples.attention_inputs(rows, length, heads, head_dim))


def _attention(context: Context, kernel: Any, ids: np.ndarray, inputs: list[Array]) -> dict[str, float]:
    """Only the pairs that attend count as work. Forward is two matmuls, and backward five."""
    q, k, v, d_out = inputs
    documents = Documents(jnp.asarray(ids), jnp.asarray(ids)) if ids.max() > 1 else None
    pairs = sum(int(size) * (int(size) + 1) // 2 for row in ids for size in np.bincount(row))
    teraflops = 2 * pairs * q.shape[2] * q.shape[3] / 1e12

    def forward(q: Array, k: Array, v: Array, documents: Any) -> Any:
        return kernel.forward(q, k, v, Mask(True, documents), Options())

    def backward(q: Array, k: Array, v: Array, documents: Any, *saved: Array) -> Any:
        return kernel.backward(q, k, v, Mask(True, documents), Options(), *saved)

    out, lse = jax.jit(forward)(q, k, v, documents)
    return {
        "forward_tflops": 2 * teraflops / seconds(context, forward, q, k, v, documents),
        "backward_tflops": 5 * teraflops / seconds(context, backward, q, k, v, documents, out, lse, d_out),
    }
