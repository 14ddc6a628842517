"""What a path that the user gave means, and where jaxtrain keeps compiled programs and tokenised text."""

import contextlib
import os
import re
from pathlib import Path

from jaxtrain.errors import InputError


def is_url(location: str | Path) -> bool:
    """Also what is left of one that was made a `Path`, or mistyped, such as `s3:/bucket`."""
    return bool(re.match(r"[a-z][a-z0-9+]*://|(gs|s3|hf|az|hdfs|https?):/", str(location), re.IGNORECASE))


def expand_home(path: str | Path) -> Path:
    """As in a shell, a `~name` that is no user's stays as it is. `Path.expanduser` would raise."""
    if isinstance(path, Path) and not str(path).startswith("~"):
        return path  # It may be a subclass.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def real_path(path: str | Path) -> Path:
    """The one spelling of a place: absolute, with no `~`, `..` or link. It need not exist."""
    return Path(os.path.realpath(expand_home(path)))


def local_folder(path: str | Path, flag: str, advice: str = "and copy it there afterwards") -> Path:
    """As `real_path`, which would take a URL for a folder called `s3:`."""
    if is_url(path):
        raise InputError(f"{flag} {path} cannot be in an object store. Give a local folder, {advice}.")
    return real_path(path)


def cache_folder() -> Path:
    """`$JAXTRAIN_CACHE`, or `jaxtrain` in the user's cache folder."""
    if folder := os.environ.get("JAXTRAIN_CACHE"):
        return real_path(folder)
    return real_path(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxtrain"))


def private_cache(name: str) -> Path:
    """A folder in the cache that only this user can enter, since what it holds may come from private files."""
    root = cache_folder()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Users who share one JAXTRAIN_CACHE each get a folder of their own.
    for folder in (root / name, root / f"{name}-{os.geteuid()}"):
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid == os.geteuid():
            break
    if folder.stat().st_mode & 0o077:  # An earlier release made it.
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            folder.chmod(0o700)
    return folder


def exists(path: str | Path) -> bool:
    """Unlike `Path.exists`, it does not raise for a text that is too long to be a file's name."""
    return os.path.exists(expand_home(path))  # noqa: PTH110
