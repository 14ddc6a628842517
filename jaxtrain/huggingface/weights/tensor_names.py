"""Where each of our weights is among the tensors of a transformers model.

transformers mostly keeps one [output, input] tensor per layer and expert; we stack them, as [input, output]. Both pair
the same entries of a head in RoPE, so no row moves.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.configs.model_types import ModelType
from jaxtrain.huggingface.configs.spelling import InputFirst, Reshaped, SideBySide, Spelling, find_entry, tensors_of
from jaxtrain.huggingface.weights.rearranging import Rearrangement, Shape
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.model.predictors import GROUP
from jaxtrain.model.weights import Weight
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
    axis: int
    """Of `shape`, along which such weights follow each other."""

    @property
    def end(self) -> int:
        return self.first_row + self.shape[self.axis]

    def with_length(self, length: int) -> Shape:
        """Its shape, with that length along `axis`."""
        return *self.shape[: self.axis], length, *self.shape[self.axis + 1 :]

    def place(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        """Where a region of the piece, given in our orientation, lies in the tensor."""
        parts = list(region[::-1] if self.transposed else region)
        parts[self.axis] = slice(parts[self.axis].start + self.first_row, parts[self.axis].stop + self.first_row)
        expert = () if self.expert is None else (slice(self.expert, self.expert + 1),)
        return *expert, *parts

    def read(self, tensor: Any, region: tuple[slice, ...]) -> np.ndarray:
        """`tensor` is anything that can be sliced."""
        values = tensor[self.place(region)] if self.expert is None else tensor[self.place(region)][0]
        return values.T if self.transposed else values

    def write(self, tensor: np.ndarray, values: np.ndarray) -> None:
        tensor[self.place(tuple(slice(0, size) for size in values.shape))] = values.T if self.transposed else values


@dataclasses.dataclass(frozen=True)
class Bundle:
    """One layer's, or one expert's, part of the weights of a `Reshaped`."""

    rearrangement: Rearrangement
    index: tuple[int, ...]
    tensors: tuple[str, ...]

    def read(self, name: str, tensors: Mapping[str, Any], region: tuple[slice, ...]) -> np.ndarray:
        shapes = zip(self.tensors, self.rearrangement.tensor_shapes, strict=True)
        whole = [tensors[tensor][tuple(slice(0, size) for size in shape)] for tensor, shape in shapes]
        return self.rearrangement.read(name, whole, region)


@dataclasses.dataclass(frozen=True, eq=False)
class TensorNames:
    """One of the ways in which transformers names a model's tensors."""

    blueprint: Blueprint
    model_type: ModelType
    spelling: Spelling
    without: str = ""
    """A start that the names have lost, as `model.` in a model that was saved without its head."""
    predictors_spelling: Spelling | None = None
    """Where their blocks are not spelled as the other layers are, as in Qwen3.5's experts."""

    @classmethod
    def published(cls, model: ModelConfig, model_type: ModelType) -> Self:
        """The names of the published checkpoints, which every version of transformers reads."""
        return cls(blueprint_of(model), model_type, model_type.spellings[0])

    @classmethod
    def found_in(cls, model: ModelConfig, tensors: Collection[str], model_type: ModelType) -> Self:
        """The spelling that the fewest tensors are missing from."""
        prefix = model_type.prefix if isinstance(model_type.prefix, str) else next(iter(model_type.prefix.values()))
        body = prefix.partition(".")[0] + "."
        without = "" if any(name.startswith(body) for name in tensors) else body
        pairs = itertools.product(model_type.spellings, model_type.spellings if model.mtp_layers else [None])
        candidates = (cls(blueprint_of(model), model_type, usual, without, theirs) for usual, theirs in pairs)
        return min(candidates, key=lambda names: len(names.shapes.keys() ^ set(tensors)))

    @functools.cached_property
    def pieces(self) -> dict[str, list[Piece]]:
        """By weight. One that does not train and has no tensor, such as Mixtral's routing bias, is zero."""
        last: dict[tuple[str, int | None], Piece] = {}
        return {name: list(self._pieces(name, last)) for name in self.blueprint.weights}

    @functools.cached_property
    def bundles(self) -> dict[str, list[Bundle]]:
        """By weight, for those of a `Reshaped`. They have no pieces."""
        found: dict[str, list[Bundle]] = {}
        for name, weight in self.blueprint.weights.items():
            match self._entry(name):
                case (names, Reshaped() as reshaped) if name not in found:
                    if missing := set(names) - self.blueprint.weights.keys():
                        raise self._fault(f"joins {name} with {min(missing)}, which is no weight of this model")
                    tensors = tensors_of(reshaped)
                    stacked = weight.stacked + ("{expert}" in tensors[0])
                    shapes = {it: self.blueprint.weights[it].shape[stacked:] for it in names}
                    shared = Rearrangement(reshaped, self.blueprint.model, shapes)
                    bundles = [
                        Bundle(shared, index, tuple(self._whole_name(it, weight, index) for it in tensors))
                        for index in np.ndindex(weight.shape[:stacked])
                    ]
                    found |= dict.fromkeys(names, bundles)
        return found

    @functools.cached_property
    def by_tensor(self) -> dict[str, list[Piece]]:
        found = collections.defaultdict(list)
        for piece in itertools.chain(*self.pieces.values()):
            found[piece.tensor].append(piece)
        return dict(found)

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of every tensor."""
        found = {}
        for tensor, (*_, last) in self.by_tensor.items():
            experts = () if last.expert is None else (last.expert + 1,)
            found[tensor] = *experts, *last.with_length(last.end)
        for bundle in self._each_bundle():
            if twice := found.keys() & bundle.tensors:
                raise self._fault(f"makes {min(twice)} twice. Give one Reshaped a tuple of all its weights")
            found |= zip(bundle.tensors, bundle.rearrangement.tensor_shapes, strict=True)
        return found

    @property
    def tables(self) -> tuple[str, str]:
        """The tensors of the embedding and of the head. A tied model may store either, or both."""
        embed, head = (tensors_of(self.spelling.get(name, HEAD))[0] for name in ("embed", "head"))
        return embed.removeprefix(self.without), head

    @property
    def copies(self) -> dict[str, str]:
        """The predictors' tensors that repeat one of the tables, each with that table's weight."""
        predictors, tables = (
            self.model_type.predictors,
            {"embed": self.blueprint.embedding, "head": self.blueprint.head},
        )
        if not predictors or not self.blueprint.model.mtp_layers:
            return {}
        starts = [predictors.start.format(layer=layer) for layer in self.blueprint.layers_of(GROUP)]
        return {start + name: tables[table] for start in starts for name, table in predictors.copies.items()}

    def read(self, name: str, tensors: Mapping[str, Any], region: tuple[slice, ...] | None = None) -> np.ndarray:
        """A region of one of our weights (by default all of it) in fp32. Only a `Reshaped` reads whole tensors."""
        spans = spans_of(self.blueprint.weights[name].shape, region)
        values = np.zeros([len(span) for span in spans], np.float32)
        for piece, place, inner in parts_in(self.pieces[name], spans):
            values[place] = piece.read(tensors[piece.tensor], inner)
        for bundle, place, inner in parts_in(self.bundles.get(name, ()), spans):
            values[place] = bundle.read(name, tensors, inner)
        return values

    def write(self, read: Callable[[str, tuple[int, ...]], np.ndarray], dtype: Any) -> Iterator[tuple[str, np.ndarray]]:
        """Every tensor, one at a time. `read` takes a weight's name and a place along its stacked axes."""
        for name, pieces in self.by_tensor.items():
            # Experts' routing biases differ by less than bf16 can tell, and are published in fp32 too.
            is_exact = self.blueprint.weights[pieces[0].weight].role == "balance_bias"
            tensor = np.empty(self.shapes[name], np.float32 if is_exact else dtype)
            for piece in pieces:
                piece.write(tensor, read(piece.weight, piece.index))
            yield name, tensor
        for bundle in self._each_bundle():
            weights = [read(name, bundle.index).astype(np.float32) for name in bundle.rearrangement.weights]
            for name, tensor in zip(bundle.tensors, bundle.rearrangement.write(weights), strict=True):
                yield name, np.ascontiguousarray(tensor, dtype)

    def matrices_shape(self, last: Piece) -> tuple[int, int, int]:
        """The experts, inputs and outputs of the tensor whose last piece this is."""
        inputs, outputs = (1, *self.blueprint.weights[last.weight].shape)[-2:]
        return (last.expert or 0) + 1, inputs, last.first_row + outputs

    def _each_bundle(self) -> Iterable[Bundle]:
        return dict.fromkeys(itertools.chain(*self.bundles.values()))

    @functools.cached_property
    def _of_predictors(self) -> Spelling:
        """Their tensors' names after `start`."""
        if not (predictors := self.model_type.predictors):
            raise self._fault("holds no layers of multi-token prediction")
        usual = (self.predictors_spelling or self.spelling).items()
        blocks = {key: type(it)(predictors.block + it) if isinstance(it, str) else it for key, it in usual}
        return blocks | dict(predictors.tensors)

    def _entry(self, name: str) -> tuple[tuple[str, ...], str | Reshaped] | None:
        weight = self.blueprint.weights[name]
        spelling = self._of_predictors if self.blueprint.is_of_predictors(name) else self.spelling
        if not (entry := find_entry(spelling, name, weight.group)) and weight.role != "balance_bias":
            raise self._fault(f'names no tensor for the weight {name}. Add "{name}" to its spelling')
        return entry

    def _pieces(self, name: str, last: dict[tuple[str, int | None], Piece]) -> Iterator[Piece]:
        """`last` has the latest piece of each tensor, which the next one follows."""
        weight, entry = self.blueprint.weights[name], self._entry(name)
        if not entry or not isinstance(spelled := entry[1], str):
            return
        stacked = weight.stacked + ("expert" in weight.axes)
        transposed = weight.role in ("matrix", "expert", "router") and not isinstance(spelled, InputFirst)
        shape = weight.shape[stacked:][::-1] if transposed else weight.shape[stacked:]
        for index in np.ndindex(weight.shape[:stacked]):
            tensor = self._whole_name(spelled, weight, index)
            expert = index[-1] if "expert" in weight.axes and "{expert}" not in spelled else None
            before, axis = last.get((tensor, expert)), (len(shape) - 1) * isinstance(spelled, SideBySide)
            if before:
                group = self.blueprint.weights[before.weight].group
                if (group, before.index, before.with_length(shape[axis])) != (weight.group, index, shape):
                    raise self._fault(f"puts {before.weight} and {name} in {tensor}, but they differ in layer or width")
            last[tensor, expert] = Piece(
                name, index, tensor, shape, transposed, expert, before.end if before else 0, axis
            )
            yield last[tensor, expert]

    def _whole_name(self, tensor: str, weight: Weight, index: tuple[int, ...]) -> str:
        if weight.group == GROUP and self.model_type.predictors:
            layer = self.blueprint.layers_of(GROUP)[index[0]]
            tensor = self.model_type.predictors.start.format(layer=layer) + tensor
        elif weight.group:
            if "{layer}" not in tensor and "{index}" not in tensor:
                prefix = self.model_type.prefix
                if not isinstance(prefix, str) and weight.group not in prefix:
                    raise self._fault(f"has no prefix for the group {weight.group}")
                tensor = (prefix if isinstance(prefix, str) else prefix[weight.group]) + tensor
            layer = self.blueprint.layers_of(weight.group)[index[0]]
            tensor = tensor.replace("{layer}", str(layer)).replace("{index}", str(index[0]))
        return (tensor.replace("{expert}", str(index[-1])) if index else tensor).removeprefix(self.without)

    def _fault(self, cause: str) -> InputError:
        return InputError(f"the model type {self.model_type.name} {cause}.")


def parts_in(parts: Iterable[Any], spans: Sequence[range]) -> Iterator[tuple[Any, Any, tuple[slice, ...]]]:
    """The pieces or bundles in a region of their weight, each with its place in the region and its own part of that."""
    for part in parts:
        stacked = list(zip(part.index, spans, strict=False))
        if all(at in span for at, span in stacked):
            inner = tuple(slice(span.start, span.stop) for span in spans[len(stacked) :])
            yield part, tuple(at - span.start for at, span in stacked), inner


def spans_of(shape: Sequence[int], region: tuple[slice, ...] | None) -> list[range]:
    return [range(size)[part] for size, part in zip(shape, region or [slice(None)] * len(shape), strict=True)]
