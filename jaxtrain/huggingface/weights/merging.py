"""Adds what a PEFT folder holds to a model's weights, a region at a time."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.model_types import ModelType
from jaxtrain.huggingface.peft.saved_lora import MERGE_ADVICE, SavedLora
from jaxtrain.huggingface.peft.tables import EMBEDDING, HEAD
from jaxtrain.huggingface.weights.tensor_names import PREFIX, TensorNames, parts_in
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.model.token_rows import put_rows


class SavedTables:
    """The adapter's rows and whole tables, under our names for the embedding and the head."""

    def __init__(self, saved: SavedLora, blueprint: Blueprint) -> None:
        self._saved = saved
        self._tables = {blueprint.head: saved.tables[HEAD], blueprint.embedding: saved.tables[EMBEDDING]}
        if blueprint.embedding == blueprint.head and saved.unties_tables():
            raise InputError(
                f"{saved.path} trained the embedding and the head apart, which this model ties. {MERGE_ADVICE}"
            )
        for table in self._tables.values():
            if table.ids and not table.rows:
                raise InputError(f"{saved.path} names trainable tokens, but lacks their rows. Use an earlier save.")
            for tensor, rows in ((table.whole, None), (table.rows, len(table.ids))):
                shape = saved.shape(tensor) if tensor else None
                if shape and (shape[1:] != (blueprint.model.hidden,) or rows not in (None, shape[0])):
                    raise InputError(f"{saved.path} is for another model: its {tensor} has the shape {shape}.")

    def put_into(self, name: str, block: np.ndarray, rows: range, columns: slice = slice(None)) -> None:
        """`block` is that region of the weight `name`, if it is a table."""
        if (table := self._tables.get(name)) is None:
            return
        if table.whole and rows.start < (stop := min(rows.stop, self._saved.shape(table.whole)[0])):
            block[: stop - rows.start] = self._saved.matrix(table.whole, slice(rows.start, stop))[:, columns]
        if table.rows:
            put_rows(block, rows, np.array(table.ids), self._saved.matrix(table.rows)[:, columns])


class MergedAdapter:
    """Unlike an adapter that goes on training, it may adapt only some layers, or routers."""

    def __init__(self, saved: SavedLora, blueprint: Blueprint, model_type: ModelType) -> None:
        self._saved, self._tables = saved, SavedTables(saved, blueprint)
        self._read = functools.lru_cache(4)(saved.read)
        candidates = (TensorNames(blueprint, model_type, spelling, PREFIX) for spelling in model_type.spellings)
        self._names = min(candidates, key=lambda names: len(self._unknown_to(names)))
        if unknown := self._unknown_to(self._names):
            if f"{min(unknown)}.weight" in self._names.shapes:
                raise InputError(f"{saved.path} adapts {min(unknown)}, which this family reshapes. {MERGE_ADVICE}")
            raise InputError(f"{saved.path} is for another model: this one has no {min(unknown)}.")
        for tensor, pieces in self._names.by_tensor.items():
            if (module := tensor.removesuffix(".weight")) in saved.adapters:
                saved.check_shape(module, self._names.matrices_shape(pieces[-1]))

    def _unknown_to(self, names: TensorNames) -> set[str]:
        return self._saved.adapters.keys() - {tensor.removesuffix(".weight") for tensor in names.by_tensor}

    def add_to(self, name: str, values: np.ndarray, spans: Sequence[range]) -> None:
        """`values` is that region of the weight `name`."""
        if len(spans) == 2:
            self._tables.put_into(name, values, spans[0], slice(spans[1].start, spans[1].stop))
        for piece, place, region in parts_in(self._names.pieces.get(name, ()), spans):
            if (module := piece.tensor.removesuffix(".weight")) in self._saved.adapters:
                (a, b), (inputs, outputs), expert = self._read(module), region, piece.expert or 0
                change = a[expert, inputs] @ b[expert, :, piece.first_row :][:, outputs]
                values[place] += self._saved.adapters[module].scale * change
