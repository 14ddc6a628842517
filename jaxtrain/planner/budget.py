"""How many GPUs a token budget needs, and the batch size and learning rate that a scaling law gives it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.config import Config
from jaxtrain.config.load import with_usual_objective
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.objectives.registry import objective_of
from jaxtrain.planner import display
from jaxtrain.planner.candidates import held_fixed
from jaxtrain.planner.hardware.profiles import Cluster, load_cluster
from jaxtrain.planner.laws import advice
from jaxtrain.planner.laws.ladder import Ladder, fit_ladder
from jaxtrain.planner.prediction import Prediction, basis, predict
from jaxtrain.planner.search import MOST_GPUS, VERSION, describe, search

TOKENS_PER_PARAMETER = 20
DOUBLINGS = 8


@dataclasses.dataclass(frozen=True)
class ScalingRow:
    gpus: int
    best: Prediction | None
    """None where no layout is valid and fits; the figures below are then None too."""
    efficiency: float | None = None
    """Tokens/s per GPU, over the highest of all rows."""
    days: float | None = None
    gpu_hours: float | None = None


@dataclasses.dataclass(frozen=True)
class Scaling(display.Displayed):
    config: Config
    cluster: Cluster
    tokens: int
    budget_source: str
    rows: tuple[ScalingRow, ...]

    def to_json(self) -> dict[str, Any]:
        rows = [vars(row) | {"best": row.best and row.best.to_json()} for row in self.rows]
        return {"version": VERSION, "cluster": self.cluster.name, "tokens": self.tokens, "scaling": rows}

    def blocks(self) -> list[display.Paragraph]:
        header = ("GPUs", "tokens/s/GPU", "MFU", "efficiency", "days", "GPU-hours", "best layout")
        return [
            f"{describe(self.config)} on {self.cluster.name}",
            f"Budget: {self.tokens:.3g} tokens ({self.budget_source}), with no time lost to failures or saving.",
            "",
            display.TextTable(header, [_cells(row) for row in self.rows], left=("best layout",)),
            *basis(self.config, self.cluster),
            "A plan for one of these counts gives its command, or says what would fit.",
        ]


def _budget(config: Config, tokens: float | None) -> tuple[int, str]:
    """The budget, and where it comes from."""
    if tokens is not None:
        if not 1 <= tokens < math.inf:
            raise InputError(f"tokens={tokens} is no budget. tokens=1e12 would work.")
        return int(tokens), "as given"
    train = config.train
    if train.tokens:
        return train.tokens, "train.tokens"
    if train.steps:
        return train.steps * train.global_batch * config.data.seq_len, "train.steps full batches"
    source = f"{TOKENS_PER_PARAMETER} per parameter; train.tokens sets it"
    return TOKENS_PER_PARAMETER * blueprint_of(config.model).parameter_count, source


def suggest_hyperparameters(
    config: Config, tokens: float | None = None, fit: str | Path | Ladder | None = None
) -> advice.Hyperparameters:
    """`fit` is a ladder, or its sweep's folder. Without one, the law is a published one."""
    tokens = _budget(config, tokens)[0]
    if fit is None:
        return advice.by_published_law(config, tokens)
    return advice.by_ladder(config, tokens, fit if isinstance(fit, Ladder) else fit_ladder(fit))


def scaling(
    config: Config,
    cluster: str | Path | Cluster = "h100",
    tokens: float | None = None,
    counts: Sequence[int] | None = None,
    *,
    axes: Mapping[str, int] | None = None,
    run: Sequence[str] | None = None,
) -> Scaling:
    """The best layout at each GPU count, at the config's global batch.

    By default the counts double, from the fewest whole nodes that could hold the weights and optimizer state.
    """
    config = config.for_platform("gpu")
    cluster, fixed = load_cluster(cluster), held_fixed(config, axes)
    tokens, source = _budget(config, tokens)
    if counts is None:
        nodes = 16 * blueprint_of(config.model).parameter_count / (cluster.usable_bytes * cluster.gpus_per_node)
        first = cluster.gpus_per_node * 2 ** max(math.ceil(math.log2(nodes)), 0)
        counts = [min(first << doubling, MOST_GPUS) for doubling in range(DOUBLINGS)]
    bests = {gpus: next(iter(search(config, gpus, cluster, 1, fixed, run).rows), None) for gpus in sorted(set(counts))}
    fastest = max((best.tokens_per_s_per_gpu for best in bests.values() if best), default=0)

    def row(gpus: int, best: Prediction | None) -> ScalingRow:
        if best is None:
            return ScalingRow(gpus, None)
        gpu_hours = tokens / best.tokens_per_s_per_gpu / 3600 * (1 + _share_before(best))
        return ScalingRow(gpus, best, best.tokens_per_s_per_gpu / fastest, gpu_hours / gpus / 24, gpu_hours)

    return Scaling(config, cluster, tokens, source, tuple(row(gpus, best) for gpus, best in bests.items()))


def _share_before(best: Prediction) -> float:
    """The objective's passes over all data before step 1, as a share of the steps' time. The budget is one epoch."""
    objective = objective_of(best.config)
    if not objective.forwards_before:
        return 0
    plain = predict(with_usual_objective(best.config, "documents"), best.cluster).step_time_s
    forward = (best.step_time_s - plain) / (objective.forwards - 1) if objective.forwards > 1 else plain / 3
    return objective.forwards_before * forward / best.step_time_s


def _cells(row: ScalingRow) -> tuple[str, ...]:
    if row.best is None:
        return (f"{row.gpus:,}", *["-"] * 5, "nothing fits")
    speed = (f"{row.best.tokens_per_s_per_gpu:,.0f}", f"{row.best.mfu:.1%}", f"{row.efficiency:.0%}")
    return (f"{row.gpus:,}", *speed, _rounded(row.days or 0), _rounded(row.gpu_hours or 0), row.best.summary())


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
