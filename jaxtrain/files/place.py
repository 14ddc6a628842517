"""All that checkpoints ask of the storage that keeps them."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from jaxtrain.errors import InputError, Unreachable

MANIFEST = "manifest.json"
# In an entry that holds other programs' files, and so stays where it is when it is withdrawn.
RETIRED = "retired.txt"
BLOCK_BYTES = 8 << 20
# A disk fails, a server refuses, or it does not answer.
FAILURES = (OSError, InputError, Unreachable)

Confirm = Callable[[], None]
"""Raises `Displaced` unless the place is still this writer's."""


class Displaced(Exception):
    """Another writer has taken the place over."""


class Holder(NamedTuple):
    """A run that wants to be a place's only writer."""

    folder: Path | None
    """Its own folder, if it holds one."""
    lease_s: float
    notify: Callable[[str], None]


class Place(Protocol):
    """The name of a file, or of all the files under it. It prints as a path or URL that `place_of` takes back."""

    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> Self: ...

    def __truediv__(self, name: str) -> Self: ...

    # As a file.

    def exists(self) -> bool: ...

    def blocks(self) -> Iterator[bytes]:
        """The content, in parts if the storage can give those; or FileNotFoundError."""

    def put(self, content: bytes) -> None:
        """Replaces any content, whole or not at all, and lastingly. Only for names that nobody else uses."""

    # As the files under it.

    def files(self) -> list[str]:
        """Their relative names, sorted."""

    def remove(self) -> None:
        """Deletes the file, or all under it, if there are any."""

    def database(self, options: dict[str, Any]) -> Any:
        """TensorStore's OCDBT key-value store in these files, with `options` added to its spec."""

    def on_disk(self) -> Path:
        """A folder on this host that holds them."""

    def link(self, target: "Place", names: Iterable[str]) -> bool:
        """Gives `target` all of these files without copying them, or else none."""

    def free_bytes(self) -> int | None:
        """None if there is no known limit."""

    # As entries that each appear and disappear whole.

    def entries(self, start: str) -> dict[str, bool]:
        """Each name under this one that begins with `start`, and whether it was finished."""

    def begin(self, name: str) -> Self:
        """A new, unfinished entry in which to write what will be called `name`."""

    def finish(self, manifest: bytes) -> Self:
        """Adds the manifest to this unfinished entry, and returns the finished one."""

    def withdraw(self) -> None:
        """Makes this entry unfinished again, so that a kill while it is deleted does not look like damage."""

    def hold(self, holder: Holder) -> AbstractContextManager[Confirm]:
        """Keeps other writers out, or raises `Busy`. A holder that is killed never keeps its restart out."""


def read(file: Place, max_bytes: int) -> bytes:
    content = bytearray()
    for block in file.blocks():
        content += block
        if len(content) > max_bytes:
            raise OSError(errno.EFBIG, f"larger than {max_bytes:,} bytes, the limit", str(file))
    return bytes(content)


def is_outage(error: BaseException) -> bool:
    """Also for what TensorStore raises, which is a ValueError whatever the cause."""
    return isinstance(error, Unreachable) or "retry attempts failed" in str(error)


def cause_of(error: BaseException) -> str:
    """One line. TensorStore wraps the system's reason in paths, its whole spec and source locations."""
    text = re.split(r" \[(?:source locations|[\w-]+=)|\n", str(error))[0]
    text = re.sub(r".*(?=All \d+ retry attempts)", "", text)
    reasons = [reason for reason in map(os.strerror, errno.errorcode) if text.endswith(f": {reason}")]
    if status := re.search(r"\[http_response_code='(\d+)", str(error)):
        text = f"{text.removesuffix(': Unknown')} (HTTP {status[1]})"
    return reasons[0] if reasons else text or type(error).__name__
