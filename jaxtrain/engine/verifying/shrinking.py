"""Makes a model smaller until it fits, on the same mesh and with every kind of layer that it had."""

from collections.abc import Callable
from typing import Any

from jaxtrain.config import Config, check_layout
from jaxtrain.data import tokenizer_spec
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.traced.attention_uses import attention_uses

# The vocabulary and the rows' length stay, so that the data does too.
COUNTS = ("experts", "kv_heads", "heads")
WIDTHS = (*COUNTS, "hidden")
NARROWEST = 32
# Enough to fill a pipeline and to keep it full.
MICRO_BATCHES_PER_STAGE = 2


def shrunk(config: Config, fullness: Callable[[Config], float]) -> Config:
    """`fullness` is the share of memory that a config needs. The result is the smallest tried, if none fits."""
    if fullness(config) <= 1:
        return config
    config = _with_fewest_layers(_with_a_short_step(config))
    while fullness(config) > 1 and (narrower := _halved(config)) != config:
        config = narrower
    return config


def _with_a_short_step(config: Config) -> Config:
    """One device has to run the whole batch too."""
    enough = MICRO_BATCHES_PER_STAGE * config.mesh.pp * config.mesh.batch_ranks
    train = {"global_batch": min(config.train.global_batch, enough), "micro_batch": 1}
    data: dict[str, Any] = {"phases": ()} | ({"tokenizer": tokenizer_spec(config)} if config.model.init_from else {})
    return config.replace(model={"init_from": None}, train=train, data=data)


def _with_fewest_layers(config: Config) -> Config:
    # Such as `global_layers`.
    lists = {
        key: value for key, value in config.model if key.endswith("_layers") and isinstance(value, tuple) and value
    }
    train = {"recompute_layers": 1} if config.train.recompute_layers else {}
    for count in range(config.mesh.pp * config.chunks, config.model.layers):
        kept = {key: tuple(layer for layer in layers if layer < count) for key, layers in lists.items()}
        fewer = _if_alike(config, {"layers": count, **kept}, train) if all(kept.values()) else None
        if fewer and _windows(fewer) == _windows(config):
            return fewer
    return config


def _halved(config: Config) -> Config:
    """Every width that can be. Key/value heads go first, since they must divide the heads."""
    for key in (*WIDTHS, *(key for key, _ in config.model if key.endswith("mlp"))):
        value, least = getattr(config.model, key) or 0, 1 if key in COUNTS else NARROWEST
        # Half of a multiple of the mesh may not be one, when a third is.
        sizes = (value // divisor for divisor in (2, 3, 5, 7) if value % divisor == 0 and value // divisor >= least)
        config = next(filter(None, (_if_alike(config, {key: size}, {}) for size in sizes)), config)
    return config


def _if_alike(config: Config, model: dict[str, Any], train: dict[str, Any]) -> Config | None:
    """The changed config, if it is valid, suits the mesh and has weights of the same names."""
    try:
        changed = config.replace(model=model, train=train)
        check_layout(changed)
        return (
            changed if blueprint_of(changed.model).weights.keys() == blueprint_of(config.model).weights.keys() else None
        )
    except (InputError, ValueError):
        return None


def _windows(config: Config) -> list[set[int]]:
    return [set(use.windows) for use in attention_uses(config.model, "fp32", False, 1, config.data.seq_len)]
