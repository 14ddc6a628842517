"""A run's folder and its store while the run holds them. Either may be moved, deleted or taken over meanwhile."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from jaxtrain.checkpoints import run_folder
from jaxtrain.checkpoints.store import Store
from jaxtrain.files.place import Confirm, Displaced, Holder
from jaxtrain.files.storage import place_of
from jaxtrain.files.storage.folder import LOCK
from jaxtrain.job.team import Team


@dataclasses.dataclass(frozen=True)
class Destination:
    """Only process 0 holds anything, so only it may `confirm`, and only it sees `moves`."""

    folder: Path
    store: Store
    _holds: dict[str, Confirm]
    _descriptors: dict[Path, int]

    @classmethod
    @contextlib.contextmanager
    def held(cls, holder: Holder, folder: Path, store: Store, team: Team) -> Iterator[Self]:
        with contextlib.ExitStack() as held:
            holds = {str(folder): held.enter_context(run_folder.claim(folder, team))}
            if not store.is_run_folder:
                holds[str(store.home)] = held.enter_context(run_folder.claim_store(store, holder, team))
            descriptors = {}
            for path in () if team.rank else {it for it in (folder, store.home) if isinstance(it, Path)}:
                descriptors[path] = os.open(path, os.O_RDONLY)
                held.callback(os.close, descriptors[path])
            yield cls(folder, store, holds, descriptors)

    def confirm(self) -> None:
        """Raises `Displaced` unless both are still this run's."""
        if moves := self.moves():
            raise Displaced(f"{min(moves)} was moved or deleted")
        for confirm in self._holds.values():
            confirm()

    def after(self, moves: dict[str, str]) -> Self:
        """The same folders at their new paths. Their locks have moved with them."""
        folder, home = (moves.get(str(old), str(old)) for old in (self.folder, self.store.home))
        holds = {place: confirm for place, confirm in self._holds.items() if place not in moves}
        return type(self)(Path(folder), dataclasses.replace(self.store, home=place_of(home)), holds, {})

    def moves(self) -> dict[str, str | None]:
        """For each folder that is no longer at its path: its new path, or None if this host cannot tell."""
        found: dict[str, str | None] = {}
        for folder, descriptor in self._descriptors.items():
            if _is_at(descriptor, folder):
                continue
            new = Path(os.path.realpath(f"/proc/self/fd/{descriptor}"))
            if not new.is_relative_to("/proc") and _is_at(descriptor, new):
                found[str(folder)] = str(new)
            elif _is_missing(folder / LOCK):  # Some mounts give a folder that has not moved a new inode.
                found[str(folder)] = None
        return found


def _is_at(descriptor: int, path: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _is_missing(path: Path) -> bool:
    """Other errors, such as those of a server that does not answer, do not count."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
