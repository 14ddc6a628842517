"""The errors that commands turn into a short message: with exit status 2 for bad input, else 1."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """A bad setting or file. The message names it, the cause, and a value that would work."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback, which would only lead into jaxtrain."""
        return [f"InputError: {self}"]


class Unreachable(Exception):
    """A server gave no answer, or only errors. No OSError, since that would be taken for damage to what it holds."""


@contextlib.contextmanager
def naming(subject: object) -> Iterator[None]:
    """Puts a key or a file before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


@contextlib.contextmanager
def as_bad_input(path: object, advice: str) -> Iterator[None]:
    """Turns an `OSError` into an `InputError` that names its file, or else `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}. {advice}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the known word nearest to `word`, or all of them if none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Known: {', '.join(choices)}."
