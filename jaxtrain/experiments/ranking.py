"""Which trial is the best, and whether the grid reached far enough around it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jaxtrain.text import as_number

RankBy = Literal["loss", "speed"]
Row = dict[str, Any]

# Keys, and whole sections, that change how a run is carried out and never what it learns.
_LAYOUT = {"name", "gpus", "mesh", "parallel", "cluster", "checkpoint"} | {
    f"train.{key}"
    for key in (
        *("micro_batch", "pad_batch", "recompute", "recompute_layers", "offload", "unroll", "attention", "recurrence"),
        *("grouped_matmul", "scaled_matmul", "deterministic", "log_every", "eval_every", "noise_scale_every"),
        *("profile_steps", "peak_tflops", "wandb_project"),
    )
}
# More of these is better as a rule, so the best lies at their edge. A seed has no order.
_WITHOUT_AN_OPTIMUM = {"train.steps", "train.tokens", "train.epochs", "train.seed", "parameters"} | {
    f"model.{key}" for key in ("hidden", "layers", "mlp", "heads", "kv_heads", "head_dim", "experts")
}


class Measure(NamedTuple):
    column: str
    title: str
    sign: int
    """1 if less is better."""


SPEED = Measure("tokens_per_s_per_gpu", "tokens/s per GPU", -1)
# A run that is rewarded also logs a loss, which says nothing of how good it is.
QUALITIES = (
    Measure("eval_loss", "held-out loss", 1),
    Measure("eval_reward", "held-out reward", -1),
    Measure("reward", "reward", -1),
    Measure("loss", "training loss", 1),
)


def is_layout(key: str) -> bool:
    return key in _LAYOUT or key.partition(".")[0] in _LAYOUT


def usual_ranking(varied: Collection[str]) -> RankBy:
    return "speed" if all(map(is_layout, varied)) else "loss"


def quality_of(rows: Sequence[Row]) -> Measure:
    """The first that every finished trial has, so that like is compared with like."""
    finished = [row for row in rows if row["status"] == "ok"]
    return next((it for it in QUALITIES if all(row.get(it.column) is not None for row in finished)), QUALITIES[-1])


def ranks(rows: Sequence[Row], measure: Measure) -> list[int | None]:
    """From 1. Only a trial that finished, and has that figure, gets one."""
    ranked = [at for at, row in enumerate(rows) if row["status"] == "ok" and row.get(measure.column) is not None]
    ranked.sort(key=lambda at: measure.sign * rows[at][measure.column])
    places = {at: place for place, at in enumerate(ranked, 1)}
    return [places.get(at) for at in range(len(rows))]


def edges(rows: Sequence[Row], best: Row, keys: Collection[str]) -> Iterator[tuple[str, str]]:
    """The keys along which no trial lies beyond the best, each with a sentence. One that diverged counts."""
    tried = [row for row in rows if row["status"] in ("ok", "diverged")]
    for key in (it for it in keys if it not in _WITHOUT_AN_OPTIMUM and not is_layout(it)):
        values = {number for row in tried if (number := as_number(row.get(key))) is not None}
        if (own := as_number(best.get(key))) and len(values) > 1 and own in (min(values), max(values)):
            further = "smaller" if own == min(values) else "larger"
            yield key, f"The best trial has {key}={own:g}, at the edge of the grid. Try {further} values too."
