"""What a trial measured, from its run folder."""

import math
import statistics
from collections.abc import Collection
from pathlib import Path

from jaxtrain.config import Config
from jaxtrain.experiments.folder import TrialRow
from jaxtrain.files.writing.run_files import METRICS
from jaxtrain.monitoring.divergence import find_divergence
from jaxtrain.monitoring.history import read_history
from jaxtrain.monitoring.logged_rows import TASK_SCORES
from jaxtrain.planner.laws.ladder import training_flops
from jaxtrain.settings.section import by_dotted_key


def measured(run: Path, config: Config, was_ended: bool = False) -> TrialRow:
    """Of a run that finished, or that `was_ended` by its non-finite gradients."""
    history = read_history(run / METRICS, ["loss"], most=1000)
    if not history.last:
        return {"status": "crash", "reason": "it ended without logging a step"}
    divergence = find_divergence(history, by_dotted_key(config.model_dump(mode="json")), was_ended)
    speed, tokens = history.medians.get("tokens_per_s"), history.last.get("tokens")
    scores = {key: it.value for key, it in history.evaluated.items() if key.rpartition("/")[2] in TASK_SCORES}
    return {
        "status": "diverged" if divergence else "ok",
        **({"reason": str(divergence)} if divergence else {}),
        "tokens_per_s_per_gpu": speed and speed / config.mesh.devices,
        "peak_reserved_gib": history.peak_memory_gib or None,
        "mfu": history.medians.get("mfu"),
        "loss": history.last.get("loss"),
        "eval_loss": _mean(history.held_out("loss").values()),
        "reward": history.last.get("reward"),
        "eval_reward": _mean(history.held_out("reward").values()),
        "tokens": tokens,
        "flops": tokens and training_flops(config, tokens),
        **scores,
    }


def _mean(values: Collection[float | None]) -> float | None:
    finite = [it for it in values if it is not None and math.isfinite(it)]
    return statistics.fmean(finite) if finite and len(finite) == len(values) else None
