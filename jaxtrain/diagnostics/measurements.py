"""How fast the devices multiply matrices, move memory and run collectives."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxtrain.job import coordination
from jaxtrain.parallel.layout import Axes

SECONDS_PER_SAMPLE = 0.03
SAMPLES, CALLS_PER_SAMPLE = 3, 4
_MOST_REPEATS = 200


class _Collective(NamedTuple):
    run: Callable[[Array, Axes, int], Array]
    bus_factor: Callable[[int], float]
    """What each link carries per byte of message, as NCCL's tests and the playbook count it."""
    last_value: Callable[[Array, int], Array | int]
    """The result's last entry on a rank, when each rank sends its own number, from 1."""


COLLECTIVES = {
    "all_reduce": _Collective(
        lambda x, axes, n: lax.psum(x, axes), lambda n: 2 * (n - 1) / n, lambda rank, n: n * (n + 1) // 2
    ),
    "all_gather": _Collective(
        lambda x, axes, n: lax.all_gather(x, axes, tiled=True), lambda n: (n - 1) / n, lambda rank, n: n
    ),
    "reduce_scatter": _Collective(
        lambda x, axes, n: lax.psum_scatter(x, axes, tiled=True),
        lambda n: (n - 1) / n,
        lambda rank, n: n * (n + 1) // 2,
    ),
    "all_to_all": _Collective(
        lambda x, axes, n: lax.all_to_all(x, axes, 0, 0, tiled=True), lambda n: (n - 1) / n, lambda rank, n: n
    ),
    "ppermute": _Collective(
        lambda x, axes, n: lax.ppermute(x, axes, [(rank, (rank + 1) % n) for rank in range(n)]),
        lambda n: 1.0,
        lambda rank, n: (rank - 1) % n + 1,
    ),
}


@dataclasses.dataclass(frozen=True)
class TimedCollective:
    """One collective at one message size."""

    scope: str
    kind: str
    ranks: int
    bytes: int
    """The whole buffer: an all-gather's output, a reduce-scatter's input."""
    seconds_by_process: list[float]
    correct: bool

    @property
    def seconds(self) -> float:
        return max(self.seconds_by_process)

    @property
    def bus_gbps(self) -> float:
        return self.bytes * COLLECTIVES[self.kind].bus_factor(self.ranks) / self.seconds / 1e9


def matmul_tflops(device: Any, size: int, dtype: Any) -> float:
    matrix = jax.device_put(noise((size, size), dtype), device)
    return 2 * size**3 / best_seconds(lambda: jnp.matmul(matrix, matrix)) / 1e12


def memory_gbps(device: Any, size_bytes: int) -> float:
    """Each byte is read once and written once."""
    values = jnp.ones(size_bytes // 4, jnp.float32, device=device)
    return 2 * size_bytes / best_seconds(lambda: jnp.negative(values)) / 1e9


def time_collective(mesh: Mesh, scope: str, axes: Axes, kind: str, size_bytes: int) -> TimedCollective:
    """Every group of devices along `axes` runs it at once, as in training. All processes must call this."""
    collective, ranks = COLLECTIVES[kind], math.prod(mesh.shape[axis] for axis in axes)
    share = max(1, size_bytes // 4 // ranks)

    def repeat(times: Array) -> Array:
        rank = lax.axis_index(axes)

        def once(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            received = lax.optimization_barrier(collective.run(carry[0], axes, ranks))
            # Each message depends on the one before, so the compiler can neither hoist nor overlap them.
            return carry[0].at[0].add(0 * received[0]), received[-1]

        message = jnp.full(share if kind == "all_gather" else share * ranks, rank + 1, jnp.float32)
        _, last = lax.fori_loop(0, times, once, (message, jnp.float32(0)))
        return jnp.reshape(last == collective.last_value(rank, ranks), (1,))

    everywhere, each = PartitionSpec(), PartitionSpec(mesh.axis_names)
    program = jax.jit(jax.shard_map(repeat, mesh=mesh, in_specs=everywhere, out_specs=each, check_vma=False))

    def seconds_each(times: int) -> float:
        began = time.perf_counter()
        program(np.int32(times)).block_until_ready()
        return (time.perf_counter() - began) / times

    correct = all(shard.data.item() for shard in program(np.int32(2)).addressable_shards)
    times = min(math.ceil(SECONDS_PER_SAMPLE / max(coordination.gather(seconds_each(1)))), _MOST_REPEATS)
    results = coordination.gather([statistics.median(seconds_each(times) for _ in range(SAMPLES)), correct])
    return TimedCollective(
        scope, kind, ranks, 4 * share * ranks, [seconds for seconds, _ in results], all(ok for _, ok in results)
    )


def noise(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A GPU draws less power on constant inputs, and then runs faster than it can in training."""
    return np.resize(np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(dtype), shape)


def best_seconds(work: Callable[[], Any]) -> float:
    jax.block_until_ready(work())
    samples = []
    for _ in range(SAMPLES):
        began = time.perf_counter()
        jax.block_until_ready([work() for _ in range(CALLS_PER_SAMPLE)])
        samples.append((time.perf_counter() - began) / CALLS_PER_SAMPLE)
    return min(samples)
