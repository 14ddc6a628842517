"""How much of a run's update to its weights an export in 16 bits keeps.

A run saves a sample of its first weights, so that this can be measured after they have gone.
"""

import base64
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxtrain.checkpoints.arrays import open_array
from jaxtrain.checkpoints.averages import ChosenWeights
from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.hub.model_files import is_at_hand
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.model.adapted import A
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.placement import DTYPES

Reader = Callable[[str], Callable[[Any], np.ndarray]]
Sample = dict[str, str]
"""For each weight that the run changes, some of its entries, as little-endian fp32 in base 64."""

LEAST_SHARE = 0.9
# So many blocks lie along a weight's diagonal, each with so many of its rows and columns.
_BLOCKS, _BLOCK_SHAPE = 4, (8, 16)


def sample_of_start(config: Config, reader: Reader, *, is_stored: bool = False) -> Sample:
    """Unless they are a checkpoint's with the same adapters, frozen weights are first rounded as the run holds them."""
    sample = {}
    for name, weight in _changed(config).items():
        values = _sampled(weight, reader(name))
        if weight.is_large_and_frozen and not is_stored:
            values = values.astype(DTYPES[config.train.precision])
        sample[name] = base64.b64encode(values.astype("<f4").tobytes()).decode()
    return sample


def surviving_share(weights: ChosenWeights, dtype: Any) -> float | None:
    """For each weight, 1 less the squared rounding error over the squared update; averaged by their changed entries.

    None if the first weights are unknown.
    """
    checkpoint = weights.checkpoint
    if (sample := checkpoint.manifest.get("start") or _sample_for_older(checkpoint)) is None:
        return None
    kept = changed = 0.0
    for name, weight in _changed(checkpoint.config).items():
        now = _sampled(weight, weights.merged(name))
        update = now.astype(np.float64) - np.frombuffer(base64.b64decode(sample[name]), "<f4")
        if (moved := update != 0).any():
            with np.errstate(over="ignore"):  # The export reports that, by the tensor's name.
                error = np.nan_to_num(now.astype(dtype).astype(np.float64) - now, posinf=0, neginf=0)
            entries = weight.size * moved.mean()
            kept += entries * max(0.0, 1 - np.square(error[moved]).sum() / np.square(update).sum())
            changed += entries
    return kept / changed if changed else 1.0


def _sample_for_older(checkpoint: Checkpoint) -> Sample | None:
    """Formats 1 and 2 have none. Adapters lie on the frozen weights, and an imported folder may still be there."""
    config, origin = checkpoint.config, checkpoint.manifest["origin"]
    if config.lora.rank:
        return sample_of_start(config, lambda name: open_array(checkpoint, f"weights.{name}"), is_stored=True)
    with contextlib.suppress(InputError):
        stored = (
            StoredModel(config.model) if not config.checkpoint.load and is_at_hand(config.model.init_from) else None
        )
        if origin and stored and stored.fingerprint() == origin["fingerprint"]:
            return sample_of_start(config, stored.reader)
    return None


def _changed(config: Config) -> dict[str, Weight]:
    weights = blueprint_of(config.model, config.tuning).weights
    return {name: it for name, it in weights.items() if it.role != "adapter" and (it.trains or name + A in weights)}


def _sampled(weight: Weight, read: Callable[[Any], np.ndarray]) -> np.ndarray:
    return np.concatenate([read(region).astype(np.float32).ravel() for region in _regions(weight.shape)])


def _regions(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    longest = (*[1] * len(shape), *_BLOCK_SHAPE)[-len(shape) :]
    axes = [(size, min(size, most)) for size, most in zip(shape, longest, strict=True)]
    for block in range(_BLOCKS):
        spans = (((size - length + 1) * (2 * block + 1) // (2 * _BLOCKS), length) for size, length in axes)
        yield tuple(slice(start, start + length) for start, length in spans)
