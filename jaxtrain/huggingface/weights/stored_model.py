"""The safetensors files of a Hugging Face model, read a region at a time under our weights' names."""

import collections
import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtrain.config import ModelConfig
from jaxtrain.errors import InputError, naming
from jaxtrain.families.registry import blueprint_of
from jaxtrain.files.paths import real_path
from jaxtrain.huggingface.architectures import architecture_of, find_model_type, read_config
from jaxtrain.huggingface.configs.predictors import LEFT_OUT
from jaxtrain.huggingface.configs.quantization import read_quantization
from jaxtrain.huggingface.hub import model_files
from jaxtrain.huggingface.hub.weight_files import weight_files
from jaxtrain.huggingface.peft.adapter_config import adapter_in, base_of
from jaxtrain.huggingface.peft.saved_lora import SavedLora
from jaxtrain.huggingface.weights.added_tokens import GrownTable
from jaxtrain.huggingface.weights.merging import MergedAdapter
from jaxtrain.huggingface.weights.quantized import FLOATS, Fp8File, widen
from jaxtrain.huggingface.weights.tensor_names import HEAD, PREFIX, TensorNames, spans_of
from jaxtrain.model.blueprint import Blueprint

# How a multimodal folder starts the names of its text model's tensors, in transformers 4 and 5.
_TEXT_MODEL = {"language_model.model.": PREFIX, "model.language_model.": PREFIX, f"language_model.{HEAD}": HEAD}


