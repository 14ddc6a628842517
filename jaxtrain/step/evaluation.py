"""Held-out loss: the sum over every labelled token, divided by their number, so that no batch or mesh changes it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import jax

from jaxtrain.config import Config
from jaxtrain.data.loader import order
from jaxtrain.errors import InputError
from jaxtrain.settings.run import MICRO_BATCHES_PER_STAGE

if TYPE_CHECKING:
    import grain

    from jaxtrain.data import EvalData
    from jaxtrain.step.model_stage import Batch
    from jaxtrain.step.program import StepProgram


def rows_per_batch(config: Config) -> int:
    """The fewest rows that keep the mesh busy. A whole training batch could be mostly padding."""
    per_pass = config.mesh.batch_ranks * config.micro_batch
    fewest = 1 if config.mesh.pp == 1 else MICRO_BATCHES_PER_STAGE * config.mesh.pp
    return min(fewest * per_pass, config.padded_rows(config.train.global_batch))


def placed_ahead(program: "StepProgram", batches: "grain.MapDataset") -> AbstractContextManager[Iterator["Batch"]]:
    """`batches` are functions that read `rows_per_batch` rows each."""
    rows = rows_per_batch(program.config)
    return order.prefetching(batches.map(lambda read: program.place_batch(read, rows)))


def log_probabilities(row: Mapping[str, jax.Array], log_prob: jax.Array) -> jax.Array:
    """For `StepProgram.score`, to get the scores as they are."""
    return log_prob


def evaluate_sources(
    program: "StepProgram",
    weights: dict[str, jax.Array],
    eval_data: Mapping[str, "EvalData"],
    before_batch: Callable[[], None] = lambda: None,
) -> dict[str, dict[str, Any]]:
    """The `loss`, `perplexity` and labelled `tokens` of each source."""
    results = {}
    for name, source in eval_data.items():
        total, tokens = 0.0, 0
        with placed_ahead(program, source.batches(rows_per_batch(program.config))) as batches:
            for batch in batches:
                before_batch()
                summed, labels = program.evaluate(weights, batch)
                total, tokens = total + float(summed), tokens + int(labels)
        if not tokens:
            raise InputError(f"data.eval: {name} has no labelled token. Give documents of two tokens or more.")
        results[name] = scores_of(total, tokens)
    return results


def scores_of(summed_loss: float, tokens: int) -> dict[str, Any]:
    loss = summed_loss / tokens
    return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss), "tokens": tokens}
