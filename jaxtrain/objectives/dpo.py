"""Direct preference optimisation on pairs, and the two other losses of `train.dpo_loss`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.objectives import Arrays, Score, Total, Weighed, register
from jaxtrain.objectives.preferences import Preferences, by_document, weights_for
from jaxtrain.settings.run import Config


@register
class DPO(Preferences):
    name = "dpo"
    train_keys = ("dpo_beta", "dpo_loss")
    fixed_keys = ("train.dpo_loss",)
    rows = "pairs"

    def __init__(self, config: Config, options: Any = None) -> None:
        super().__init__(config, options)
        self.scores_pairs = config.train.dpo_loss == "sigmoid"

    def weigh(self, row: Arrays, score: Score, total: Total) -> Weighed:
        beta, kind = self.config.train.dpo_beta, self.config.train.dpo_loss
        lengths = jnp.maximum(by_document(row, (row["targets"] >= 0).astype(jnp.float32)), 1)

        def losses_of(ratios: Array) -> Array:
            chosen, rejected = ratios[::2], ratios[1::2]
            if kind == "ipo":
                return (chosen / lengths[::2] - rejected / lengths[1::2] - 1 / (2 * beta)) ** 2
            if kind == "apo_zero":
                return jax.nn.sigmoid(-beta * chosen) + jax.nn.sigmoid(beta * rejected)
            return -jax.nn.log_sigmoid(beta * (chosen - rejected))

        ratios = self.log_ratios(row, score())
        margins = beta * (ratios[::2] - ratios[1::2])
        is_used = 2 * jnp.arange(len(margins)) < row["segments"].max()
        return weights_for(row, losses_of, ratios, is_used, total, margin=margins, accuracy=margins > 0)
