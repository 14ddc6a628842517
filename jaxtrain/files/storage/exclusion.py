"""One writer at a time in a folder: by a lock, or by a lease where the file system has no locks."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.files.locks import Busy, NoLocks, locked
from jaxtrain.files.place import Confirm, Holder
from jaxtrain.files.storage.lease import Lease
from jaxtrain.files.writing.replacing import in_own_folder, write_file

LEASE_SUFFIX = ".jaxtrain-lease"
LEASE_S = 30.0
# Far longer than a writer needs between its claim and its write.
_CLAIM_S = 5.0


@contextlib.contextmanager
def alone(lock: Path, *, wait: bool = False) -> Iterator[Confirm]:
    """Raises `Busy` if another process is inside, unless told to `wait`. A killed holder's lease must run out."""
    holder = Holder(None, LEASE_S, (lambda line: None) if wait else lambda line: print(line, file=sys.stderr))
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(lock, wait=wait))
            confirm = None
        except NoLocks:
            confirm = _take_lease(held, _LeaseFile(lock.with_name(lock.name + LEASE_SUFFIX)), holder, wait)
        yield confirm or (lambda: None)


def _take_lease(held: contextlib.ExitStack, file: "_LeaseFile", holder: Holder, wait: bool) -> Confirm:
    while True:
        try:
            return held.enter_context(Lease(file, holder).held())
        except Busy:
            if not wait:
                raise


class _LeaseFile:
    """A conditional write from `mkdir`, which is atomic everywhere: one writer can claim each version."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path.parent)

    def read_version(self) -> tuple[bytes | None, bytes]:
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return None, b""
        return content, hashlib.sha256(content).hexdigest()[:16].encode()

    def replace_version(self, version: bytes, content: bytes) -> bool:
        claim, deadline = Path(f"{self._path}-{version.decode()}"), time.monotonic() + _CLAIM_S
        while time.monotonic() < deadline:  # A claim that outlasts this is a killed writer's.
            with contextlib.suppress(FileExistsError):
                claim.mkdir()
                break
            time.sleep(0.05)
        try:
            if is_unchanged := self.read_version()[1] == version:
                write_file(self._path, content, in_own_folder)
            return is_unchanged
        finally:
            with contextlib.suppress(OSError):
                claim.rmdir()
