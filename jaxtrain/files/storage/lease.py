"""One writer at a time where nothing can be locked: an object that its holder keeps rewriting.

No clocks are compared. A newcomer watches the object for as long as the lease lasts, and takes it if it stays the same.
Every write is conditional on the version last read, so of two that try at once, one fails.
"""

import contextlib
import json
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from jaxtrain.errors import Unreachable
from jaxtrain.files.locks import Busy
from jaxtrain.files.place import FAILURES, Confirm, Displaced, Holder
from jaxtrain.files.writing import run_files
from jaxtrain.files.writing.run_files import LEASE_TOKEN

FILE_NAME = "lease.json"
FORMAT = 1
MAX_BYTES = 4096
LONGEST_S = 1800
_RENEWALS_PER_TERM = 6


class Versioned(Protocol):
    def read_version(self) -> tuple[bytes | None, bytes]: ...

    def replace_version(self, version: bytes, content: bytes) -> bool: ...


class Terms(NamedTuple):
    token: str
    host: str
    seconds: float
    """0 once it has been given up."""


def parse(content: bytes | None) -> Terms | None:
    """None if the object is missing or damaged."""
    try:
        found = json.loads((content or b"")[:MAX_BYTES])
        terms = Terms(found["token"], found["host"], found["seconds"])
        is_valid = isinstance(terms.token, str) and terms.host.isprintable() and 0 <= terms.seconds <= LONGEST_S
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return terms if is_valid else None


class Lease:
    def __init__(self, file: Versioned, holder: Holder) -> None:
        self._file, self._holder = file, holder
        self._terms = Terms(secrets.token_hex(16), socket.gethostname(), holder.lease_s)
        self._writing, self._ended = threading.Lock(), threading.Event()

    @contextlib.contextmanager
    def held(self) -> Iterator[Confirm]:
        self._take()
        renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        renewer.start()
        try:
            yield self._renew
        finally:
            self._ended.set()
            renewer.join()
            # It is not deleted, or a writer that was displaced and then wakes would find the place free.
            self._terms = self._terms._replace(seconds=0)
            with contextlib.suppress(*FAILURES, Displaced):  # Then it runs out.
                self._renew()
                if self._holder.folder:
                    run_files.remove(self._holder.folder, LEASE_TOKEN)

    def _take(self) -> None:
        content, version = self._file.read_version()
        before = parse(content)
        if content is not None and not (before and before.token.encode() == self._earlier_token()):
            version = self._outlast(before or self._terms._replace(host="an unknown host"), version)
        if not self._file.replace_version(version, self._content()) and not self._is_own():
            raise Busy
        with contextlib.suppress(*FAILURES):  # It only spares a restart the wait.
            if self._holder.folder:
                run_files.write(self._holder.folder, LEASE_TOKEN, self._terms.token.encode())

    def _earlier_token(self) -> bytes | None:
        """Whoever has locked the holder's folder knows that the holder named there has ended."""
        if not self._holder.folder:
            return None
        with contextlib.suppress(OSError), (self._holder.folder / LEASE_TOKEN).open("rb") as file:
            return file.read(MAX_BYTES)
        return None

    def _outlast(self, terms: Terms, version: bytes) -> bytes:
        """The version to replace, once the lease has run out or been given up."""
        if terms.seconds:
            self._holder.notify(f"A run on {terms.host} holds {self._file}. Waiting up to {terms.seconds:g} s for it.")
        deadline = time.monotonic() + terms.seconds
        while time.monotonic() < deadline:
            time.sleep(min(terms.seconds / _RENEWALS_PER_TERM, 1))
            content, latest = self._file.read_version()
            if latest != version:
                if (now := parse(content)) and not now.seconds:
                    return latest
                raise Busy
        return version

    def _is_own(self) -> bool:
        """A write whose answer was lost is sent again, and then refused for the version that it made itself."""
        now = parse(self._file.read_version()[0])
        return now is not None and now.token == self._terms.token

    def _renew(self) -> None:
        """A lease that the server has lost or damaged is written again."""
        with self._writing:
            for _ in range(3):
                content, version = self._file.read_version()
                if (now := parse(content)) and now.token != self._terms.token:
                    raise Displaced(f"a run on {now.host} has taken over {self._file}")
                if self._file.replace_version(version, self._content()):
                    return
            raise Unreachable(f"{self._file} cannot be renewed: the server refuses each write")

    def _keep_renewing(self) -> None:
        while not self._ended.wait(self._holder.lease_s / _RENEWALS_PER_TERM):
            with contextlib.suppress(*FAILURES, Displaced):  # The next save meets the same, and reports it.
                self._renew()

    def _content(self) -> bytes:
        # S3 names a version by its content, so each must differ.
        return json.dumps({"format": FORMAT, **self._terms._asdict(), "renewal": secrets.token_hex(8)}).encode()
