"""The pass in which a teacher scores the rows that its store lacks. Every process makes the same calls."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config import Config
from jaxtrain.data import Tokenizer
from jaxtrain.engine.teaching.score_store import VERSION, Rows, Scored, ScoreStore, keys_of
from jaxtrain.engine.teaching.teacher import StoredTeacher
from jaxtrain.errors import InputError, as_bad_input, naming
from jaxtrain.files.paths import local_folder, private_cache
from jaxtrain.job.team import PATIENCE_S, Team
from jaxtrain.objectives.objective import BATCH_KEYS, Teacher
from jaxtrain.parallel.placement import DTYPES
from jaxtrain.settings.data import BYTES
from jaxtrain.text import Notify, counted, size

# A kill loses at most about this much work.
SECONDS_A_BLOCK = 5.0
MOST_BLOCK_BYTES = 256 << 20
SECONDS_BETWEEN_LINES = 30.0

Batches = Callable[[], Iterable[Rows]]


class Scoring:
    """Making it checks the teacher against the run, and needs no device."""

    def __init__(self, asked: Teacher, config: Config, tokenizer: Tokenizer, team: Team, notify: Notify) -> None:
        self._team, self._notify, self._key = team, notify, config.train.objective
        if not asked.source:
            raise InputError(f"{self._key}.teacher is not set. Name a run's folder, or a Hugging Face folder or name.")
        self._name = f"the teacher {asked.source}"

        def open_teacher() -> None:
            with naming(self._name):
                self._teacher = StoredTeacher(asked, config, notify)
                is_placeholder = tokenizer.name == BYTES and not (
                    config.data.tokenizer or config.model.defaults_to_bytes
                )
                self._teacher.check_ids_mean_the_same(tokenizer, is_placeholder)
                self._teacher.config_for(config.mesh.devices)

        team.agree(open_teacher)
        teacher, folder = self._teacher, Path(team.on_first(lambda: self._make_folder(asked.cache)))
        if blind := team.blind_to(folder, PATIENCE_S):
            raise InputError(f"{team.name(blind)} cannot see {folder}. Set {self._key}.cache to a shared folder.")
        self.store = ScoreStore(folder, asked.top_k, teacher.known_ids, DTYPES[teacher.precision])

    def complete(self, batches: Batches, devices: Sequence[Any], before_batch: Callable[[], None]) -> None:
        """What `before_batch` raises ends the pass, once its results so far are stored."""
        store, team = self.store, self._team
        whole, damaged = team.on_first(store.whole_blocks)
        store.take_in(whole)
        if damaged:
            self._notify(
                f"warning: {counted(len(damaged), 'file')} in {store.folder} had damage, and will be made again."
            )
        labels = [int((row["targets"] >= 0).sum()) for _, row in self._missing(batches, before_batch)]
        if not labels:
            self._notify(f"The scores of {self._name} are all in {store.folder}.")
            return
        needed = sum(labels) * store.bytes_a_token
        if needed > (free := team.on_first(lambda: shutil.disk_usage(store.folder).free)):
            raise InputError(
                f"the scores of {self._name} need {size(needed)} more in {store.folder}, which has {size(free)} free. "
                f"Set {self._key}.cache to a larger disk, or lower {self._key}.top_k."
            )
        self._notify(
            f"Before step 1, {self._name} scores {counted(len(labels), 'row')}: {size(needed)} in {store.folder}."
        )
        with self._teacher.on_devices(devices) as (rows_at_once, score):
            self._score(self._missing(batches), len(labels), rows_at_once, score, before_batch)

    def _score(self, missing: Iterator[Any], count: int, rows_at_once: int, score: Any, before_batch: Any) -> None:
        held: list[Scored] = []
        done, stored_at, said_at = 0, time.monotonic(), time.monotonic()
        while some := list(itertools.islice(missing, rows_at_once)):
            try:
                before_batch()
            except BaseException:
                self._store(held)
                raise
            ids, log_probs = score({name: np.stack([row[name] for _, row in some]) for name in BATCH_KEYS})
            for (key, row), own_ids, own_log_probs in zip(some, ids, log_probs, strict=True):
                held.append(Scored(key, own_ids[row["targets"] >= 0], own_log_probs[row["targets"] >= 0]))
            done, is_full = done + len(some), 8 * sum(it.ids.size for it in held) > MOST_BLOCK_BYTES
            if is_full or self._team.gather(time.monotonic() - stored_at > SECONDS_A_BLOCK)[0]:
                self._store(held)
                held, stored_at = [], time.monotonic()
            if time.monotonic() - said_at > SECONDS_BETWEEN_LINES:
                self._notify(f"scored {done:,} of {count:,} rows")
                said_at = time.monotonic()
        self._store(held)

    def _store(self, held: list[Scored]) -> None:
        def write() -> str:
            if not all(np.isfinite(it.log_probs).all() for it in held):
                raise InputError(
                    f"{self._name} gives scores that are not finite. train.precision=bf16 or fp32 may work."
                )
            with as_bad_input(self.store.folder, "Make room; the same command goes on where this one stopped."):
                return self.store.write(held)

        if held:
            self.store.take_in([self._team.on_first(write)])

    def _missing(self, batches: Batches, before_batch: Any = lambda: None) -> Iterator[tuple[bytes, Rows]]:
        seen, vocab = set(), self._teacher.model.vocab
        for rows in batches():
            before_batch()
            if (largest := rows["inputs"].max()) >= vocab:
                raise InputError(f"the data has the id {largest}, and {self._name} has only {vocab:,}. Choose another.")
            for index, key in enumerate(keys_of(rows)):
                if key not in self.store and key not in seen and (rows["targets"][index] >= 0).any():
                    seen.add(key)
                    yield key, {name: rows[name][index] for name in BATCH_KEYS}

    def _make_folder(self, named: str | None) -> str:
        with as_bad_input(named or "$JAXTRAIN_CACHE", f"Set {self._key}.cache to a folder that can hold the scores."):
            root = local_folder(named, f"{self._key}.cache") if named else private_cache("scores")
            folder = root / f"v{VERSION}-{self._teacher.fingerprint()}"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return str(folder)
