"""Draws tokens from a checkpoint's model, on one device."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.checkpoints.arrays import open_weight
from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.config import ModelConfig
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.step.incremental import empty_cache, extend

# The prompt goes in by pieces of one size: attention's memory stays linear, and two programs serve every prompt.
PROMPT_PIECE = 64


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Turns logits into a token, by the steps of transformers and in their order."""

    decoding: Decoding
    random: np.random.Generator

    def draw(self, logits: np.ndarray, so_far: Sequence[int] = ()) -> int:
        how, logits = self.decoding, self._without_repeats(logits.copy(), so_far)
        logits[[token for token in how.suppress_tokens if 0 <= token < len(logits)]] = -np.inf
        if how.temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: how.top_k]
        weights = np.exp((logits[order].astype(np.float64) - logits.max()) / how.temperature)
        # The fewest likeliest tokens that together hold `top_p` of the probability.
        weights = weights[: np.searchsorted(weights.cumsum(), how.top_p * weights.sum()) + 1]
        weights = weights[weights >= how.min_p]
        return int(order[self.random.choice(len(weights), p=weights / weights.sum())])

    def _without_repeats(self, logits: np.ndarray, so_far: Sequence[int]) -> np.ndarray:
        penalty, length, ids = (
            self.decoding.repetition_penalty,
            self.decoding.no_repeat_ngram_size,
            np.array(so_far, int),
        )
        seen = ids[ids < len(logits)]
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if 0 < length <= len(ids):
            ngrams = np.lib.stride_tricks.sliding_window_view(ids, length)
            banned = ngrams[(ngrams[:, :-1] == ids[len(ids) - length + 1 :]).all(1), -1]
            logits[banned[banned < len(logits)]] = -np.inf
        return logits


def load_weights(checkpoint: Checkpoint, dtype: str) -> dict[str, jax.Array]:
    return _on_device(checkpoint.config.model, lambda name: open_weight(checkpoint, name)(()), dtype)


def import_weights(model: ModelConfig, dtype: str) -> dict[str, jax.Array]:
    """Those of `model.init_from`."""
    return _on_device(model, StoredModel(model).read, dtype)


def _on_device(model: ModelConfig, read: Callable[[str], np.ndarray], dtype: str) -> dict[str, jax.Array]:
    low = jnp.bfloat16 if dtype == "bf16" else jnp.float32
    return {
        name: jnp.asarray(read(name), low if weight.low_precision else jnp.float32)
        for name, weight in blueprint_of(model).weights.items()
    }


def continue_ids(
    model: ModelConfig,
    weights: dict[str, jax.Array],
    prompt: Sequence[int],
    sampler: Sampler,
    max_tokens: int,
    stop_ids: Collection[int | None] = (),
    known_ids: int | None = None,
) -> Iterator[int]:
    """The tokens after `prompt`, up to a stop token. Only the first `known_ids` of the vocabulary are drawn."""
    length = math.ceil((len(prompt) + max_tokens) / PROMPT_PIECE) * PROMPT_PIECE
    blueprint = blueprint_of(model)
    cache = empty_cache(blueprint, 1, length, weights[blueprint.embedding].dtype)
    padded = np.pad(np.asarray(prompt, np.int32), (0, -len(prompt) % PROMPT_PIECE))
    for start in range(0, len(prompt), PROMPT_PIECE):
        piece = padded[None, start : start + PROMPT_PIECE]
        logits, cache = extend(blueprint, weights, cache, piece, start, len(prompt) - start)
    last, so_far = (len(prompt) - 1) % PROMPT_PIECE, list(prompt)
    for position in range(len(prompt), len(prompt) + max_tokens):
        token = sampler.draw(np.asarray(logits)[0, last, :known_ids], so_far)
        if token in stop_ids:
            return
        yield token
        so_far.append(token)
        (logits, cache), last = extend(blueprint, weights, cache, np.array([[token]], np.int32), position), 0
