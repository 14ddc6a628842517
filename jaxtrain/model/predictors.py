"""Multi-token prediction, as in DeepSeek-V3: a last group of layers, each of which predicts one token further ahead.

With them, the stream is the family's own and a queue of one array for each predictor. The queue starts as the
embeddings of the tokens ahead. A predictor takes its front and appends its own input, so that the queue ends as what
the head makes the nearer predictions from.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.model.operations import Operations
from jaxtrain.model.weights import Sizes, weight
from jaxtrain.tracing.saving import keep

GROUP = "mtp"


class Queued(NamedTuple):
    x: Array
    queue: tuple[Array, ...]


class Predictor(nnx.Module):
    """Its norms are of the kind of the model's `final_norm`."""

    def __init__(self, sizes: Sizes, block: nnx.Module, final_norm: nnx.Module) -> None:
        self.token_norm, self.state_norm = nnx.clone(final_norm), nnx.clone(final_norm)
        self.join = weight(sizes.where(both=2 * sizes["hidden"]), "both hidden")
        self.block = nnx.clone(block)
        self.out_norm = nnx.clone(final_norm)

    def __call__(self, state_bsd: Array, token_bsd: Array, ops: Operations) -> Array:
        both = jnp.concatenate([self.token_norm(token_bsd), self.state_norm(state_bsd)], -1)
        joined = keep(ops.project(both.astype(state_bsd.dtype), self.join), "costly")
        return self.out_norm(self.block(joined, ops))


def predict(
    predictor: Callable[..., Array], final_norm: Callable[[Array], Array], stream: Queued, ops: Operations
) -> Queued:
    """The first takes the model's output after the final norm, as vLLM, SGLang and transformers give it."""
    state = jnp.where(ops.place_in_group == 0, final_norm(stream.x).astype(stream.x.dtype), stream.x)
    return Queued(predictor(state, stream.queue[0], ops), (*stream.queue[1:], state))


def ahead(name: str, depth: int) -> str:
    """The name of a column, or of a table's rows, for the tokens that many places on."""
    return f"{name}+{depth}" if depth else name
