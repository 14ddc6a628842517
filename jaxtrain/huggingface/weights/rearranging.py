"""Runs the functions of a `Reshaped`, and finds `read` where only `write` is given."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.spelling import Reshaped, as_tuple, tensors_of
from jaxtrain.settings.model import ModelConfig
from jaxtrain.tracing.sources import blaming_own_code

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Rearrangement:
    """A `Reshaped` at one model's sizes. The layers of a group share it."""

    reshaped: Reshaped
    model: ModelConfig
    weights: dict[str, Shape]
    """Each with the shape of one layer's part, or one expert's."""

    @functools.cached_property
    def tensor_shapes(self) -> list[Shape]:
        ones = [np.broadcast_to(np.float32(1), shape) for shape in self.weights.values()]
        return [tensor.shape for tensor in self._write(ones)]

    def write(self, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Refuses to write what could not be read again."""
        tensors = self._write(weights)
        for name, weight in zip(self.weights, weights, strict=True):
            if not np.allclose(self.read(name, tensors), weight, rtol=1e-4, atol=1e-6):
                raise InputError(f"{self._subject}: read does not give back the {name} that write was given.")
        return tensors

    def read(self, name: str, tensors: Sequence[np.ndarray], region: tuple[slice, ...] = ()) -> np.ndarray:
        if not self.reshaped.read:
            return np.concatenate([tensor.ravel() for tensor in tensors])[self._places[name][region]]
        weights = self._call(self.reshaped.read, [tensor.astype(np.float32) for tensor in tensors])
        if (shapes := [weight.shape for weight in weights]) != (wanted := list(self.weights.values())):
            raise InputError(f"{self._subject}: read gives the shapes {shapes}, but the weights have {wanted}.")
        return weights[list(self.weights).index(name)][region]

    @functools.cached_property
    def _places(self) -> dict[str, np.ndarray]:
        """Where each entry of a weight lies in the tensors, end to end. `write` shows that on numbered entries."""
        ends = np.cumsum([math.prod(shape) for shape in self.weights.values()])
        numbers = np.arange(ends[-1], dtype=np.int32 if ends[-1] < 2**31 else np.int64)

        def by_weight(flat: np.ndarray) -> dict[str, np.ndarray]:
            parts = zip(self.weights.items(), np.split(flat, ends[:-1]), strict=True)
            return {name: part.reshape(shape) for (name, shape), part in parts}

        moved = np.concatenate([tensor.ravel() for tensor in self._write(list(by_weight(numbers).values()))])
        places = np.argsort(moved, kind="stable").astype(numbers.dtype)
        if not np.array_equal(moved[places], numbers):
            raise InputError(f"{self._subject}: write changes, drops or repeats entries, so give read as well.")
        return by_weight(places)

    def _write(self, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors, count = self._call(self.reshaped.write, weights), len(tensors_of(self.reshaped))
        if len(tensors) != count:
            raise InputError(f"{self._subject}: write returns {len(tensors)} arrays, not {count}.")
        return tensors

    def _call(self, function: Any, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with blaming_own_code(f"running {self._subject}"):
            return [np.asarray(result) for result in as_tuple(function(self.model, *arrays))]

    @property
    def _subject(self) -> str:
        return f"the Reshaped of {', '.join(tensors_of(self.reshaped))}"
