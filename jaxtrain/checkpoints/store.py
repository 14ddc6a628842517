"""Where a run's checkpoints are, and `run.json`, which records the last one. No JAX here."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import NamedTuple, Self

from jaxtrain.files.place import Place, read
from jaxtrain.files.storage import place_of
from jaxtrain.files.writing import run_files
from jaxtrain.files.writing.run_files import RECORD

CHECKPOINTS = "checkpoints"
STEP = "step_"
MAX_RECORD_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Store:
    """A run's folder, or a `checkpoint.store`. Either has a `config.yaml`, a `run.json` and the metrics."""

    home: Place
    is_run_folder: bool

    @classmethod
    def of_run(cls, folder: Path, setting: str | None) -> Self:
        """Where the run in `folder` saves, given `checkpoint.store`."""
        if setting and place_of(setting) != place_of(folder / CHECKPOINTS):
            return cls(place_of(setting), False)
        return cls(place_of(folder), True)

    @property
    def checkpoints(self) -> Place:
        return self.home / CHECKPOINTS if self.is_run_folder else self.home

    @property
    def key(self) -> str:
        """The flag or setting that names it."""
        return "--out" if self.is_run_folder else "checkpoint.store"

    @property
    def elsewhere(self) -> str:
        """The advice that starts another run."""
        return "give --out a new folder" + ("" if self.is_run_folder else " and checkpoint.store a new place")


class SaveRecord(NamedTuple):
    step: int
    store: Place | None
    """The run's `checkpoint.store`, in a run folder whose checkpoints are there."""


def find_store(location: Place) -> Store:
    """The store that a user means by a run's folder, a copy of one, or a `checkpoint.store`."""
    if (record := read_record(location)) and record.store:
        return Store(record.store, False)
    if location.entries(STEP) and not (location / CHECKPOINTS).entries(STEP):
        is_inside_a_run = location.name == CHECKPOINTS and not record
        return Store(location.parent, True) if is_inside_a_run else Store(location, False)
    return Store(location, True)


def write_record(folder: Path, store: Store, step: int) -> None:
    """In the run's folder, and in its store. Format 2 adds `store`."""
    record = {"format": 1, "last_checkpoint": step}
    if not store.is_run_folder:
        run_files.write(folder, RECORD, json.dumps(record | {"format": 2, "store": str(store.home)}).encode() + b"\n")
    run_files.write(store.home, RECORD, json.dumps(record).encode() + b"\n")


def read_record(home: Place) -> SaveRecord | None:
    """None if it is missing or damaged. It only shows whether checkpoints were lost, so a run can do without it."""
    try:
        content = read(home / RECORD, MAX_RECORD_BYTES)
    except OSError:
        return None
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        found = json.loads(content)
        step, store = found["last_checkpoint"], found["store"] if found["format"] == 2 else None
        if type(step) is int and step > 0:
            return SaveRecord(step, place_of(os.fspath(store)) if store else None)
    return None
