"""The one way in which jaxtrain replaces a file: whole, lastingly, and only if jaxtrain wrote the old one.

A file is known by its content, not by a list kept elsewhere, so it stays known in a copy of its folder.
"""

import contextlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from jaxtrain.errors import InputError
from jaxtrain.files.paths import real_path
from jaxtrain.files.place import Place

Mark = Callable[[bytes], object]
"""Whether jaxtrain wrote a file, given its content. The middle of a large file is left out."""

DRAFT = ".jaxtrain-draft-"
_END_BYTES = 1 << 16


class NotOurs(InputError):
    """A file that someone else wrote is in the way."""

    def __init__(self, file: Place | Path, key: str = "--out") -> None:
        super().__init__(
            f"{file} was not written by jaxtrain, or has been changed since, and would be overwritten. "
            f"Move it away, or give another {key}."
        )


def starting(pattern: bytes) -> Mark:
    """The mark of files whose start matches a regular expression."""
    return re.compile(pattern, re.DOTALL | re.MULTILINE).match


def in_own_folder(content: bytes) -> bool:
    """The mark of any file in a folder that only jaxtrain writes to, such as its cache."""
    return True


def sample_of(file: Place | Path) -> bytes | None:
    """What a `Mark` is given; None if nothing has that name. Raises `NotOurs` for what cannot be read as a file."""
    try:
        if not isinstance(file, Path):
            return b"".join(file.blocks())
        if file.exists() and not file.is_file():
            raise NotOurs(file)
        with file.open("rb") as opened:
            start = opened.read(_END_BYTES)
            opened.seek(max(len(start), os.fstat(opened.fileno()).st_size - _END_BYTES))
            return start + opened.read(_END_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        if os.path.lexists(str(file)):
            raise NotOurs(file) from None
        return None  # Its folder is closed to us, as writing will report.


def check_is_free(file: Place | Path, mark: Mark) -> None:
    """Raises `NotOurs` unless the file is absent, has the mark, or is empty, as `mktemp` leaves it."""
    if not _is_stream(file) and (sample := sample_of(file)) and not mark(sample):
        raise NotOurs(file)


@contextlib.contextmanager
def replacing(path: Path, mark: Mark) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` when the block ends well. Its folder must exist."""
    if _is_stream(path):
        with path.open("wb") as stream:
            yield stream
        return
    target = real_path(path)  # A link is the user's, so it stays.
    draft = target.with_name(DRAFT + secrets.token_hex(8))
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):  # There is no old file, or the file system has no modes.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_is_free(path, mark)
        draft.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    flush(target.parent)


def write_file(file: Place | Path, content: bytes, mark: Mark) -> None:
    if isinstance(file, Path):
        with replacing(file, mark) as opened:
            opened.write(content)
    else:  # A bucket is checked once, when its lease is taken: each look is a download.
        file.put(content)


def write_output(path: Path, content: bytes, mark: Mark) -> None:
    """For a file that the user named. It makes the folder, and every failure is bad input."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content, mark)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a file that you can write.") from None


def remove_file(path: Path, mark: Mark) -> None:
    check_is_free(path, mark)
    path.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those of killed writers. Only the holder of the folder's lock may call this."""
    for draft in folder.glob(f"{DRAFT}*"):
        with contextlib.suppress(OSError):
            draft.unlink()


def unused_name(folder: Place | Path, name: str) -> str:
    """`name`, or else the first of `name-2`, `name-3` and so on that nothing in the folder has."""
    names = (name if number == 1 else f"{name}-{number}" for number in itertools.count(1))
    return next(each for each in names if not (folder / each).exists())


def flush(path: Path) -> None:
    """Makes a file, or a folder's list of names, survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a folder.
            raise


def _is_stream(file: Place | Path) -> bool:
    """Such as /dev/stdout or /dev/null, which hold nothing that could be lost, and must not be replaced."""
    with contextlib.suppress(OSError):
        return isinstance(file, Path) and (file.is_char_device() or file.is_fifo())
    return False
