"""Where each of our weights is among the tensors of a transformers model.

transformers mostly keeps one [output, input] tensor per layer and expert; we stack them, as [input, output]. Both pair
the same entries of a head in RoPE, so no row moves.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of, find_family
from jaxtrain.huggingface.configs.model_types import InputFirst, ModelType
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.settings.model import ModelConfig

PREFIX, HEAD = "model.", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Piece:
    """One layer's, or one expert's, part of a weight."""

    weight: str
    index: tuple[int, ...]
    """Its place along our stacked axes."""
    tensor: str
    shape: tuple[int, ...]
    """As the tensor holds it."""
    transposed: bool
    expert: int | None
    """Its place in a tensor that holds all experts."""
    first_row: int
    """Its place in a tensor that holds several weights."""

    def place(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        """Where a region of the piece, given in our orientation, lies in the tensor."""
        rows, *columns = region[::-1] if self.transposed else region
        expert = () if self.expert is None else (slice(self.expert, self.expert + 1),)
        return *expert, slice(rows.start + self.first_row, rows.stop + self.first_row), *columns

    def read(self, tensor: Any, region: tuple[slice, ...]) -> np.ndarray:
        """`tensor` is anything that can be sliced."""
        values = tensor[self.place(region)] if self.expert is None else tensor[self.place(region)][0]
        return values.T if self.transposed else values

    def write(self, tensor: np.ndarray, values: np.ndarray) -> None:
        tensor[self.place(tuple(slice(0, size) for size in values.shape))] = values.T if self.transposed else values


@dataclasses.dataclass(frozen=True, eq=False)
class TensorNames:
    """One of the ways in which transformers names a model's tensors."""

    blueprint: Blueprint
    spelling: Mapping[str, str]
    prefix: str = PREFIX
    """Empty in a model that was saved without its head."""

    @classmethod
    def published(cls, model: ModelConfig, model_type: ModelType) -> Self:
        """The names of the published checkpoints, which every version of transformers reads."""
        return cls(blueprint_of(model), model_type.spellings[0])

    @classmethod
    def found_in(cls, model: ModelConfig, tensors: Collection[str], model_type: ModelType | None = None) -> Self:
        """The spelling that the fewest tensors are missing from."""
        kinds = [model_type] if model_type else find_family(model.family).model_types
        spellings = [spelling for kind in kinds for spelling in kind.spellings]
        prefix = PREFIX if any(name.startswith(PREFIX) for name in tensors) else ""
        candidates = (cls(blueprint_of(model), spelling, prefix) for spelling in spellings)
        return min(candidates, key=lambda names: len(names.by_tensor.keys() ^ set(tensors)))

    @functools.cached_property
    def pieces(self) -> dict[str, list[Piece]]:
        """By weight. One that does not train and has no tensor, such as Mixtral's routing bias, is zero."""
        filled: dict[tuple[str, int | None], int] = collections.Counter()
        return {name: list(self._pieces(name, filled)) for name in self.blueprint.weights}

    @functools.cached_property
    def by_tensor(self) -> dict[str, list[Piece]]:
        found = collections.defaultdict(list)
        for piece in itertools.chain(*self.pieces.values()):
            found[piece.tensor].append(piece)
        return dict(found)

    def shape(self, tensor: str) -> tuple[int, ...]:
        last = self.by_tensor[tensor][-1]
        experts = () if last.expert is None else (last.expert + 1,)
        return *experts, last.first_row + last.shape[0], *last.shape[1:]

    @property
    def tables(self) -> tuple[str, str]:
        """The tensors of the embedding and of the head. A tied model may store either, or both."""
        return self._outside_layers(self.blueprint.embedding), HEAD

    def _outside_layers(self, name: str) -> str:
        return self.spelling[name].replace(PREFIX, self.prefix, 1)

    def _pieces(self, name: str, filled: dict[tuple[str, int | None], int]) -> Iterator[Piece]:
        weight = self.blueprint.weights[name]
        key = name.removeprefix(f"{weight.group}.")
        if key not in self.spelling:
            if weight.role != "balance_bias":
                raise InputError(f"model.family={self.blueprint.model.family} names no tensor for the weight {name}.")
            return
        stacked = weight.stacked + ("expert" in weight.axes)
        transposed = weight.role in ("matrix", "expert", "router") and not isinstance(self.spelling[key], InputFirst)
        shape = weight.shape[stacked:][::-1] if transposed else weight.shape[stacked:]
        layers = next((group.layers for group in self.blueprint.groups if group.name == weight.group), None)
        for index in itertools.product(*map(range, weight.shape[:stacked])):
            tensor = (
                f"{self.prefix}layers.{layers[index[0]]}.{self.spelling[key]}" if layers else self._outside_layers(key)
            )
            expert = index[-1] if "expert" in weight.axes else None
            if "{expert}" in tensor:
                tensor, expert = tensor.format(expert=expert), None
            yield Piece(name, index, tensor, shape, transposed, expert, filled[tensor, expert])
            filled[tensor, expert] += shape[0]

    def read(self, name: str, tensors: Mapping[str, Any], region: tuple[slice, ...] | None = None) -> np.ndarray:
        """A region of one of our weights (by default all of it) in fp32, touching no other part of `tensors`."""
        spans = spans_of(self.blueprint.weights[name].shape, region)
        values = np.zeros([len(span) for span in spans], np.float32)
        for piece, place, inner in self.pieces_in(name, spans):
            values[place] = piece.read(tensors[piece.tensor], inner)
        return values

    def pieces_in(self, name: str, spans: Sequence[range]) -> Iterator[tuple[Piece, Any, tuple[slice, ...]]]:
        """Those in a region of a weight, each with its place in the region and the region's part of it."""
        for piece in self.pieces[name]:
            stacked = list(zip(piece.index, spans, strict=False))
            if all(at in span for at, span in stacked):
                inner = tuple(slice(span.start, span.stop) for span in spans[len(stacked) :])
                yield piece, tuple(at - span.start for at, span in stacked), inner

    def matrices_shape(self, last: Piece) -> tuple[int, int, int]:
        """The experts, inputs and outputs of the tensor whose last piece this is."""
        inputs, outputs = (1, *self.blueprint.weights[last.weight].shape)[-2:]
        return (last.expert or 0) + 1, inputs, last.first_row + outputs


def spans_of(shape: Sequence[int], region: tuple[slice, ...] | None) -> list[range]:
    return [range(size)[part] for size, part in zip(shape, region or [slice(None)] * len(shape), strict=True)]
