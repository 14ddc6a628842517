"""Names a rank that keeps the others waiting.

A step takes equally long on every rank, since they wait for each other inside it. So each rank times what it does
alone: the host's work for a step, and now and then a matmul on each of its accelerators.
"""

import collections
import statistics
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxtrain.diagnostics.measurements import matmul_tflops
from jaxtrain.job.team import Team
from jaxtrain.text import Notify

# The checks get rarer while nobody is suspected.
FEWEST_STEPS_APART, MOST_STEPS_APART = 10, 200
CHECKS_IN_A_ROW = 3
SLOW_DEVICE_SHARE = 0.85
# A host works a step ahead of its devices, so it delays nobody until its work takes most of a step.
BUSY_HOST_SHARE, BUSY_HOST_LEAD = 0.8, 0.3
_MATMUL_SIZE = 4096


class RankPace(NamedTuple):
    """One rank's, since the last check."""

    step_s: float
    host_s: float
    """Of each step, spent waiting for the batch and launching."""
    tflops: float | None
    """Of its slowest accelerator."""


def slow_ranks(paces: list[RankPace]) -> dict[int, str]:
    """What is slow about each of the ranks that are."""
    step_s, host_s = statistics.median(it.step_s for it in paces), statistics.median_low(it.host_s for it in paces)
    tflops = statistics.median_high(it.tflops or 0 for it in paces)
    causes = {}
    for rank, pace in enumerate(paces):
        if pace.tflops and pace.tflops < SLOW_DEVICE_SHARE * tflops:
            causes[rank] = f"a device of its multiplies at {pace.tflops:.3g} TFLOP/s, and the others at {tflops:.3g}"
        elif pace.host_s > max(BUSY_HOST_SHARE * step_s, host_s + BUSY_HOST_LEAD * step_s):
            causes[rank] = (
                f"it takes {pace.host_s:.3g} s to read a batch and launch a step, and the others {host_s:.3g} s"
            )
    return causes


class Stragglers:
    """Every process must make the same calls."""

    def __init__(self, team: Team, own_devices: list[Any], notify: Notify) -> None:
        self._team, self._notify = team, notify
        # Simulated devices share their cores with all else that runs, so a matmul says nothing of them.
        self._accelerators = [device for device in own_devices if device.platform != "cpu"]
        self._apart = FEWEST_STEPS_APART
        self._steps: list[tuple[float, float]] = []
        self._streaks: collections.Counter[int] = collections.Counter()

    def add_step(self, seconds: float, host_s: float) -> None:
        if self._team.size > 1:
            self._steps.append((seconds, host_s))

    @property
    def is_due(self) -> bool:
        return len(self._steps) >= self._apart

    def check(self) -> None:
        """The devices must be idle."""
        step_s, host_s = map(statistics.fmean, zip(*self._steps, strict=True))
        tflops = min((matmul_tflops(device, _MATMUL_SIZE, jnp.bfloat16) for device in self._accelerators), default=None)
        causes = slow_ranks([RankPace(*theirs) for theirs in self._team.gather(RankPace(step_s, host_s, tflops))])
        self._steps.clear()
        self._streaks = collections.Counter({rank: self._streaks[rank] + 1 for rank in causes})
        for rank, cause in causes.items():
            if self._streaks[rank] == CHECKS_IN_A_ROW:
                self._notify(f"warning: {self._team.name([rank])} is persistently slow: {cause}.")
        is_undecided = any(streak < CHECKS_IN_A_ROW for streak in self._streaks.values())
        self._apart = FEWEST_STEPS_APART if is_undecided else min(2 * self._apart, MOST_STEPS_APART)
