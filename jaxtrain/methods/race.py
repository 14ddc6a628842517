"""The one race for every kind of method. Each candidate is checked against its twin, timed, and weighed for memory.

The contests run in turn, each with the winners so far, so that a trial differs from its twin's in one method only.
Every process of a job must make the same calls, and all get the same answers.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxtrain.errors import InputError
from jaxtrain.methods import rule
from jaxtrain.methods.lineup import Contest, Lineup, Method
from jaxtrain.methods.trial import Trial, TrialOutputs
from jaxtrain.text import size

TIMED_RUNS, MOST_TIMED_SECONDS = 7, 2.0
# A later method must be this much faster to displace an earlier one. Less is noise.
CLEAR_GAIN = 1.01


class _Failed(Exception):
    """On some rank. The message continues a sentence about the method."""


class Finish(NamedTuple):
    """Of one method that passed, on the slowest rank."""

    method: Method
    seconds: float
    bytes: int


@dataclasses.dataclass
class Race:
    contests: list[Contest]
    trial: Trial
    compiler_options: dict[str, Any]
    memory_bytes: float
    """What a device can hold."""
    gather: Callable[[Any], list[Any]]
    """Each process's value, by rank."""

    def __post_init__(self) -> None:
        self.notices: list[str] = []
        self.winners = {contest.field: contest.twin for contest in self.contests}
        self._finishes: dict[str, list[Finish]] = {}

    @property
    def lineup(self) -> Lineup:
        return rule.lineup_of(self.contests, self.winners.values())

    def run(self, timed: bool, kept: dict[str, str], binding: bool = False) -> None:
        """Untimed, each contest goes to its first usual method that passes.

        `kept` names earlier winners, which only have to pass again. If they are `binding`, nothing may replace them.
        """
        so_far: tuple[Finish, TrialOutputs] | None = None
        for contest in self.contests:
            before = None if contest.is_named else kept.get(contest.field)
            if before and binding and before not in (method.name for method in contest.methods):
                raise _cannot_repeat(contest, before, "cannot serve it now")
            entrants = [
                method for method in contest.methods if timed or method in contest.usual or method.name == before
            ]
            entrants.sort(key=lambda method: method.name != before)
            if not entrants or entrants == [contest.twin] or (entrants[0] is contest.twin and (before or not timed)):
                continue
            so_far = so_far or self._measure_twins(contest, timed)
            so_far = self._hold(contest, entrants, so_far, timed, before, binding)
        self.notices += [text for it in self.contests if self.winners[it.field] in it.usual for text in it.notices]

    def save_memory(self, excess: float) -> bool:
        """Swaps in the method that frees `excess` bytes for the least time. False if none does.

        Failing that, a method that no plan counts on gives way: a few layers may not show what it takes in all.
        """
        swaps, to_usual = [], []
        for contest in self.contests:
            finishes = self._finishes.get(contest.field, [])
            for now in (it for it in finishes if it.method is self.winners[contest.field]):
                leaner = (it for it in finishes if now.bytes - it.bytes >= excess)
                swaps += [(it.seconds - now.seconds, contest, now.method, it.method) for it in leaner]
                if now.method.only_if_faster and contest.usual == [contest.twin]:
                    to_usual.append((0.0, contest, now.method, contest.twin))
        if not (swaps or to_usual):
            return False
        _, contest, dropped, self.winners[contest.field] = min(swaps or to_usual, key=lambda swap: swap[0])
        self.notices.append(
            f"With {dropped.name} for {contest.work}, the step needs {size(excess)} too much. "
            f"Using {self.winners[contest.field].name}."
        )
        return True

    def _hold(
        self,
        contest: Contest,
        entrants: list[Method],
        twin: tuple[Finish, TrialOutputs],
        timed: bool,
        before: str | None,
        binding: bool,
    ) -> tuple[Finish, TrialOutputs]:
        """The winner's figures and results. `twin` has those of the winners so far."""
        lineup, failures = self.lineup, []
        finishes = self._finishes[contest.field] = []
        best = None
        for method in entrants:
            is_kept = method.name == before
            try:
                finish, results = twin if method is contest.twin else self._enter(contest, method, lineup, twin, timed)
            except _Failed as failure:
                if contest.is_named:
                    rule.refuse(contest.key, method.name, str(failure))
                if is_kept and binding:
                    raise _cannot_repeat(contest, method.name, str(failure)) from None
                failures.append(f"For {contest.work}, {method.name} {failure}.")
                continue
            finishes.append(finish._replace(method=method))
            if best is None or finish.seconds * CLEAR_GAIN < best[0].seconds:
                best = finishes[-1], results
            if is_kept or not timed:
                break
        best = best or (twin[0]._replace(method=contest.twin), twin[1])
        winner = self.winners[contest.field] = best[0].method
        self.notices += [f"{failure} Using {winner.name}." for failure in failures]
        if len(finishes) > 1:
            shown = ", ".join(f"{it.method.name} {1e3 * it.seconds:,.1f} ms" for it in finishes)
            self.notices.append(f"{contest.work.capitalize()}, timed in a few layers: {shown}.")
        return best

    def _enter(
        self, contest: Contest, method: Method, others: Lineup, twin: tuple[Finish, TrialOutputs], timed: bool
    ) -> tuple[Finish, TrialOutputs]:
        lineup = self._on_every_rank(lambda: dataclasses.replace(others, **{contest.field: method.build()}))
        self._on_every_rank(lambda: _raise_if(contest.check(lineup, self.trial.mesh)))
        finish, results = self._measure(method, lineup, timed)
        if cause := self.trial.disagreement(results, twin[1]):
            raise _Failed(f"disagrees with {contest.twin.name} at this run's size: {cause}")
        return finish, results

    def _measure_twins(self, contest: Contest, timed: bool) -> tuple[Finish, TrialOutputs]:
        try:
            return self._measure(contest.twin, self.lineup, timed)
        except _Failed as failure:
            raise RuntimeError(f"a trial of this model's layers with the portable methods {failure}") from failure

    def _measure(self, method: Method, lineup: Lineup, timed: bool) -> tuple[Finish, TrialOutputs]:
        # The ranks tune kernels together and meet in collectives, so all agree before each such stage.
        lowered = self._on_every_rank(lambda: self.trial.lower(lineup))
        compiled = self._on_every_rank(lambda: lowered.compile(self.compiler_options | lineup.compiler_options))
        needed = max(self.gather(device_bytes(compiled)))
        if needed > self.memory_bytes:
            raise _Failed(f"needs {size(needed)} of {size(self.memory_bytes)} (RESOURCE_EXHAUSTED)")

        def once() -> tuple[float, TrialOutputs]:
            began = time.perf_counter()
            results = jax.block_until_ready(compiled(*self.trial.inputs))
            return time.perf_counter() - began, results

        _, results = self._on_every_rank(once)  # A library may build its kernels at the first call.
        timings: list[float] = []
        while timed and len(timings) < TIMED_RUNS and sum(timings) < MOST_TIMED_SECONDS:
            timings.append(max(self.gather(once()[0])))
        return Finish(method, statistics.median(timings or [0.0]), needed), results

    def _on_every_rank(self, work: Callable[[], Any]) -> Any:
        value, cause, error = None, None, None
        try:
            value = work()
        except _Failed as failure:
            cause = str(failure)
        except Exception as raised:  # A missing library, an old GPU and a changed API each raise their own kind.
            first_line = str(raised).strip().partition("\n")[0][:200]
            cause, error = f"does not run here ({type(raised).__name__}: {first_line})", raised
        if cause := next(filter(None, self.gather(cause)), None):
            raise _Failed(cause) from error
        return value


def device_bytes(compiled: jax.stages.Compiled) -> int:
    """All that a program holds on one device while it runs."""
    memory = compiled.memory_analysis()
    assert memory is not None
    in_and_out = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return in_and_out + memory.temp_size_in_bytes


def _raise_if(cause: str | None) -> None:
    if cause:
        raise _Failed(cause)


def _cannot_repeat(contest: Contest, name: str, cause: str) -> InputError:
    other = next(method.name for method in [*contest.usual, contest.twin] if method.name != name)
    return InputError(
        f"the run was trained with {name} for {contest.work}, which {cause}, so train.deterministic cannot repeat it. "
        f"{contest.key}={other} would go on, with other rounding."
    )
