"""Direct preference optimisation, with the run's first weights as the reference.

A pair's loss needs both of its sides whole, and these may lie on several ranks. So one forward pass scores the pairs,
and then the ordinary step runs with a weight on each token's cross-entropy that gives it the gradient of DPO.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.objectives import Arrays, Column, LiveModel, Objective, ReadRows, Score, Total, Weighed, register
from jaxtrain.settings.run import Config


def _pair_of(segments: Any) -> Any:
    """Counted from 0. Padding joins the first pair, to which it adds nothing."""
    return (segments - 1).clip(0) // 2


def _sign(row: Arrays) -> Array:
    return jnp.where(row["segments"] % 2 == 1, 1.0, -1.0)


def _margins(row: Arrays, log_prob: Array) -> tuple[Array, Array]:
    """For each pair, the log-probability of the chosen answer less that of the rejected one; and how many there are."""
    margins = jax.ops.segment_sum(_sign(row) * log_prob, _pair_of(row["segments"]), (len(log_prob) + 1) // 2)
    return margins, (row["segments"].max() + 1) // 2


@register
class DPO(Objective):
    name = "dpo"
    train_keys = ("dpo_beta",)
    rows = "pairs"
    columns = {"reference": Column()}
    forwards = 2
    forwards_before = 1

    def __init__(self, config: Config, options: Any = None) -> None:
        super().__init__(config, options)
        if config.train.z_loss:
            raise InputError(f"train.z_loss does not apply to train.objective={self.name}. train.z_loss=0 would work.")

    def begin(self, read: ReadRows, model: LiveModel) -> None:
        def score_all() -> tuple[np.ndarray, np.ndarray]:
            """The margin of every pair, in the order of the rows; and where each row's pairs start among them."""
            margins, counts = [], []
            for by_row, pairs in model.score(read, _margins):
                margins.append(by_row[np.arange(by_row.shape[1]) < pairs[:, None]])
                counts.append(pairs)
            sizes = np.concatenate(counts)
            return np.concatenate(margins), sizes.cumsum() - sizes

        self._reference, self._starts = model.keep(("margins", "starts"), score_all)
        if len(self._starts) != model.rows:
            raise InputError("the run's reference scores are of other rows. Branch from it, with checkpoint.load.")

    def prepare(self, read: ReadRows, model: LiveModel) -> ReadRows:
        def with_reference(start: int, stop: int) -> dict[str, np.ndarray]:
            rows = read(start, stop)
            pair = self._starts[rows["row_ids"]][:, None] + _pair_of(rows["segments"])
            return {**rows, "reference": self._reference[pair]}

        return with_reference

    def weigh(self, row: Arrays, score: Score, total: Total) -> Weighed:
        beta, segments = self.config.train.dpo_beta, row["segments"]
        rewards = beta * (_margins(row, score())[0][_pair_of(segments)] - row["reference"])
        begins_pair = (segments % 2 == 1) & (row["positions"] == 0)
        of_pair = {"loss": -jax.nn.log_sigmoid(rewards), "margin": rewards, "accuracy": rewards > 0}
        of_pair = {name: jnp.where(begins_pair, value, 0) for name, value in of_pair.items()}
        sums, pairs, labels = total((of_pair, begins_pair, row["targets"] >= 0))
        pairs = jnp.maximum(pairs, 1)
        # The step takes a mean over the labels, and DPO one over the pairs.
        weights = beta * jax.nn.sigmoid(-rewards) * _sign(row) * (labels / pairs)
        return weights, {name: value / pairs for name, value in sums.items()}
