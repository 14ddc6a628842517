"""The gradient's noise scale (McCandlish et al., arXiv:1812.06162): about the largest batch that is still useful.

The parts are fixed runs of a batch's rows, not its ranks or micro-batches, so that no layout changes the result.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxtrain.objectives.objective import ReadRows
from jaxtrain.settings.training import NOISE_SCALE_EVERY
from jaxtrain.step.program import StepProgram, TrainState
from jaxtrain.text import Notify

PARTS = 8


class MeanGradient(NamedTuple):
    labels: int
    norm: float


def of_parts(
    program: StepProgram, state: TrainState, read: ReadRows, rows: int, announce: Notify
) -> tuple[TrainState, list[MeanGradient]]:
    """The state comes back unchanged, in new arrays."""
    count = min(PARTS, rows)
    # A program for a part's rows must be compiled. That pays only if it runs often; else the step's own runs padded.
    room = math.ceil(rows / count) if program.config.train.noise_scale_every < NOISE_SCALE_EVERY else rows
    found = []
    for first, last in itertools.pairwise(rows * part // count for part in range(count + 1)):
        announce("on one part of a batch, for the noise scale")
        batch = program.place_batch(_from_row(first, read), last - first, room)
        state, figures = program.step(state, batch, lr=None)
        labels, norm = jax.device_get((figures["labels"], figures["grad_norm"]))
        found.append(MeanGradient(int(labels), float(norm)))
    return state, found


def _from_row(first: int, read: ReadRows) -> ReadRows:
    return lambda start, stop: read(first + start, first + stop)


def estimate(parts: Sequence[MeanGradient], whole: MeanGradient) -> dict[str, float | None]:
    """A one-way analysis of variance, in which a mean over n labelled tokens has the variance `noise` / n.

    Both terms are unbiased, so the signal can come out below 0. Their ratio is then unknown.
    """
    parts = [part for part in parts if part.labels]
    if len(parts) < 2 or not all(math.isfinite(it.norm) for it in (*parts, whole)):
        return {}
    noise = (math.fsum(it.labels * it.norm**2 for it in parts) - whole.labels * whole.norm**2) / (len(parts) - 1)
    signal = whole.norm**2 - noise / whole.labels
    return {
        "noise_scale": max(noise, 0) / signal if signal > 0 else None,
        "gradient_noise": noise,
        "gradient_signal": signal,
        "batch_tokens": whole.labels,
    }
