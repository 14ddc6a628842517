"""A `Place` on a mounted file system. An entry is finished by renaming it, and `flock` keeps other writers out."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any, Self

from jaxtrain.errors import InputError
from jaxtrain.locks import locked
from jaxtrain.storage.place import BLOCK_BYTES, MANIFEST, Confirm, Holder
from jaxtrain.storage.writing import flush, in_own_folder, remove_drafts, write_file

# A folder has this suffix while it is written or deleted, so one without it was once whole.
UNFINISHED = ".unfinished"
LOCK = ".lock"


class Folder(PosixPath):
    def blocks(self) -> Iterator[bytes]:
        with self.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block

    def put(self, content: bytes) -> None:
        self.parent.mkdir(parents=True, exist_ok=True)
        write_file(self, content, in_own_folder)

    def files(self) -> list[str]:
        return sorted(path.relative_to(self).as_posix() for path in self.glob("**/*") if path.is_file())

    def remove(self) -> None:
        if self.is_dir() and not self.is_symlink():
            shutil.rmtree(self, ignore_errors=True)
        else:
            self.unlink(missing_ok=True)

    def database(self, options: dict[str, Any]) -> Any:
        import tensorstore

        files = {"driver": "file", "path": f"{self}/"}
        spec = {"driver": "ocdbt", "base": files | {"file_io_locking": "file_io_locking#data"}, "manifest": files}
        return tensorstore.KvStore.open(spec | options, context=_context()).result()

    def on_disk(self) -> Path:
        return self

    def link(self, target: Self) -> bool:
        try:
            shutil.copytree(self, target, copy_function=os.link)
        except OSError:  # They are gone, or the file system has no hard links.
            target.remove()
            return False
        return True

    def free_bytes(self) -> int | None:
        disk = shutil.disk_usage(self)
        return disk.free if disk.total else None  # Some mounts report no size at all.

    def entries(self, start: str) -> dict[str, bool]:
        try:
            return {path.name: path.suffix != UNFINISHED for path in self.iterdir() if path.name.startswith(start)}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise InputError(f"{self} cannot be read: {error.strerror}.") from None

    def begin(self, name: str) -> Self:
        (draft := self / (name + UNFINISHED)).remove()
        draft.mkdir(parents=True)
        return draft

    def finish(self, manifest: bytes) -> Self:
        for path in self.glob("*/**"):  # TensorStore and `put` have flushed the files themselves.
            if path.is_dir():
                flush(path)
        (self / MANIFEST).put(manifest)
        self.rename(finished := self.with_suffix(""))
        flush(self.parent)
        return finished

    def withdraw(self) -> None:
        self.rename(self.with_name(self.name + UNFINISHED))

    @contextlib.contextmanager
    def hold(self, holder: Holder | None = None) -> Iterator[Confirm]:
        """The system releases the lock however the process ends, so no lease is needed."""
        made = [path for path in (self, *self.parents) if not path.exists()]
        self.mkdir(parents=True, exist_ok=True)
        with locked(self / LOCK):
            remove_drafts(self)
            try:
                yield lambda: None
            finally:
                with contextlib.suppress(OSError):
                    # A run that was refused leaves no folder behind.
                    if made and {path.name for path in self.iterdir()} <= {LOCK}:
                        (self / LOCK).unlink(missing_ok=True)
                        for path in made:
                            path.rmdir()


@functools.cache
def _context() -> Any:
    """Databases can be joined only if they share one."""
    import tensorstore

    # Only a database's manifest is ever replaced. Some file systems would copy a data file in order to rename it.
    return tensorstore.Context({"file_io_concurrency": {"limit": 128}, "file_io_locking#data": {"mode": "non_atomic"}})


def write_atomically(path: Path, content: bytes) -> None:
    write_file(path, content, in_own_folder)
