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
from jaxtrain.parallel.traced.flops import attention_flops_by_window, layer_weights_per_token
from jaxtrain.planner import display
from jaxtrain.planner.candidates import held_fixed
from jaxtrain.planner.hardware.profiles import Cluster, load_cluster
from jaxtrain.planner.prediction import Prediction, basis, predict
from jaxtrain.planner.search import MOST_GPUS, VERSION, describe, search

LAW = "DeepSeek LLM (arXiv:2401.02954, equation 1)"
FITTED_FLOPS = (1e17, 2e19)
CHECKED_FLOPS = 1e20
# Its authors trained their 67B model on 2T tokens with the law's values.
USED_FLOPS = 1e24
TOKENS_PER_PARAMETER = 20
DOUBLINGS = 8


@dataclasses.dataclass(frozen=True)
class Hyperparameters(display.Displayed):
    tokens: int
    flops: float
    """As the law counts them: no embedding or head, and attention without its mask."""
    batch_tokens: float
    global_batch: int
    """The power of two nearest to `batch_tokens / seq_len`."""
    lr: float
    validity: str
    source: str = LAW

    def blocks(self) -> list[display.Paragraph]:
        return [
            f"For {self.tokens:.3g} tokens ({self.flops:.2g} FLOPs), the scaling law of {LAW} gives "
            f"{self.batch_tokens:.2g} tokens a step:",
            display.Code(f"train.global_batch={self.global_batch} optimizer.lr={self.lr:.2g}"),
            self.validity,
        ]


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


def suggest_hyperparameters(config: Config, tokens: float | None = None) -> Hyperparameters:
    model, length, tokens = config.model, config.data.seq_len, _budget(config, tokens)[0]
    attention = sum(attention_flops_by_window(model, length).values())
    flops = tokens * (6 * layer_weights_per_token(model, length) + 3 * attention * length)
    batch = 0.2920 * flops**0.3271
    if flops < FITTED_FLOPS[0] or flops > USED_FLOPS:
        verdict = "This budget is outside that range"
    else:
        verdict = "This budget is within the checked range" if flops <= CHECKED_FLOPS else "This is an extrapolation"
    unlike = ["experts"] * bool(model.experts) + ["Muon"] * (config.optimizer.name == "muon")
    validity = (
        f"It was fitted to dense models with AdamW from {FITTED_FLOPS[0]:.0e} to {FITTED_FLOPS[1]:.0e} FLOPs, checked "
        f"at {CHECKED_FLOPS:.0e} and used up to about {USED_FLOPS:.0e}. {verdict}"
        + (f"; the law says nothing of {' or '.join(unlike)}." if unlike else ".")
    )
    rows = 2 ** max(round(math.log2(batch / length)), 0)
    return Hyperparameters(tokens, flops, batch, rows, 0.3118 * flops**-0.125, validity)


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
