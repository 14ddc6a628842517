"""A teacher as it is stored, checked against its student, and its own layout on the run's devices."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxtrain.checkpoints.arrays import open_weight
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.config import Config, MeshShape, read_saved_config, resolve
from jaxtrain.data import Tokenizer, load_tokenizer
from jaxtrain.data.loader.sources import tokenizer_of_model
from jaxtrain.engine.published_model import is_published, published_config
from jaxtrain.errors import InputError, naming
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.objectives.objective import Teacher
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel.context.attention import zigzag_order
from jaxtrain.parallel.one_rule.packing_check import check_documents_stay_apart
from jaxtrain.parallel.placement import DTYPES
from jaxtrain.settings.data import BYTES
from jaxtrain.settings.model import NAMING_KEYS
from jaxtrain.settings.versions import VERSION
from jaxtrain.step.evaluation import rows_per_batch
from jaxtrain.step.program import StepProgram
from jaxtrain.text import Notify, counted

ScoreRows = Callable[[dict[str, np.ndarray]], list[np.ndarray]]
"""From a batch of rows to the ids and the log-probabilities, [rows, tokens, k]."""


class StoredTeacher:
    def __init__(self, asked: Teacher, student: Config, notify: Notify) -> None:
        self._asked, self._student = asked, student
        if is_published(asked.source):
            model = published_config(asked.source, None).model.without_predictors
            self._reader: Callable[[str], Any] = StoredModel(model).reader
            self._tokenizer = tokenizer_of_model(str(model.init_from))
        else:
            checkpoint = find_checkpoint(asked.source, notify=notify)
            model, self._reader = checkpoint.config.model.without_predictors, lambda name: open_weight(checkpoint, name)
            is_known = checkpoint.manifest["tokenizer"].get("fits") is not False
            self._tokenizer = checkpoint.tokenizer_spec if is_known else None
        self.model, self.known_ids = model, min(model.vocab, student.model.vocab)
        self.precision = "bf16" if student.train.precision == "fp8" else student.train.precision
        if asked.top_k > model.vocab:
            raise InputError(f"it has only {model.vocab:,} ids, so a top_k of at most that would work.")

    def check_ids_mean_the_same(self, tokenizer: Tokenizer, is_placeholder: bool) -> None:
        """A side that was trained on ready-made ids with no tokenizer has only its size to compare."""
        if self._tokenizer and not is_placeholder:
            if count := tokenizer.ids_unlike(theirs := load_tokenizer(self._tokenizer)):
                raise InputError(
                    f"its tokenizer gives {counted(count, 'id')} another meaning than the run's, {tokenizer.name}, "
                    f"does. Choose a teacher with the same tokenizer, or set data.tokenizer={theirs.name}."
                )
        elif self.model.vocab != self._student.model.vocab and (tokenizer.name == BYTES or not self._tokenizer):
            raise InputError(
                f"it has {self.model.vocab:,} ids and the student {self._student.model.vocab:,}, and without both "
                "tokenizers nothing shows that they mean the same. Give the teacher its tokenizer.json, and the run "
                "a data.tokenizer."
            )

    def fingerprint(self) -> str:
        """Of all that decides its scores. It reads a corner of every layer's weights, and of every token's row."""
        facts = self.model.model_dump(mode="json", exclude=set(NAMING_KEYS), exclude_defaults=True)
        digest = hashlib.sha256(repr((facts, self._asked.top_k, self.known_ids, self.precision)).encode())
        for name, weight in blueprint_of(self.model).weights.items():
            corner = tuple(slice(None if axis in ("layer", "expert", "vocab") else 8) for axis in weight.axes)
            digest.update(np.asarray(self._reader(name)(corner), np.float32).tobytes())
        return digest.hexdigest()[:24]

    def config_for(self, devices: int) -> Config:
        run = self._student
        data = {"seq_len": run.data.seq_len, "packing": rows_hold_many_documents(run)}
        train = {"precision": self.precision, "global_batch": run.train.global_batch, "pad_batch": True}
        settings = {"version": VERSION, "model": self.model.model_dump(mode="json"), "parallel": {"zero": 3}}
        config = read_saved_config(settings | {"data": data, "train": train})
        check_documents_stay_apart(config)
        if self._asked.mesh:
            with naming(f"its mesh {self._asked.mesh}"):
                return resolve(config.replace(self._asked.mesh), devices)
        with contextlib.suppress(InputError):
            return resolve(config.replace(run.mesh), devices)
        return resolve(config.replace(MeshShape(dp=devices)), devices)

    @contextlib.contextmanager
    def on_devices(self, devices: Sequence[Any]) -> Iterator[tuple[int, ScoreRows]]:
        """The rows of a batch, and what scores so many or fewer. Afterwards the devices are empty again."""
        program = StepProgram(config := self.config_for(len(devices)), devices)
        size, in_order = rows_per_batch(config), np.argsort(zigzag_order(config.data.seq_len, config.mesh.cp))
        weights = {}
        for name, weight in program.layout.blueprint.weights.items():
            dtype = DTYPES[self.precision] if weight.low_precision else jnp.float32
            weights[name] = program.placement.from_regions(name, self._reader(name), dtype)

        def score(rows: dict[str, np.ndarray]) -> list[np.ndarray]:
            count = len(rows["inputs"])
            filled = {name: np.resize(it, (size, it.shape[1])) for name, it in rows.items()}
            batch = program.place_batch(lambda start, stop: {name: it[start:stop] for name, it in filled.items()}, size)
            return [
                np.asarray(it)[:count, in_order]
                for it in program.top(weights, batch, self._asked.top_k, self.known_ids)
            ]

        try:
            yield size, score
        finally:
            weights.clear()
