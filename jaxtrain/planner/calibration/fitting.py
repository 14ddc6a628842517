"""Fits a profile's named constants to measured runs."""

import collections
import dataclasses
import operator
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.planner.calibration.measured import Predictor, predict_runs, trainer_of, usable_gib
from jaxtrain.planner.calibration.runs import MeasuredRun, MeasuredRuns
from jaxtrain.planner.hardware.kernel_rates import FOLLOWERS
from jaxtrain.planner.hardware.profiles import Cluster, Nanotron, load_cluster

HARDWARE = ("efficiency.matmul", "network.node_gbps", "network.cross_gbps", "network.cross_latency_us")
FITTED = {
    "jaxtrain": (
        *HARDWARE,
        *("efficiency.attention", "efficiency.memory", "efficiency.overlap", "network.node_latency_us", "memory_scale"),
    ),
    # The playbook has one sequence length, so its runs cannot tell attention and memory traffic from `layer_traffic`.
    "nanotron": (*HARDWARE, *(f"nanotron.{name}" for name in Nanotron.model_fields if name != "usable_memory")),
}
SHARES = ("efficiency.", "nanotron.cache_limit")
# Errors beyond this count as outliers: some runs meet a faulty node, which no constant should explain.
TYPICAL_ERROR = 0.04
# Pulls a constant that the runs say nothing about back to the base profile's.
PRIOR_WEIGHT = 0.02
FIRST_STALL_US = 20.0


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """Forecasts against measurements. A figure is None where no run measured it."""

    runs: int
    speed_error: float | None
    """Median, relative."""
    memory_error: float | None
    fits_right: float
    picks: dict[tuple[str, int], float]
    """By model and GPU count: the throughput of the run predicted fastest, over that of the fastest."""

    def to_json(self) -> dict[str, Any]:
        picks = [{"model": model, "gpus": gpus, "share": share} for (model, gpus), share in self.picks.items()]
        return vars(self) | {"picks": picks}

    def __str__(self) -> str:
        errors = (("tokens/s", self.speed_error), ("memory", self.memory_error))
        parts = [f"median error in {name} {error:.1%}" for name, error in errors if error is not None]
        parts.append(f"fits or not right for {self.fits_right:.1%}")
        if picks := self.picks.values():
            parts.append(
                f"the pick reaches {statistics.median(picks):.0%} of the best in the median group, "
                f"{min(picks):.0%} in the worst"
            )
        return f"{self.runs} runs: {'; '.join(parts)}"


def calibrate(runs: MeasuredRuns, base: str | Cluster, trainer: str | None = None, name: str | None = None) -> Cluster:
    """`base` with its constants fitted to the runs that finished or ran out of memory."""
    from scipy.optimize import least_squares

    base = load_cluster(base)
    trainer, runs = trainer_of(runs, base, trainer), runs.where(is_measured)
    speed, peak = np.array([(run.tokens_per_s_per_gpu, run.peak_gib) for run in runs], float).reshape(-1, 2).T
    finished = np.array([run.status == "ok" for run in runs], bool)
    timed, sized = finished & (speed > 0), finished & (peak > 0)
    if not timed.any():
        raise InputError(
            f"{runs.sheet.path}: no run has status ok and a tokens_per_s_per_gpu, so there is nothing to fit."
        )
    base = base.model_copy(update={"nanotron": (base.nanotron or Nanotron()) if trainer == "nanotron" else None})
    states = collections.Counter(run.network for run in runs if run.status == "ok")
    constants = _Constants(base, FITTED[trainer], [state for state, _ in states.most_common()])
    predictor = Predictor(runs, base, trainer)

    def misfit(logs: np.ndarray) -> np.ndarray:
        outcome = predictor(constants.cluster(logs))
        errors = np.concatenate([(outcome.tokens_per_s_per_gpu / speed)[timed], (outcome.peak_gib / peak)[sized]])
        return np.concatenate([np.log(errors), PRIOR_WEIGHT * (logs - constants.start)])

    logs = constants.start
    # A convex loss gets near the optimum first. Only then is Cauchy's loss, which nearly ignores outliers, safe.
    for loss, tolerance in (("soft_l1", 1e-2), ("cauchy", 1e-4)):
        bounds = (constants.start - 7, constants.upper)
        logs = least_squares(misfit, logs, bounds=bounds, loss=loss, f_scale=TYPICAL_ERROR, ftol=tolerance).x
    fitted = constants.cluster(logs, digits=4)
    share = _best_limit(predictor(fitted).needed_gib, finished, usable_gib(base, trainer)) / base.gpu.memory_gib
    return fitted.replace(
        name=name or f"{base.name}-calibrated",
        source=f"{base.name}, fitted to {len(runs)} runs of {trainer} in {Path(runs.sheet.path).name}.",
        **{"nanotron" if trainer == "nanotron" else "gpu": {"usable_memory": round(min(share, 1), 4)}},
    )


