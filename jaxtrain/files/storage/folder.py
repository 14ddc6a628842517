"""A `Place` on a mounted file system. An entry is finished by renaming it, and a lock keeps other writers out."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PosixPath
from typing import Any, Self

from jaxtrain.errors import InputError
from jaxtrain.files.place import BLOCK_BYTES, MANIFEST, RETIRED, Confirm, Holder, Place
from jaxtrain.files.storage.exclusion import alone
from jaxtrain.files.writing.replacing import flush, in_own_folder, remove_drafts, write_file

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
        found = (path for path in self.glob("**/*") if path.is_symlink() or not path.is_dir())
        return sorted(path.relative_to(self).as_posix() for path in found)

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

    def link(self, target: Place, names: Iterable[str]) -> bool:
        if not isinstance(target, Folder):
            return False
        links = {self / name: target / name for name in names}
        try:
            for file, link in links.items():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(file)
        except OSError:  # They are gone, on another disk, or on one without hard links.
            for link in links.values():
                link.unlink(missing_ok=True)
            return False
        return True

    def free_bytes(self) -> int | None:
        disk = shutil.disk_usage(self)
        return disk.free if disk.total else None  # Some mounts report no size at all.

    def entries(self, start: str) -> dict[str, bool]:
        try:
            found = [path for path in self.iterdir() if path.name.startswith(start)]
            return {path.name: path.suffix != UNFINISHED and not os.path.lexists(path / RETIRED) for path in found}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise InputError(f"{self} cannot be read: {error.strerror}.") from None

    def begin(self, name: str) -> Self:
        (draft := self / (name + UNFINISHED)).mkdir(parents=True)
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
        if not (self / RETIRED).exists():
            self.rename(self.with_name(self.name + UNFINISHED))

    @contextlib.contextmanager
    def hold(self, holder: Holder | None = None) -> Iterator[Confirm]:
        made = [path for path in (self, *self.parents) if not path.exists()]
        self.mkdir(parents=True, exist_ok=True)
        with alone(self / LOCK) as confirm:
            remove_drafts(self)
            try:
                yield confirm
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
