"""`branch.json`: the run and the step that a branch started from, since `checkpoint.load` need not name the step."""

import os
import re
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError

from jaxtrain.monitoring import disk
from jaxtrain.paths import real_path
from jaxtrain.storage import run_files

FILE_NAME = "branch.json"


class _Stored(BaseModel):
    version: int = 1
    parent: str
    """From the branch's own folder, so that the two can be moved together; or a URL."""
    step: NonNegativeInt


def named_by(load: str) -> tuple[str, int | None]:
    """The run and the step in a value of `checkpoint.load`. The run may be gone."""
    match = re.fullmatch(r"(.*)(@|/checkpoints/step_)([0-9]{1,15})[.0-9]*/?", load, re.DOTALL)
    is_whole_name = match and match[2] == "@" and real_path(load).exists()
    return (match[1], int(match[3])) if match and not is_whole_name else (load, None)


def record_branch(folder: Path, load: str | Path | None, step: int | None) -> None:
    """For a run that starts at its step 0. One that is no branch drops what an earlier run in the folder left."""
    if load is None or step is None:
        run_files.remove(folder, FILE_NAME)
        return
    run = named_by(str(load))[0]
    parent = run if "://" in run else os.path.relpath(real_path(run), real_path(folder))
    disk.replace(folder / FILE_NAME, _Stored(parent=parent, step=step).model_dump_json() + "\n")


def recorded_branch(folder: Path) -> tuple[Path, int] | None:
    """The parent's folder and step. Only reports read the file, and they can do without it."""
    try:
        stored = _Stored.model_validate_json((folder / FILE_NAME).read_bytes())
    except (OSError, ValidationError):
        return None
    return folder / stored.parent, stored.step
