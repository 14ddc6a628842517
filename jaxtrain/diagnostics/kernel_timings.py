"""Times each kind of kernel on one device, for the rates at which `explain --target` prices a step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.diagnostics.measurements import best_seconds, noise
from jaxtrain.kernels import fp8
from jaxtrain.kernels.attention import AttentionKernel, Mask, Options
from jaxtrain.kernels.blocks import sort_into_blocks
from jaxtrain.kernels.grouped_matmul import GroupedMatmul
from jaxtrain.kernels.matmul import matmul
from jaxtrain.methods import attention, experts
from jaxtrain.planner.hardware.rates import grouped_share

Rates = dict[str, float]


@dataclasses.dataclass(frozen=True)
class KernelTimings:
    """Each method returns keys of `KernelRates`. `size` is a matrix's side, and a row's tokens."""

    device: Any
    size: int = 8192

    def measure(self) -> tuple[Rates, list[str]]:
        """The rates, and the kinds of kernel that did not run here."""
        capability = float(getattr(self.device, "compute_capability", 0))
        timings: dict[str, Callable[[], Rates]] = {
            "FP8 matmuls": self.fp8_matmul,
            "exact fp32 matmuls": self.exact_matmul,
            "grouped matmuls": lambda: self.grouped_matmul(experts.mosaic_kernel()),
            "cuDNN attention": lambda: self.attention("cudnn", attention.build("cudnn", capability)),
            "Pallas attention": lambda: self.attention("pallas", attention.build("pallas", capability)),
            "small kernels": self.overheads,
            "copies to the host": self.host_copy,
        }
        rates: Rates = {}
        failed = []
        for name, timing in timings.items():
            try:
                rates |= timing()
            except Exception:  # An older GPU, a missing library and a changed JAX each raise their own kind.
                failed.append(name)
        return rates, failed

    def fp8_matmul(self) -> Rates:
        # The summed dimension comes last in both, as the FP8 units want it.
        multiply = functools.partial(jnp.einsum, "mk,nk->mn", preferred_element_type=jnp.bfloat16)
        wide, narrow = (self._noise(self.size, self.size, dtype=dtype) for dtype in (jnp.bfloat16, fp8.E4M3))
        fast, exact = (_seconds(functools.partial(multiply, precision=it), narrow, narrow) for it in (None, "highest"))
        return {"fp8_speed_up": _seconds(multiply, wide, wide) / fast, "fp8_gradient_share": min(fast / exact, 1)}

    def exact_matmul(self) -> Rates:
        side = self.size // 2
        matrix = self._noise(side, side, dtype=jnp.float32)
        seconds = _seconds(functools.partial(jnp.matmul, precision="highest"), matrix, matrix)
        return {"exact_matmul_tflops": 2 * side**3 / seconds / 1e12}

    def grouped_matmul(self, kernel: GroupedMatmul) -> Rates:
        """Forward and both gradients, for experts of a middling width that fill their blocks."""
        groups, rows, k, n = 16, 8 * self.size, self.size // 4, self.size // 4
        sizes = groups, kernel.block_size(rows, groups), rows, rows
        chosen = jax.device_put(np.arange(rows)[:, None] % groups, self.device)
        shuffle, blocks = jax.jit(lambda chosen: sort_into_blocks(chosen, *sizes))(chosen)

        def both_passes(x: Array, matrices: Array) -> Any:
            out, pull_back = jax.vjp(lambda x, matrices: kernel(matmul, x, [matrices], blocks, 1), x, matrices)
            return pull_back(out)

        seconds = _seconds(both_passes, self._noise(len(shuffle.choice_s), k), self._noise(groups, k, n))
        slowing = 3 / grouped_share(rows / groups, k, n)
        return {"grouped_matmul_tflops": float(2 * rows * k * n * slowing / seconds / 1e12)}

    def attention(self, name: str, kernel: AttentionKernel) -> Rates:
        """Causal, so half of the pairs count. Forward is two matmuls, and backward five."""

        def forward(q: Array, k: Array, v: Array) -> Any:
            return kernel.forward(q, k, v, Mask(True), Options())

        def backward(q: Array, k: Array, v: Array, *results: Array) -> Any:
            return kernel.backward(q, k, v, Mask(True), Options(), *results)

        rates, rows, heads = {}, 2, 32
        for width in (64, 128):
            q, k = (self._noise(rows, self.size, count, width) for count in (heads, heads // 4))
            (out, lse), teraflops = jax.jit(forward)(q, k, k), rows * heads * self.size**2 * width / 1e12
            rates[f"{name}_forward_{width}_tflops"] = 2 * teraflops / _seconds(forward, q, k, k)
            rates[f"{name}_backward_{width}_tflops"] = 5 * teraflops / _seconds(backward, q, k, k, out, lse, q)
        return rates

    def overheads(self) -> Rates:
        count, small = max(self.size // 16, 2), self._noise(128, dtype=jnp.float32)

        def chain(x: Array) -> Array:
            for _ in range(count):
                x = lax.optimization_barrier(jnp.sin(x))
            return x

        def loop(trips: Array, x: Array) -> Array:
            return lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), x)

        kernel, trip = _seconds(chain, small) / count, _seconds(loop, count, small) / count
        # The compiler does not know the loop's length. Each trip is a sync, and kernels for the counter, the
        # condition and the body.
        return {"kernel_us": 1e6 * kernel, "host_sync_us": 1e6 * max(trip - 3 * kernel, 0)}

    def host_copy(self) -> Rates:
        values = self._noise(self.size, self.size)
        host = values.sharding.with_memory_kind("pinned_host")
        return {"host_gbps": values.nbytes / best_seconds(lambda: jax.device_put(values, host)) / 1e9}

    def _noise(self, *shape: int, dtype: Any = jnp.bfloat16) -> Array:
        return jax.device_put(noise(shape, dtype), self.device)


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    return best_seconds(functools.partial(jax.jit(function), *arguments))
