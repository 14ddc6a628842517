"""The host's side of an objective: calls its `begin` and `prepare`, and lends them the model."""

import contextlib
import dataclasses
import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtrain.config import Config
from jaxtrain.data.loader.order import in_batches
from jaxtrain.errors import InputError
from jaxtrain.files.place import Place
from jaxtrain.files.writing import run_files
from jaxtrain.job import coordination
from jaxtrain.model.weights import Weights
from jaxtrain.objectives.objective import BATCH_KEYS, Arrays, PerRow, ReadRows
from jaxtrain.objectives.registry import objective_of
from jaxtrain.step.evaluation import placed_ahead, rows_per_batch
from jaxtrain.step.program import StepProgram
from jaxtrain.text import Notify
from jaxtrain.tracing.sources import blaming_own_code

Live = Callable[[], tuple[StepProgram, Weights]]
Keep = Callable[[Sequence[str], Callable[[], Sequence[np.ndarray]]], Sequence[np.ndarray]]


class Preparer:
    """`live` gives the model as it is now, and `announce` is told of progress. Every process makes the same calls."""

    def __init__(self, config: Config, live: Live, announce: Notify) -> None:
        self.objective, self._live, self._announce = objective_of(config), live, announce

    def begin(self, read: ReadRows, rows: int, done: int, keep: Keep) -> None:
        with self._blaming("begin"):
            self.objective.begin(read, _Model(rows, done, self._live, keep, self._announce))

    def prepare(self, read: ReadRows, rows: int, done: int) -> ReadRows:
        """`read`, with the objective's columns."""
        objective, length = self.objective, self.objective.config.data.seq_len
        model = _Model(rows, done, self._live if objective.on_policy else _not_on_policy, _too_late, self._announce)
        with self._blaming("prepare"):
            prepared = objective.prepare(read, model)
        shapes = dict.fromkeys(BATCH_KEYS, ()) | {name: column.shape for name, column in objective.columns.items()}

        def checked(start: int, stop: int) -> Mapping[str, np.ndarray]:
            with self._blaming("prepare"):
                arrays = prepared(start, stop) if callable(prepared) else {}
            for name, shape in shapes.items():
                if np.shape(arrays.get(name, ())) != (wanted := (stop - start, length, *shape)):
                    raise InputError(
                        f"prepare of train.objective={objective.name} must give a function of start and stop, whose "
                        f"rows have the column {name}, here of the shape {wanted}."
                    )
            return arrays

        return checked

    @contextlib.contextmanager
    def _blaming(self, method: str) -> Iterator[None]:
        """A failing disk or device is no bad input, whatever code it passes through."""
        failure = None
        with blaming_own_code(f"{method} of train.objective={self.objective.name}"):
            try:
                yield
            except (OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
                if isinstance(error, FileNotFoundError):
                    raise
                failure = error
        if failure:
            raise failure


@dataclasses.dataclass
class _Model:
    """See `LiveModel`."""

    rows: int
    step: int
    _live: Live
    keep: Keep
    _announce: Notify

    def score(self, read: ReadRows, per_row: PerRow | None = None) -> Iterator[Any]:
        program, weights = self._live()
        size = rows_per_batch(program.config)

        def in_range(start: int, stop: int) -> Mapping[str, np.ndarray]:
            """Rows past the last repeat it. Their scores are dropped."""
            first, rows = min(start, self.rows - 1), np.arange(start, stop).clip(max=self.rows - 1)
            return {name: np.asarray(it)[rows - first] for name, it in read(first, min(stop, self.rows)).items()}

        with placed_ahead(program, in_batches(self.rows, in_range, size)) as batches:
            for first, batch in zip(range(0, self.rows, size), batches, strict=True):
                self._announce(f"scoring from row {first} for the objective")
                arrays, tree = jax.tree.flatten(program.score(weights, batch, per_row or _log_probabilities))
                yield jax.tree.unflatten(tree, [np.asarray(array)[: min(size, self.rows - first)] for array in arrays])


def _log_probabilities(row: Arrays, log_prob: jax.Array) -> jax.Array:
    return log_prob


def _not_on_policy() -> Any:
    raise InputError("prepare runs ahead of the steps, so it cannot use the model. on_policy = True would work.")


def _too_late(names: Any, make: Any) -> Any:
    raise InputError("model.keep stores what is made before step 1. Call it in begin.")


def storing_in(folder: Path, notify: Notify) -> Keep:
    """For a run that has done no step."""
    # The first entry tells this file from another program's.
    kept = {"jaxtrain": np.zeros(0)}

    def keep(names: Sequence[str], make: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        notify(f"Before step 1, the objective makes its {' and '.join(names)}, which {run_files.REFERENCE} keeps.")
        kept.update(zip(names, map(np.asarray, make()), strict=True))
        if any(array.dtype.hasobject for array in kept.values()):
            raise InputError("model.keep takes arrays of numbers, not of Python objects.")
        content = io.BytesIO()
        np.savez(content, **kept)  # type: ignore[arg-type]
        coordination.all_processes().on_first(lambda: run_files.write(folder, run_files.REFERENCE, content.getvalue()))
        return [kept[name] for name in names]

    return keep


def reading_from(home: Place) -> Keep:
    """For a run that resumes."""

    def keep(names: Sequence[str], make: Any) -> Sequence[np.ndarray]:
        path = home / run_files.REFERENCE
        with coordination.failing_together():
            try:
                with np.lib.npyio.NpzFile(io.BytesIO(b"".join(path.blocks()))) as stored:
                    return [stored[name] for name in names]
            except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
                raise InputError(
                    f"{path}, which the objective made from the run's first weights, cannot be read: {error}. "
                    f"To make it from the present weights, add checkpoint.load={home} with a new --out."
                ) from None

    return keep


def prepared_alone(program: StepProgram, weights: Weights, read: ReadRows, rows: int) -> ReadRows:
    """One step's rows with the objective's columns, as if they were all the data. It stores nothing."""

    def renumbered(start: int, stop: int) -> Mapping[str, np.ndarray]:
        return {**read(start, stop), "row_ids": np.arange(start, stop)}

    preparer = Preparer(program.config, lambda: (program, weights), lambda activity: None)
    preparer.begin(renumbered, rows, 0, lambda names, make: make())
    return preparer.prepare(renumbered, rows, 0)
