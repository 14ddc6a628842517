"""What the objectives on preferences share. The reference is the run's first weights, which score all rows once.

A loss needs whole replies, and these may lie on several ranks. So one forward pass scores them, and then the ordinary
step runs with a weight on each token's cross-entropy that gives it that loss's gradient.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.objectives import Arrays, Column, LiveModel, Objective, ReadRows, Total
from jaxtrain.settings.run import Config


def by_document(row: Arrays, values: Array) -> Array:
    """Their sums. Padding joins the first document, to which it must add nothing."""
    return jax.ops.segment_sum(values, (row["segments"] - 1).clip(0), len(values) + len(values) % 2)


class Preferences(Objective):
    columns = {"reference": Column()}
    forwards = 2
    forwards_before = 1
    scores_pairs = False
    """Whether the reference is kept as each pair's margin, and not as each document's log-probability."""

    def __init__(self, config: Config, options: Any = None) -> None:
        super().__init__(config, options)
        if config.train.z_loss:
            raise InputError(f"train.z_loss does not apply to train.objective={self.name}. train.z_loss=0 would work.")

    def begin(self, read: ReadRows, model: LiveModel) -> None:
        def score_all() -> tuple[np.ndarray, np.ndarray]:
            """All scores, in the order of the rows; and where each row's start among them."""
            scores, counts = [], []
            for by_row, used in model.score(read, self._scores):
                scores.append(by_row[np.arange(by_row.shape[1]) < used[:, None]])
                counts.append(used)
            sizes = np.concatenate(counts)
            return np.concatenate(scores), sizes.cumsum() - sizes

        self._reference, self._starts = model.keep(("margins" if self.scores_pairs else "scores", "starts"), score_all)
        if len(self._starts) != model.rows:
            raise InputError("the run's reference scores are of other rows. Branch from it, with checkpoint.load.")

    def prepare(self, read: ReadRows, model: LiveModel) -> ReadRows:
        def with_reference(start: int, stop: int) -> dict[str, np.ndarray]:
            rows = read(start, stop)
            places = self._starts[rows["row_ids"]][:, None] + (rows["segments"] - 1).clip(0) // (1 + self.scores_pairs)
            return {**rows, "reference": self._reference[places]}

        return with_reference

    def log_ratios(self, row: Arrays, log_prob: Array) -> Array:
        """Each document's log-probability less the reference's. A pair's margin is all given to its first."""
        reference = by_document(row, jnp.where((row["positions"] == 0) & (row["segments"] > 0), row["reference"], 0))
        scores, _ = self._scores(row, log_prob)
        return jnp.stack([scores - reference[::2], 0 * scores], 1).ravel() if self.scores_pairs else scores - reference

    def _scores(self, row: Arrays, log_prob: Array) -> tuple[Array, Array]:
        """And how many of them are in use."""
        scores, documents = by_document(row, log_prob), row["segments"].max()
        return (scores[::2] - scores[1::2], (documents + 1) // 2) if self.scores_pairs else (scores, documents)


def weights_for(
    row: Arrays, losses_of: Callable[[Array], Array], ratios: Array, is_used: Array, total: Total, **figures: Array
) -> tuple[Array, Arrays]:
    """For the mean of `losses_of(ratios)` over those that are in use, and the means of the `figures` likewise."""
    losses, pull_back = jax.vjp(losses_of, ratios)
    used = {name: jnp.where(is_used, value, 0) for name, value in ({"loss": losses} | figures).items()}
    sums, count, labels = total((used, is_used, row["targets"] >= 0))
    count = jnp.maximum(count, 1)
    # The step takes a mean over the labels.
    (slopes,) = pull_back(jnp.where(is_used, labels / count, 0))
    return -slopes[(row["segments"] - 1).clip(0)], {name: value / count for name, value in sums.items()}
