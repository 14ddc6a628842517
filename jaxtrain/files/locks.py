"""Locks that the system releases however their process ends, so that none is ever stale.

Not the `filelock` package: where `flock` is missing, it falls back to a marker file, which outlives a killed process.
"""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path

# 524 is the kernel's own "not supported", which some cluster file systems let through.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)


class Busy(Exception):
    """Another process holds the lock."""


class NoLocks(OSError):
    """The file system has none."""


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Raises `NoLocks` where there are none. The file stays, and means nothing by itself."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise Busy(path) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            raise NoLocks(error.errno, "its file system has no locks (mount it with `flock`)") from None
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would keep it after the file closes.
