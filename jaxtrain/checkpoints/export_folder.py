"""The folder of an export. It passes for a model only once it is whole, and a killed export can start again in it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors

from jaxtrain.errors import InputError
from jaxtrain.locks import Busy
from jaxtrain.storage.exclusion import alone
from jaxtrain.storage.folder import Folder

# Earlier releases ended the name at random.
_SCRATCH = ".unfinished-"
# In the scratch folder: an empty file for each name that is about to be moved out of it.
_MOVING = "moving"


def check_is_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Give a new folder.")
    if held := set(out.glob("*")) - _leftovers(out):
        raise InputError(
            f"--out {out} is not empty: it holds {min(held).name}. Nothing is overwritten, so give a new folder."
        )


def _leftovers(out: Path) -> set[Path]:
    """What an unfinished export has put there."""
    return {*out.glob(f"{_SCRATCH}*"), *(out / mark.name for mark in out.glob(f"{_SCRATCH}*/{_MOVING}/*"))}


@contextlib.contextmanager
def filling(out: Path, last: str) -> Iterator[Path]:
    """A folder whose files then move to `out`. Without the one called `last`, a folder is no model."""
    made, scratch = not out.exists(), out / f"{_SCRATCH}export"
    staging, marks = scratch / "files", scratch / _MOVING
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with alone(scratch / "lock"):
            try:
                check_is_free(out)
                _remove([*sorted(_leftovers(out) - {scratch}, key=lambda path: path.name != last), staging, marks])
                staging.mkdir()
                yield staging
                marks.mkdir()
                for path in sorted(staging.iterdir(), key=lambda path: path.name == last):
                    if path.is_file():
                        shutil.copymode(staging / last, path)  # safetensors lets only the owner read.
                    (marks / path.name).touch()
                    path.rename(out / path.name)
            except BaseException:
                _remove([out / mark.name for mark in marks.glob("*")])
                raise
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(scratch, ignore_errors=True)  # NFS keeps a folder while a file in it is open.
    except Busy:
        raise InputError(f"another export is writing --out {out}. Wait for it, or give another folder.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"--out {out} cannot be written: {error}. Make room, or give another folder.") from None
    finally:
        if made and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _remove(paths: list[Path]) -> None:
    for path in paths:
        Folder(path).remove()
