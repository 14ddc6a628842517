"""The folder of an export. It passes for a model only once it is whole, and a killed export can start again in it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors

from jaxtrain.errors import InputError
from jaxtrain.files.locks import Busy
from jaxtrain.files.storage.exclusion import alone
from jaxtrain.files.storage.folder import Folder
from jaxtrain.files.writing.replacing import DRAFT, flush

_SCRATCH = ".unfinished-export"
# In the scratch folder: a lock; the files while they are written; and a mark for each that is about to be moved out.
_LOCK, _STAGING, _MOVING = "lock", "files", "moving"


def check_is_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Give a new folder.")
    scratch = out / _SCRATCH
    names = [path.name for path in scratch.glob("*")]
    is_ours = scratch.is_dir() and all(name in (_STAGING, _MOVING) or name.startswith((_LOCK, DRAFT)) for name in names)
    if held := set(out.glob("*")) - ({scratch, *_leftovers(out)} if is_ours else set()):
        raise InputError(
            f"--out {out} is not empty: it holds {min(held - {scratch} or held).name}. Nothing is overwritten, so give "
            "a new folder."
        )


def _leftovers(out: Path) -> list[Path]:
    """What an unfinished export has moved there. One that has moved all its files is whole, and leaves none."""
    if not any((out / _SCRATCH / _STAGING).glob("*")):
        return []
    marks = (out / _SCRATCH / _MOVING).glob("*")
    return [
        out / mark.name for mark in marks if (out / mark.name).exists() and mark.read_text() == _stamp(out / mark.name)
    ]


def _stamp(path: Path) -> str:
    """Tells a file that was moved from another that has taken its name since."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


@contextlib.contextmanager
def filling(out: Path, last: str) -> Iterator[Path]:
    """A folder whose files then move to `out`. Without the one called `last`, a folder is no model."""
    made, scratch = not out.exists(), out / _SCRATCH
    try:
        check_is_free(out)
        scratch.mkdir(parents=True, exist_ok=True)
        with alone(scratch / _LOCK):
            try:
                _clear(out)
                (scratch / _STAGING).mkdir()
                yield scratch / _STAGING
                check_is_free(out)  # The writing may have taken an hour.
                _move_out(out, last)
            finally:
                _clear(out)
                shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(scratch, ignore_errors=True)  # NFS keeps a folder while a file in it is open.
    except Busy:
        raise InputError(f"another export is writing --out {out}. Wait for it, or give another folder.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"--out {out} cannot be written: {error}. Make room, or give another folder.") from None
    finally:
        if made and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _move_out(out: Path, last: str) -> None:
    staging, marks = Folder(out, _SCRATCH, _STAGING), out / _SCRATCH / _MOVING
    for name in staging.files():
        shutil.copymode(staging / last, staging / name)  # safetensors lets only the owner read.
        flush(staging / name)
    marks.mkdir()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == last):
        (marks / path.name).write_text(_stamp(path))
        path.rename(out / path.name)
    flush(out)


def _clear(out: Path) -> None:
    for path in (*_leftovers(out), out / _SCRATCH / _MOVING, out / _SCRATCH / _STAGING):
        Folder(path).remove()