class StoredModel:
    """`model.init_from`, checked against the architecture.

    An adapter in its folder is merged in, as transformers would apply it, unless it is `apart`, to go on training.
    """

    def __init__(self, model: ModelConfig, apart: str | None = None) -> None:
        assert model.init_from
        self.source, self.model = base_of(model.init_from), model
        found = read_config(self.source)
        model_type = find_model_type(found)[1]
        self.notices: list[str] = []
        """What the import does other than copy."""
        self.tensors: dict[str, Any] = {}
        files = self._open(found.get("transformers_weights"))
        filled, predictors = model_type.filled(found), model_type.predictors
        starts = predictors.starts(filled) if predictors else []
        self._leave_out({**model_type.leaves_out(filled), **dict.fromkeys(starts[model.mtp_layers :], LEFT_OUT)})
        copies = [start + name for start in starts for name in predictors.copies] if predictors else []
        self.has_copies = bool([self.tensors.pop(name) for name in copies if name in self.tensors])
        """Whether its predictors repeat the embedding and the head. Those tensors are never read."""
        with naming(self.source):
            forms = widen(self.tensors, files, read_quantization(found))
        self.notices += [
            f"The {form} weights of {self.source} are widened, and stay so in an export." for form in forms
        ]
        self.is_multimodal = bool(model_type.multimodal) and any(_in_text_model(it) != it for it in self.tensors)
        if self.is_multimodal:
            self.tensors = {_in_text_model(name): tensor for name, tensor in self.tensors.items()}
        self._vocab: int = architecture_of(self.source)["vocab"]
        self.names = TensorNames.found_in(model.model_copy(update={"vocab": self._vocab}), self.tensors, model_type)
        self._check()
        self._grown: dict[str, GrownTable] = {}
        self.adapter: MergedAdapter | None = None
        if (folder := adapter_in(model.init_from)) and not (apart and real_path(apart) == real_path(folder)):
            self.adapter = MergedAdapter(SavedLora(str(folder)), blueprint_of(model.without_predictors), model_type)
            self.notices.append(f"The adapter of {model.init_from} is merged into the weights of {self.source}.")
        if added := model.vocab - self._vocab:
            self.notices.append(
                f"model.vocab={model.vocab} adds {added:,} to the tokens of {self.source}. "
                "Their rows start near the mean of the others."
            )

    def _open(self, named: Any) -> dict[str, Fp8File]:
        files: dict[str, Fp8File] = {}
        for path in weight_files(self.source, named):
            file = model_files.open_tensors(path)
            self.tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            files |= dict.fromkeys(file.keys(), Fp8File(path))
        return files

    def _leave_out(self, parts: Mapping[str, str]) -> None:
        counts = collections.Counter[str]()
        for name in list(self.tensors):
            if start := next(filter(name.startswith, parts), None):
                counts[start] += 1
                del self.tensors[name]
        if counts:
            named = (f"{parts[start]} (tensors {start}*: {count:,})" for start, count in counts.items())
            self.notices.append(f"Left out of {self.source}, and so of any export: {'; '.join(named)}.")

    def reader(self, name: str) -> Callable[..., np.ndarray]:
        return functools.partial(self.read, name)

    def read(self, name: str, region: tuple[slice, ...] | None = None) -> np.ndarray:
        values = self._read_stored(name, region)
        if self.adapter:
            self.adapter.add_to(name, values, spans_of(blueprint_of(self.model).weights[name].shape, region))
        return values

    def _read_stored(self, name: str, region: tuple[slice, ...] | None) -> np.ndarray:
        blueprint = self.names.blueprint
        if self.model.vocab == self._vocab or "vocab" not in blueprint.weights[name].axes:
            return self.names.read(name, self.tensors, region)
        if name not in self._grown:
            stored = functools.partial(self.names.read, name, self.tensors)
            self._grown[name] = GrownTable(stored, self._vocab, seed=int(name == blueprint.embedding))
        rows, columns = region or (slice(None), slice(None))
        return self._grown[name].read(range(self.model.vocab)[rows], columns)

    def fingerprint(self, *, with_adapter: bool = True) -> str:
        """A digest of a corner of every weight, which any training changes."""
        digest, weights = hashlib.sha256(), self.names.blueprint.weights
        for name, corner in _corners(self.names.blueprint):
            values = self.names.read(name, self.tensors, corner)
            if self.adapter and with_adapter:
                self.adapter.add_to(name, values, spans_of(weights[name].shape, corner))
            digest.update(values.tobytes())
        return digest.hexdigest()[:16]

    def _check(self) -> None:
        shapes = dict(self.names.shapes)
        embed, head = self.names.tables
        if self.model.tied and head in self.tensors:
            self.tensors.setdefault(embed, self.tensors[head])  # Some writers keep the other name of the two.
            shapes[head] = shapes[embed]
        for name, shape in shapes.items():
            if name not in self.tensors:
                raise InputError(f"{self.source} lacks the tensor {name}, which its config.json calls for.")
            found, dtype = tuple(self.tensors[name].get_shape()), self.tensors[name].get_dtype()
            if dtype not in FLOATS:
                raise InputError(
                    f"{self.source}: {name} is {dtype}, which is not implemented here. Use the model's BF16 release."
                )
            if found != shape:
                raise InputError(f"{self.source}: {name} has shape {found}, but its config.json calls for {shape}.")
        # Old checkpoints store the rotary frequencies, which follow from the config.
        if extra := [name for name in self.tensors if name not in shapes and not name.endswith("rotary_emb.inv_freq")]:
            raise InputError(
                f"{self.source} holds {min(extra)}, which the model of its config.json does not have "
                f"({len(extra)} such in all). Leaving it out would change the model."
            )
        if self.model.tied and head in self.tensors and not self._equal(embed, head):
            raise InputError(
                f"{self.source}: config.json ties the head to the embedding, but the stored {head} differs from it. "
                'Set "tie_word_embeddings": false there.'
            )

    def _equal(self, first: str, second: str, rows: int = 4096) -> bool:
        vocab = self._vocab
        blocks = (slice(start, min(start + rows, vocab)) for start in range(0, vocab, rows))
        return all(np.array_equal(self.tensors[first][block], self.tensors[second][block]) for block in blocks)


def _corners(blueprint: Blueprint) -> list[tuple[str, tuple[slice, ...]]]:
    """In the last of each run of a group's layers, so that they do not depend on how the runs are grouped."""
    found = []
    for name, weight in blueprint.weights.items():
        corner = tuple(slice(-1, None) if axis == "expert" else slice(16) for axis in weight.axes)
        if not weight.group:
            found.append((-1 if name in blueprint.outer["embed"].names else math.inf, name, corner))
        layers = () if blueprint.is_of_predictors(name) else blueprint.layers_by_group.get(weight.group or "", ())
        found += [(n, name, (slice(row, row + 1), *corner[1:])) for row, n in enumerate(layers) if n + 1 not in layers]
    return [(name, corner) for _, name, corner in sorted(found, key=lambda entry: entry[0])]


def _in_text_model(name: str) -> str:
    start = next(filter(name.startswith, _TEXT_MODEL), None)
    return name.replace(start, _TEXT_MODEL[start], 1) if start else name
