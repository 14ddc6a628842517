"""An objective in which hard documents count more, and tokens that their row repeats count less."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.objectives import Arrays, Column, LiveModel, Objective, ReadRows, Score, Section, Total, Weighed, register


class TiltedSettings(Section):
    tilt: float = 0.5


@register
class Tilted(Objective):
    name = "tilted"
    settings = TiltedSettings
    columns = {"repeats": Column(np.int32)}
    forwards = 2

    def prepare(self, read: ReadRows, model: LiveModel) -> ReadRows:
        def with_repeats(start: int, stop: int) -> dict[str, np.ndarray]:
            rows = read(start, stop)
            return {**rows, "repeats": np.stack([np.bincount(ids)[ids] for ids in rows["targets"].clip(-1) + 1])}

        return with_repeats

    def weigh(self, row: Arrays, score: Score, total: Total) -> Weighed:
        is_label, documents = row["targets"] >= 0, row["segments"]
        sums = jax.ops.segment_sum(jnp.stack([-score(), is_label], 1), documents, len(documents) + 1)[documents]
        document_loss = sums[:, 0] / jnp.maximum(sums[:, 1], 1)
        weights = is_label * jnp.exp(self.options.tilt * document_loss)
        mean = total(weights) / total(is_label)
        return weights / mean, {"mean_weight": mean}

    def token_loss(self, log_prob: jax.Array, log_z: jax.Array, token: Arrays) -> jax.Array:
        return -log_prob / jnp.sqrt(token["repeats"])
