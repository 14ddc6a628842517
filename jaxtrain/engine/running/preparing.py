"""The host's side of an objective: calls its `begin` and `prepare`, and lends them the model."""

import contextlib
import dataclasses
import io
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtrain.config import Config
from jaxtrain.data import Tokenizer
from jaxtrain.data.loader.order import in_batches
from jaxtrain.engine.running.live_sampling import LiveSampler
from jaxtrain.engine.teaching.score_store import ScoreStore
from jaxtrain.errors import InputError
from jaxtrain.files.place import Place
from jaxtrain.files.writing import run_files
from jaxtrain.job import coordination, own_calls
from jaxtrain.model.weights import Weights
from jaxtrain.objectives.objective import BATCH_KEYS, PerRow, ReadRows, Reply
from jaxtrain.objectives.registry import objective_of
from jaxtrain.sampling.sampler import Demand
from jaxtrain.sampling.scheduling import Request
from jaxtrain.step.evaluation import log_probabilities, placed_ahead, rows_per_batch
from jaxtrain.step.program import StepProgram
from jaxtrain.text import Notify
from jaxtrain.tracing.sources import blaming_own_code

Live = Callable[[], tuple[StepProgram, Weights, Weights | None]]
"""The model as it is now: its program, its weights, and the reference's if the run keeps them."""
Keep = Callable[[Sequence[str], Callable[[], Sequence[np.ndarray]]], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What an objective may need beside the model."""

    tokenizer: Tokenizer | None = None
    stop_ids: Sequence[int] = ()
    teacher_scores: ScoreStore | None = None


class Preparer:
    """`announce` is told of progress. Every process makes the same calls."""

    def __init__(self, config: Config, live: Live, announce: Notify, surroundings: Surroundings) -> None:
        self.objective, self.live, self.announce, self.surroundings = objective_of(config), live, announce, surroundings
        self.logged: dict[int, dict[str, Any]] = {}
        """By step, what `prepare` logged."""
        self._sampler: LiveSampler | None = None

    def begin(self, read: ReadRows, rows: int, done: int, keep: Keep) -> None:
        with self._blaming("begin"):
            self.objective.begin(read, _Model(rows, done, self.live, keep, self))

    def evaluate(self, read: ReadRows, rows: int, done: int) -> dict[str, float]:
        with self._blaming("evaluate"):
            return self.objective.evaluate(read, _Model(rows, done, self.live, _too_late, self))

    def prepare(self, read: ReadRows, rows: int, done: int) -> ReadRows:
        """`read`, with the objective's columns."""
        objective, length = self.objective, self.objective.config.data.seq_len
        model = _Model(rows, done, self.live if objective.on_policy else _not_on_policy, _too_late, self)
        with self._blaming("prepare"):
            prepared = objective.prepare(read, model)
        self.logged |= {done + 1: model.logged} if model.logged else {}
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

    def sampler_for(self, program: StepProgram) -> LiveSampler:
        if not self._sampler or self._sampler.program is not program:
            config, repeats = program.config, self.objective.repeats
            rows, longest = max(config.data.batch_sizes(config.train.global_batch)), config.data.seq_len + 1
            prompt = longest - self.objective.reply_tokens
            demand = Demand(rows, prompt * rows // repeats, prompt, longest, repeats)
            self._sampler = LiveSampler(program, demand, self.surroundings.stop_ids)
        return self._sampler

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
    _preparer: Preparer
    logged: dict[str, Any] = dataclasses.field(default_factory=dict)
    _prompts_so_far: int = 0

    def sample(self, prompts: Sequence[Sequence[int]], count: int, temperature: float) -> list[list[Reply]]:
        (program, weights, _), preparer, began = self._live(), self._preparer, time.perf_counter()
        sampler, most = preparer.sampler_for(program), preparer.objective.reply_tokens
        if not most or not all(0 < len(it) <= sampler.longest_prompt for it in prompts):
            raise InputError(
                "model.sample needs reply_tokens in the objective, and prompts that leave a row that room."
            )
        seed, first = program.config.train.seed, self._prompts_so_far
        requests = [Request(it, most, (seed, self.step + 1, row), count) for row, it in enumerate(prompts, first)]
        groups = sampler.sample(weights, requests, temperature, lambda: preparer.announce("sampling"))
        self._prompts_so_far += len(prompts)
        self.log(sampling_s=self.logged.get("sampling_s", 0) + time.perf_counter() - began)
        return [[it._replace(text=self.decode(it.ids[: len(it.ids) - it.finished])) for it in each] for each in groups]

    def decode(self, ids: Sequence[int]) -> str:
        assert self._preparer.surroundings.tokenizer
        return self._preparer.surroundings.tokenizer.decode(ids)

    def share_out(self, name: str, work: Callable[[int], Any], count: int, seconds: float) -> list[Any]:
        def announced(index: int) -> Any:
            self._preparer.announce(f"in {name}")
            return work(index)

        return own_calls.share_out(name, announced, count, seconds, coordination.all_processes())

    def taught(self, rows: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        if not (store := self._preparer.surroundings.teacher_scores):
            raise InputError("model.taught needs a teacher in the objective. teacher = Teacher(folder, 32) would work.")
        return store.read(rows)

    def log(self, **figures: Any) -> None:
        self.logged |= figures

    def score(self, read: ReadRows, per_row: PerRow | None = None, reference: bool = False) -> Iterator[Any]:
        program, weights, first_weights = self._live()
        if reference:
            if first_weights is None:
                raise InputError("model.score has no reference. keeps_reference = True in the objective would work.")
            weights = weights | first_weights
        size = rows_per_batch(program.config)

        def in_range(start: int, stop: int) -> Mapping[str, np.ndarray]:
            """Rows past the last repeat it. Their scores are dropped."""
            first, rows = min(start, self.rows - 1), np.arange(start, stop).clip(max=self.rows - 1)
            return {name: np.asarray(it)[rows - first] for name, it in read(first, min(stop, self.rows)).items()}

        with placed_ahead(program, in_batches(self.rows, in_range, size)) as batches:
            for first, batch in zip(range(0, self.rows, size), batches, strict=True):
                self._preparer.announce(f"scoring from row {first} for the objective")
                arrays, tree = jax.tree.flatten(program.score(weights, batch, per_row or log_probabilities))
                yield jax.tree.unflatten(tree, [np.asarray(array)[: min(size, self.rows - first)] for array in arrays])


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


def prepared_alone(
    program: StepProgram, weights: Weights, read: ReadRows, rows: int, surroundings: Surroundings | None = None
) -> ReadRows:
    """One step's rows with the objective's columns, as if they were all the data. It stores nothing."""

    def renumbered(start: int, stop: int) -> Mapping[str, np.ndarray]:
        return {**read(start, stop), "row_ids": np.arange(start, stop)}

    preparer = Preparer(
        program.config, lambda: (program, weights, {}), lambda activity: None, surroundings or Surroundings()
    )
    preparer.begin(renumbered, rows, 0, lambda names, make: make())
    return preparer.prepare(renumbered, rows, 0)
