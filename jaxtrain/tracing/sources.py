"""Finds the lines of a user's own code behind an equation or an error."""

import contextlib
import functools
import linecache
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxtrain.errors import InputError

PACKAGE = Path(__file__).parents[1]
_FRAMEWORKS = frozenset({"jax", "jaxlib", "flax", "numpy", "opt_einsum", "pydantic"})
# The longest message of another library that is quoted.
_MOST_LINES = 6


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        """As in a traceback."""
        text = linecache.getline(self.file, self.number).strip()
        return f"  {self}, in {self.function}" + f"\n    {text}" * bool(text)


@functools.cache
def installed_package(file: str) -> str | None:
    """The installed package that holds a file; `python` for the standard library."""
    parts = Path(file).parts
    for folder in {"site-packages", "dist-packages"}.intersection(parts):
        return parts[parts.index(folder) + 1]
    return "python" if file.startswith("<frozen ") or Path(file).is_relative_to(sysconfig.get_path("stdlib")) else None


def is_own(file: str) -> bool:
    """Whether it is the user's code, which may be installed, or in a notebook's cell."""
    return installed_package(file) not in {"python", *_FRAMEWORKS} and not Path(file).is_relative_to(PACKAGE)


def is_built_in_model(file: str) -> bool:
    return Path(file).parent in (PACKAGE / "families", PACKAGE / "model")


def own_lines(lines: Iterable[Line]) -> list[Line]:
    """The user's lines. Lines of installed packages count only if there are no others."""
    own = [line for line in lines if is_own(line.file)]
    return [line for line in own if not installed_package(line.file)] or own


def line_at_fault(innermost_first: list[Line]) -> Line | None:
    """The innermost line of the user's code, or else of a built-in family or part."""
    built_in = [line for line in innermost_first if is_built_in_model(line.file)]
    return next(iter(own_lines(innermost_first) or built_in), None)


def lines_of(error: BaseException) -> list[Line]:
    """Outermost first."""
    frames = ((frame.f_code, number) for frame, number in traceback.walk_tb(error.__traceback__))
    return [Line(code.co_filename, number, code.co_qualname) for code, number in frames]


def summary_of(error: BaseException) -> str:
    text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return "\n".join(text.strip().splitlines()[:_MOST_LINES])


@contextlib.contextmanager
def blaming_own_code(doing: str) -> Iterator[None]:
    """Turns an error that passes through the user's code into an `InputError` that shows only the user's frames."""
    try:
        yield
    except Exception as error:
        if not (lines := own_lines(lines_of(error))):
            raise
        raise InputError("\n".join([f"{doing} failed:", *map(Line.quoted, lines), summary_of(error)])) from None
