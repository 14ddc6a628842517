"""Predicts the rows of a CSV of runs, with the model of the trainer that ran them."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.config import Config, check_layout
from jaxtrain.errors import InputError, suggest
from jaxtrain.planner.calibration import nanotron
from jaxtrain.planner.calibration.runs import MeasuredRun, MeasuredRuns
from jaxtrain.planner.calibration.spreadsheet import write_csv
from jaxtrain.planner.costs.memory import memory_parts
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.costs.timing import time_parts
from jaxtrain.planner.hardware.profiles import GIB, Cluster, Nanotron, load_cluster

TRAINERS = ("jaxtrain", "nanotron")
PREDICTED_COLUMNS = ("predicted_tokens_per_s_per_gpu", "predicted_peak_gib", "predicted_fits")


class Forecast(NamedTuple):
    tokens_per_s_per_gpu: float
    peak_gib: float
    fits: bool


def trainer_of(runs: MeasuredRuns, cluster: Cluster, trainer: str | None = None) -> str:
    """Only a sweep's table has a `schedule` column, and only the playbook's a `network` column."""
    if trainer is not None and trainer not in TRAINERS:
        raise InputError(f"trainer {trainer!r} is unknown. {suggest(trainer, TRAINERS)}")
    columns = runs.sheet.columns
    is_playbook = "schedule" not in columns and (cluster.nanotron is not None or "network" in columns)
    return trainer or ("nanotron" if is_playbook else "jaxtrain")


def predict_runs(runs: MeasuredRuns, cluster: str | Cluster, trainer: str | None = None) -> list[Forecast | None]:
    """One forecast a run; None where the row has no layout."""
    cluster = load_cluster(cluster)
    trainer = trainer_of(runs, cluster, trainer)
    known = runs.where(lambda run: run.config is not None)
    outcome = Predictor(known, cluster, trainer)(cluster)
    limit = usable_gib(cluster, trainer)
    forecasts = (Forecast(speed, peak, needed <= limit) for speed, peak, needed in np.transpose(outcome).tolist())
    return [next(forecasts) if run.config else None for run in runs]


def predicted_csv(runs: MeasuredRuns, cluster: str | Cluster, trainer: str | None = None) -> str:
    """The table again, with three columns added."""
    rows = []
    for run, forecast in zip(runs, predict_runs(runs, cluster, trainer), strict=True):
        values = (_digits(forecast[0]), _digits(forecast[1]), forecast.fits) if forecast else (None,) * 3
        rows.append(run.row.cells | dict(zip(PREDICTED_COLUMNS, values, strict=True)))
    return write_csv(list(dict.fromkeys(runs.sheet.columns + PREDICTED_COLUMNS)), rows)


def usable_gib(cluster: Cluster, trainer: str) -> float:
    if trainer == "nanotron":
        return (cluster.nanotron or Nanotron()).usable_memory * cluster.gpu.memory_gib
    return cluster.usable_bytes / GIB


class Predictor:
    """A function from a profile to the outcomes of fixed runs. It is quick to call again, as calibration does."""

    def __init__(self, runs: MeasuredRuns, cluster: Cluster, trainer: str) -> None:
        self.count = len(runs)
        groups = collections.defaultdict(list)
        for index, run in enumerate(runs):
            config = _checked(runs, run, cluster, trainer)
            shape = None if trainer == "nanotron" else _shape(config)
            groups[run.network, shape].append((index, config))
        model = _nanotron_model if trainer == "nanotron" else functools.partial(_jaxtrain_model, cluster)
        self.groups = [
            (network, [index for index, _ in members], model([config for _, config in members]))
            for (network, _), members in groups.items()
        ]

    def __call__(self, cluster: Cluster) -> nanotron.Forecasts:
        outcome = np.zeros((3, self.count))
        for state, indices, model in self.groups:
            network = cluster.network_states.get(state, cluster.network)
            outcome[:, indices] = model(cluster.model_copy(update={"network": network}))
        return nanotron.Forecasts(*outcome)


def _shape(config: Config) -> tuple:
    """The settings that runs must share to be predicted in one `Steps`."""
    train = config.train.model_dump(include={"precision", "fp8_scaling", "attention", "objective"})
    return config.model, config.data, config.tuning, *train.values(), config.optimizer.name


def _nanotron_model(configs: Sequence[Config]) -> Callable[[Cluster], nanotron.Forecasts]:
    return functools.partial(nanotron.predict, nanotron.Jobs.of(configs))


def _jaxtrain_model(base: Cluster, configs: Sequence[Config]) -> Callable[[Cluster], nanotron.Forecasts]:
    steps = Steps.of(configs, base)
    peak = sum(memory_parts(steps).values()) / GIB

    def model(cluster: Cluster) -> nanotron.Forecasts:
        speed = steps.tokens_per_gpu / sum(time_parts(steps, cluster).values())
        return nanotron.Forecasts(speed, peak * cluster.memory_scale, peak * cluster.memory_scale)

    return model


def _checked(runs: MeasuredRuns, run: MeasuredRun, cluster: Cluster, trainer: str) -> Config:
    assert run.config is not None
    mesh = run.config.mesh
    nodes = -(-mesh.devices // cluster.gpus_per_node)
    if run.nodes not in (None, nodes) and "gpus" not in runs.sheet.columns:
        raise runs.sheet.error(
            run.row,
            f"nodes is {run.nodes}, but mesh {mesh} fills {nodes} of cluster {cluster.name}'s nodes of "
            f"{cluster.gpus_per_node} GPUs. Correct the row, or gpus_per_node in the cluster's file.",
        )
    if trainer == "nanotron" and (setting := nanotron.unsupported(run.config)):
        raise runs.sheet.error(run.row, f"the model of nanotron has no {setting}. --trainer jaxtrain would work.")
    if trainer == "jaxtrain":
        try:
            check_layout(run.config)
        except InputError as error:
            raise runs.sheet.error(run.row, str(error)) from None
    return run.config


def _digits(value: float) -> float:
    return float(f"{value:.6g}")
