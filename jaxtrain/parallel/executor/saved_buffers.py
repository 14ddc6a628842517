"""The buffers in which a run of layers leaves values for a later pass, on the device or on its host."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
from jax import Array

from jaxtrain.parallel.executor.passes import Shapes
from jaxtrain.tracing import loops
from jaxtrain.tracing.apart import Apart
from jaxtrain.tracing.loops import Index

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


@dataclasses.dataclass(frozen=True)
class SavedBuffers:
    """One buffer for each of a layer's values, with a row for each layer of each micro-batch that waits."""

    shapes: Shapes
    on_host: Collection[int] = ()
    """The numbers of the values that wait on the host."""
    apart: bool = False
    """Whether each row on the device is an array of its own."""

    def buffers(self, rows: int) -> list[Array]:
        """An evaluation has no rows, and so no buffers."""
        return [self._buffer(number, (rows, *it.shape), it.dtype) for number, it in enumerate(self.shapes) if rows]

    def _buffer(self, number: int, shape: tuple[int, ...], dtype: Any) -> Any:
        if self.apart and number not in self.on_host:
            return Apart.made(loops.unwritten, shape, dtype)
        return self._where_it_waits(number, loops.unwritten(shape, dtype))

    def store(self, buffers: list[Array], row: Index, values: list[Array]) -> list[Array]:
        return [loops.put_at(it, row, self._where_it_waits(n, values[n])) for n, it in enumerate(buffers)]

    def bring_back(self, buffers: list[Array], row: Index) -> dict[int, Array]:
        """The values that wait on the host. This takes long enough to be done a layer ahead."""
        return {number: jax.device_put(loops.at(buffers[number], row), DEVICE) for number in self.on_host}

    def load(self, buffers: list[Array], row: Index, brought: dict[int, Array]) -> list[Array]:
        return [brought[n] if n in self.on_host else loops.at(it, row) for n, it in enumerate(buffers)]

    def _where_it_waits(self, number: int, value: Array) -> Array:
        return jax.device_put(value, HOST) if number in self.on_host else value
