"""Tells from its log whether a run has diverged. Many that have never reach a NaN, and so end as usual."""

import math
from typing import NamedTuple

import numpy as np

from jaxtrain.monitoring.history import History
from jaxtrain.monitoring.logged_rows import NON_FINITE
from jaxtrain.settings.section import Settings

# Batches differ by less than this factor, even on random tokens.
MARGIN = 1.1


class Divergence(NamedTuple):
    step: int
    reason: str

    def __str__(self) -> str:
        return f"from step {self.step:,}, {self.reason}"


def find_divergence(history: History, settings: Settings, was_ended: bool = False) -> Divergence | None:
    """`settings` are the run's, by dotted key. `was_ended` is whether `train.max_skipped_steps` ended it."""
    latest = history.latest_skips
    if latest and latest.reason == NON_FINITE and latest.last == history.last["step"]:
        # In fp16, overflows beside a finite loss only lower the loss scale.
        is_lasting = latest.last > latest.first and "loss_scale" not in history.last
        if was_ended or is_lasting or history.last.get("loss") is None:
            return Divergence(latest.first, "the gradient is not finite")
    if (limit := _limit(history, settings)) is None or not history.last_losses:
        return None
    if (loss := float(np.median(history.last_losses))) <= limit:
        return None
    steps, losses = history.columns["step"], history.columns["loss"]
    since = steps[steps > steps[losses <= limit].max(initial=0)]
    step = int(since[0]) if len(since) else history.last["step"]
    return Divergence(step, f"the loss is above where an untrained model starts, and ends at {loss:.4g}")


def _limit(history: History, settings: Settings) -> float | None:
    """Above the first loss and that of a uniform guess. Only a cross-entropy can be judged by the latter alone."""
    vocab, is_cross_entropy = settings.get("model.vocab"), settings.get("train.objective", "next_token") == "next_token"
    if not isinstance(vocab, int) or vocab < 2 or (history.first_loss is None and not is_cross_entropy):
        return None
    return MARGIN * max(math.log(vocab), history.first_loss or 0)