def is_measured(run: MeasuredRun) -> bool:
    return run.config is not None and run.status in ("ok", "oom")


def group_of(run: MeasuredRun) -> tuple[str, int]:
    return run.row.cells["model"].lower(), run.config.mesh.devices if run.config else 0


def accuracy(runs: MeasuredRuns, cluster: str | Cluster, trainer: str | None = None) -> Accuracy:
    runs = runs.where(is_measured)
    return score(list(zip(runs, predict_runs(runs, cluster, trainer), strict=True)))


def score(pairs: list[tuple[MeasuredRun, Any]]) -> Accuracy:
    speed_errors, memory_errors, groups = [], [], collections.defaultdict(list)
    for run, forecast in pairs:
        if run.status == "ok" and run.tokens_per_s_per_gpu:
            speed_errors.append(abs(forecast.tokens_per_s_per_gpu / run.tokens_per_s_per_gpu - 1))
            groups[group_of(run)].append((forecast.tokens_per_s_per_gpu, run.tokens_per_s_per_gpu))
        if run.status == "ok" and run.peak_gib:
            memory_errors.append(abs(forecast.peak_gib / run.peak_gib - 1))
    return Accuracy(
        runs=len(pairs),
        speed_error=statistics.median(speed_errors) if speed_errors else None,
        memory_error=statistics.median(memory_errors) if memory_errors else None,
        fits_right=statistics.mean(forecast.fits == (run.status == "ok") for run, forecast in pairs),
        picks={
            group: max(members, key=lambda pair: pair[0])[1] / max(measured for _, measured in members)
            for group, members in groups.items()
        },
    )


class _Constants:
    """Maps a vector of logarithms to a profile. The states of a network differ only in how they stall."""

    def __init__(self, base: Cluster, keys: tuple[str, ...], states: list[str]) -> None:
        self.base, self.keys, self.states = base, keys, states
        self.before = {key: operator.attrgetter(key)(base) for key in keys}
        values = [value or 0.01 for value in self.before.values()]
        self.start = np.log(values + [max(base.network.stall_us, FIRST_STALL_US)] * len(states))
        shares = [key.startswith(SHARES) for key in keys] + [False] * len(states)
        self.upper = np.where(shares, 0, self.start + 7)

    def cluster(self, logs: np.ndarray, digits: int = 17) -> Cluster:
        values = [float(f"{value:.{digits}g}") for value in np.exp(logs)]
        sections: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for key, value in zip(self.keys, values, strict=False):
            section, _, name = key.rpartition(".")
            sections[section][name] = value
        changes = sections.pop("", {})
        changes |= {name: getattr(self.base, name).model_copy(update=keys) for name, keys in sections.items()}
        # `kernel_rates` scales only the default rates, so those that the profile gives are scaled here.
        pairs = zip(self.keys, values, strict=False)
        rates = self.base.kernels.scaled(
            {key: new / (self.before[key] or new) for key, new in pairs if key in FOLLOWERS}
        )
        given = {name: rates[name] for name in rates.keys() & self.base.kernels.model_fields_set}
        changes["kernels"] = self.base.kernels.model_copy(update=given)
        networks = {
            state: changes["network"].model_copy(update={"stall_us": stall})
            for state, stall in zip(self.states, values[len(self.keys) :], strict=True)
        }
        changes |= {"network": networks[self.states[0]], "network_states": networks if len(networks) > 1 else {}}
        return self.base.model_copy(update=changes)


def _best_limit(needed: np.ndarray, finished: np.ndarray, default: float) -> float:
    """The memory limit that best separates finished runs from out-of-memory ones. A tie goes towards `default`."""
    ordered = np.unique(needed)
    limits = np.concatenate([[default], (ordered[1:] + ordered[:-1]) / 2, ordered[-1:] * 1.001])
    fit, overflow = np.sort(needed[finished]), np.sort(needed[~finished])
    wrong = len(fit) - np.searchsorted(fit, limits, "right") + np.searchsorted(overflow, limits, "right")
    return float(limits[np.lexsort((abs(limits - default), wrong))[0]])
