"""The user's functions that see each logged row, and may stop the run."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.job.team import Team
from jaxtrain.monitoring.logged_rows import LoggedRow
from jaxtrain.text import to_json

Callback = Callable[[LoggedRow], Any]


def checked(callbacks: Iterable[Callback] | None) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else None
    if listed is None or not all(map(callable, listed)):
        raise InputError("callbacks must be a list of functions that each take a row. callbacks=[print] would work.")
    return listed


class Callbacks:
    """Only rank 0 calls them, and tells the others the outcome. Every process must make the same calls."""

    def __init__(self, functions: list[Callback], team: Team) -> None:
        self._functions, self._team = functions, team
        self._error: BaseException | None = None
        self.exist = team.on_first(lambda: bool(functions))
        self.stop = False
        """Whether one has asked to stop, or has failed."""

    def call(self, row: LoggedRow) -> None:
        if not self.exist:
            return
        self.stop, failure = self._team.on_first(lambda: self._call_each(row))
        if failure and not self._error:
            self._error = RuntimeError(f"a callback failed on rank 0: {failure}")

    def stop_with(self, error: Exception) -> None:
        """For other code of the user's, when it has failed on all processes."""
        self.stop, self._error = True, error

    def raise_failure(self) -> None:
        """A callback's exception is held until the run has saved."""
        if self._error:
            raise self._error

    def _call_each(self, row: LoggedRow) -> tuple[bool, str | None]:
        line = to_json(row)
        try:
            return any([_is_true(function(json.loads(line))) for function in self._functions]), None  # noqa: C419
        except (Exception, SystemExit) as error:
            self._error = error
            return True, repr(error)


def _is_true(answer: Any) -> bool:
    """NumPy's and JAX's booleans count. What `file.write` and the like happen to return does not."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == "bool"
    return is_boolean and bool(answer)
