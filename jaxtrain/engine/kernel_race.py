"""Picks one of several kernels that do the same work: the one a run had before, or the fastest on its slowest rank."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtrain.errors import InputError
from jaxtrain.job.team import Team
from jaxtrain.kernels.selection import does_not_run


class Pick(NamedTuple):
    name: str
    occasion: str
    """A digest of what the pick depended on."""


@dataclasses.dataclass
class Race:
    """Every process must hold it, with the same `names`."""

    work: str
    names: list[str]
    """The kernels that passed their check, usually fastest first."""
    entrants: list[str]
    """Those of them that are worth timing."""
    seconds: Callable[[str], float]
    conditions: Any
    """The GPU and the shapes."""
    way_on: str
    """What to advise if a deterministic run has lost its kernel."""
    failures: list[str] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)

    def pick(self, before: Pick | None, deterministic: bool, team: Team) -> Pick:
        occasion = hashlib.sha256(repr((self.conditions, self.names)).encode()).hexdigest()[:16]
        if before and before.name in self.names and (before.occasion == occasion or deterministic):
            name = before.name
        elif before and deterministic:
            raise InputError(
                f"the run was trained with {before.name} {self.work}, which cannot be used now, so train.deterministic "
                f"cannot repeat it. {' '.join([*self.failures, self.way_on])} would go on, with other rounding."
            )
        elif deterministic or len(self.entrants) < 2:
            name = self.names[0]  # A race could end differently in another run.
        else:
            name = self._fastest(team)
        if before and before.name != name:
            self.notices.append(f"The {self.work} kernel was {before.name} and is now {name}.")
        return Pick(name, occasion)

    def _fastest(self, team: Team) -> str:
        """Leaves out a kernel that fails at the run's own size on any rank."""
        times = {}
        for name in self.entrants:
            results = team.gather(self._timed(name))
            if causes := [result for result in results if isinstance(result, str)]:
                self.failures.append(f"At this run's size, the {name} {self.work} kernel {causes[0]}.")
            else:
                times[name] = max(results)
        if times:
            shown = ", ".join(f"{name} {1e3 * time:,.2f} ms" for name, time in times.items())
            self.notices.append(f"{self.work.capitalize()} for one micro-batch, timed: {shown}.")
        return min(times, key=times.__getitem__, default=self.names[-1])

    def _timed(self, name: str) -> float | str:
        try:
            return self.seconds(name)
        except Exception as error:  # As in the check, each cause raises its own kind.
            return does_not_run(error)
