"""A log that cannot be written ends the run. The system's error names no file, so this one does."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.files.writing import run_files


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"{path} cannot be written: {error.strerror or error}. Make room there, and the same command goes on from "
            "the last checkpoint."
        ) from None


def replace(path: Path, text: str) -> None:
    """For a file at the top of a run's folder. A reader finds the old text or the new, whole."""
    with writing(path):
        run_files.write(path.parent, path.name, text.encode())
