"""What a step differentiates: the objective, `loss=` and `train.z_loss`, checked before anything compiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.kernels.cross_entropy import Criterion
from jaxtrain.objectives.objective import BATCH_KEYS, TOKEN_WEIGHTS, Arrays, Objective
from jaxtrain.objectives.registry import is_built_in, objective_of, source_of
from jaxtrain.step import weighing
from jaxtrain.step.inspection import fingerprint
from jaxtrain.tracing.sources import blaming_own_code

OwnLoss = Callable[[Array, Array], Array]
"""From a token's log-probability and log-partition to its loss."""
# The column that holds what `weigh` gave. No objective's can have this name.
WEIGHT = " weight"
_EXAMPLE = "loss=lambda log_prob, log_z: -log_prob would work."


class Losses:
    def __init__(self, config: Config, own: OwnLoss | None, batch: dict[str, jax.ShapeDtypeStruct]) -> None:
        """`batch` has the shapes of any batch."""
        self.objective, self._own, self._z_loss = objective_of(config), own, config.train.z_loss
        kind = type(self.objective)
        self._reads_columns = kind.token_loss is not Objective.token_loss
        self._scored = tuple(name for name, column in self.objective.columns.items() if column.scored)
        self.scores = False
        """Whether `weigh` needs a forward pass of its own."""
        with blaming_own_code(f"tracing train.objective={kind.name}"):
            weighed = self._trace_weigh(batch)
            self._trace_token_loss(batch)
        self.weighs, self.is_weighted = weighed is not None, TOKEN_WEIGHTS in batch
        logs_own_loss = self.weighs and "loss" in weighed[1]
        differs = own or self._z_loss or self._reads_columns or self.weighs or self.is_weighted
        self.logs_objective = bool(differs) and not logs_own_loss
        """Whether the mean that the gradient is of differs from the logged `loss`."""
        if own and (self._reads_columns or logs_own_loss):
            raise InputError(f"loss= and train.objective={kind.name} each say what the loss is. Leave one out.")
        self.identity: dict[str, Any] = (
            {} if is_built_in(kind) else {"objective": {"import": source_of(kind), "rows": kind.rows}}
        )
        """What a checkpoint records of the user's code."""
        if own:
            self.identity |= {"loss": _fingerprint_of(own)}

    def criterion(self, scale: Array, micro_batch: Callable[[str], Array]) -> Criterion:
        """`micro_batch` gives a column by its name."""
        names = [*BATCH_KEYS, *self.objective.columns] * self._reads_columns + [WEIGHT] * self.weighs
        names += [TOKEN_WEIGHTS] * self.is_weighted
        columns = {name: jax.lax.collapse(micro_batch(name), 0, 2) for name in names}
        return Criterion(self._of_token, scale, columns, self._scored * self._reads_columns)

    def _of_token(self, log_prob: Array, log_z: Array, columns: Arrays) -> Array:
        token = {name: value for name, value in columns.items() if name != WEIGHT}
        loss = self._own(log_prob, log_z) if self._own else self.objective.token_loss(log_prob, log_z, token)
        loss = loss.astype(jnp.float32) * columns[WEIGHT] if self.weighs else loss.astype(jnp.float32)
        loss = loss * columns[TOKEN_WEIGHTS] if self.is_weighted else loss
        # It is not weighted, since a negative weight would drive the logits apart.
        return loss + self._z_loss * log_z**2 if self._z_loss else loss

    def _trace_weigh(self, batch: dict[str, jax.ShapeDtypeStruct]) -> Any:
        def traced(scores: jax.ShapeDtypeStruct | None) -> Any:
            return jax.eval_shape(lambda batch, scores: weighing.weigh(self.objective, batch, scores), batch, scores)

        try:
            return traced(None)
        except weighing.Unscored:
            self.scores = True
        if self.objective.forwards < 2:
            raise InputError(
                f"train.objective={self.objective.name} calls score() in weigh, which takes a second forward pass that "
                "the planner must know of. forwards = 2 in its class would work."
            )
        return traced(jax.ShapeDtypeStruct(batch["targets"].shape, jnp.float32))

    def _trace_token_loss(self, batch: dict[str, jax.ShapeDtypeStruct]) -> None:
        types = {name: jnp.float32 if name in self._scored else column.dtype for name, column in batch.items()}
        token = {name: jax.ShapeDtypeStruct(column.shape[2:], types[name]) for name, column in batch.items()}
        number = jax.ShapeDtypeStruct((), jnp.float32)
        if not _is_floats(jax.eval_shape(lambda *all: self.objective.token_loss(*all), number, number, token), ()):
            raise InputError(
                f"token_loss of train.objective={self.objective.name} must give one float, as -log_prob is."
            )


def _is_floats(result: Any, shape: tuple[int, ...]) -> bool:
    return getattr(result, "shape", None) == shape and jnp.issubdtype(result.dtype, jnp.floating)


def _fingerprint_of(loss: OwnLoss) -> str:
    """Raises InputError unless it gives one number for each token."""
    tokens = jax.ShapeDtypeStruct((8,), jnp.float32)
    try:
        traced, result = jax.make_jaxpr(lambda *both: loss(*both), return_shape=True)(tokens, tokens)
        jax.eval_shape(loss, *[jax.ShapeDtypeStruct((), jnp.float32)] * 2)  # The step calls it a token at a time.
    except Exception as error:
        raise InputError(f"loss cannot be traced by JAX: {first_line(error)}. {_EXAMPLE}") from error
    if not _is_floats(result, tokens.shape):
        raise InputError(f"loss must give one float for each token; the step takes their mean itself. {_EXAMPLE}")
    return fingerprint(traced)


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line.rstrip('.')}"
