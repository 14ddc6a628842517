"""`branch.json`: the run and the step that a branch started from, since `checkpoint.load` need not name the step."""

import contextlib
import os
import re
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError

from jaxtrain.files.paths import real_path
from jaxtrain.files.place import Place, read
from jaxtrain.files.writing import run_files
from jaxtrain.files.writing.run_files import BRANCH

_MAX_BYTES = 1 << 16


class Lineage(BaseModel):
    version: int = 2
    parent: str
    """From the branch's own folder, so that the two can be moved together; or a URL."""
    step: NonNegativeInt
    load: str | None = None
    """`checkpoint.load` as it was given. Version 1 lacks it."""

    def is_named_by(self, load: str, folder: Path) -> bool:
        """In the same words, whatever has moved since, or in others."""
        run, step = named_by(load)
        return load == self.load or (self.parent == _seen_from(folder, run) and step in (None, self.step))


def named_by(load: str) -> tuple[str, int | None]:
    """The run and the step in a value of `checkpoint.load`. The run may be gone."""
    match = re.fullmatch(r"(.*)(@|/checkpoints/step_)([0-9]{1,15})[.0-9]*/?", load, re.DOTALL)
    is_whole_name = match and match[2] == "@" and real_path(load).exists()
    return (match[1], int(match[3])) if match and not is_whole_name else (load, None)


def _seen_from(folder: Path, run: str) -> str:
    return run if "://" in run else os.path.relpath(real_path(run), real_path(folder))


def record_branch(folder: Path, load: str | Path | None, step: int | None, store: Place | None = None) -> None:
    """For a run that starts at its step 0. One that is no branch drops what an earlier run in the folder left."""
    homes: list[Place | Path] = [folder, store] if store else [folder]
    for home in homes:
        if load is None or step is None:
            run_files.remove(home, BRANCH)
        else:
            lineage = Lineage(parent=_seen_from(folder, named_by(str(load))[0]), step=step, load=str(load))
            run_files.write(home, BRANCH, lineage.model_dump_json().encode() + b"\n")


def read_lineage(home: Place) -> Lineage | None:
    with contextlib.suppress(OSError, ValidationError):
        return Lineage.model_validate_json(read(home / BRANCH, _MAX_BYTES))
    return None
