"""The processes of a job, acting as one: they share results, fail together and check a shared folder. No JAX here."""

import dataclasses
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxtrain.errors import InputError

# NFS may go on denying that a file exists for up to a minute.
PATIENCE_S = 65.0


@dataclasses.dataclass(frozen=True)
class Team:
    """Every process must make the same calls. `gather` returns each one's JSON-able value, by rank."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    name: Callable[[list[int]], str] = lambda ranks: ", ".join(f"rank {rank}" for rank in ranks)

    def agree(self, work: Callable[[], Any], *, blame: bool = True) -> Any:
        """Rank 0's result of `work`, which all run. An InputError on any rank is raised on all, so that none hangs."""
        try:
            value, problem = work(), None
        except InputError as error:
            value, problem = None, str(error)
        return self.settle(problem, value, blame=blame)

    def on_first(self, work: Callable[[], Any]) -> Any:
        """As `agree`, but rank 0 does the work for all."""
        return self.agree(lambda: None if self.rank else work(), blame=False)

    def settle(self, problem: str | None, value: Any = None, *, blame: bool = True) -> Any:
        """Rank 0's `value`, or InputError if any rank has a problem. With `blame`, the others are told which."""
        values, problems = zip(*self.gather([value, problem]), strict=True)
        if failed := [rank for rank, theirs in enumerate(problems) if theirs]:
            who = f"{self.name(failed)} could not start: " if blame and len(failed) < self.size else ""
            raise InputError(problem or who + problems[failed[0]])
        return values[0]

    def first_problem(self, problem: str | None) -> str | None:
        """That of the lowest rank that has one."""
        return next(filter(None, self.gather(problem)), None)

    def blind_to(self, folder: Path, patience_s: float) -> list[int]:
        """The ranks that do not see a file that rank 0 puts in `folder`. It leaves nothing behind."""
        if self.size == 1:
            return []

        def put() -> str:
            probe = folder / f".probe-{secrets.token_hex(8)}"
            try:
                probe.touch()
            except OSError as error:
                raise InputError(f"{folder} cannot be written: {error.strerror}. Make room, or use another.") from None
            return probe.name

        probe, deadline = folder / self.on_first(put), time.monotonic() + patience_s
        try:
            while not (seen := _is_visible(probe)) and time.monotonic() < deadline:
                time.sleep(0.2)
            return [rank for rank, sees in enumerate(self.gather(seen)) if not sees]
        finally:
            if self.rank == 0:
                probe.unlink()


ALONE = Team()


def _is_visible(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # This host may not look there.
        return False
