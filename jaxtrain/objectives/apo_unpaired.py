"""APO-zero on single replies, each marked as one to learn or to unlearn: TRL's `apo_zero_unpaired`."""

import jax
import jax.numpy as jnp

from jaxtrain.objectives import Arrays, Score, Total, Weighed, register
from jaxtrain.objectives.objective import TOKEN_WEIGHTS
from jaxtrain.objectives.preferences import Preferences, by_document, weights_for


@register
class UnpairedAPO(Preferences):
    name = "apo_unpaired"
    train_keys = ("dpo_beta",)
    rows = "unpaired"

    def weigh(self, row: Arrays, score: Score, total: Total) -> Weighed:
        beta, ratios = self.config.train.dpo_beta, self.log_ratios(row, score())
        signs = jnp.sign(by_document(row, jnp.where(row["targets"] >= 0, row.get(TOKEN_WEIGHTS, 1.0), 0)))
        is_used = jnp.arange(len(ratios)) < row["segments"].max()
        # The step multiplies by the data's weights, and so by the signs, once more.
        rewards = signs * ratios
        return weights_for(row, lambda it: jax.nn.sigmoid(-beta * it), rewards, is_used, total, accuracy=rewards > 0)
