"""The FLOPs that MFU and HFU count: matmuls only, with no embedding look-up, masked attention or idle expert.

`length` is that of the run's rows, which a layer that mixes tokens outside `ops` is traced on.
"""

import collections
from collections.abc import Iterator

import numpy as np

from jaxtrain.families.registry import blueprint_of
from jaxtrain.model.blueprint import Group
from jaxtrain.parallel.traced.layer_costs import Costs, LayerCosts, PassCosts, trace_costs
from jaxtrain.parallel.traced.stand_ins import AttentionCall
from jaxtrain.settings.lora import Tuning
from jaxtrain.settings.model import ModelConfig


def _groups(model: ModelConfig, length: int | None, tuning: Tuning | None = None) -> Iterator[tuple[Group, LayerCosts]]:
    blueprint = blueprint_of(model, tuning)
    return ((group, trace_costs(blueprint, group, length=length)) for group in blueprint.groups)


def _matmuls(layer: LayerCosts, *passes: PassCosts) -> float:
    return sum(part.flops.per_token + layer.choices * part.flops.per_row for part in passes)


def _needed_matmuls(layer: LayerCosts) -> float:
    return _matmuls(layer, *layer.by_recompute["none"][:3]) - layer.checkpointed_flops


def attention_calls(model: ModelConfig, length: int | None = None) -> list[AttentionCall]:
    return [call for _, layer in _groups(model, length) for call in layer.attention]


def layer_weights_per_token(model: ModelConfig, length: int | None = None) -> float:
    """The entries of all layers' matrices that one token is multiplied by."""
    groups = _groups(model, length)
    return sum(len(group.layers) * _matmuls(it, it.by_recompute["none"].forward) for group, it in groups) / 2


def attention_flops_by_window(model: ModelConfig, length: int | None = None) -> dict[int, float]:
    """Forward, for one query and one key, summed over the layers that have each window."""
    flops: dict[int, float] = collections.defaultdict(float)
    for call in attention_calls(model, length):
        for window in call.windows:
            flops[window] += 2 * call.heads * (call.head_dim + call.value_dim)
    return flops


def keys_in_a_full_row(model: ModelConfig, length: int) -> float:
    """The keys that a query sees on average, over a row of one document and over the layers."""
    flops = attention_flops_by_window(model, length)
    reaches = ((min(window, length), share) for window, share in flops.items())
    return sum(share * (keys - keys * (keys - 1) / (2 * length)) for keys, share in reaches) / (
        sum(flops.values()) or 1
    )


def model_flops_per_token(
    model: ModelConfig, keys_per_query: float, tuning: Tuning | None = None, length: int | None = None
) -> float:
    """Forward and backward. Packed documents see fewer keys than `keys_in_a_full_row`."""
    groups = _groups(model, length, tuning)
    layers = sum(len(group.layers) * _needed_matmuls(it) for group, it in groups)
    attention = 3 * sum(attention_flops_by_window(model, length).values()) * keys_per_query
    blueprint = blueprint_of(model, tuning)
    trained = blueprint.trained_part(blueprint.head)
    outer = [blueprint.weights[name] for name in blueprint.dense_names(*blueprint.outer)]
    layers += sum((4 + 2 * weight.trains) * weight.size for weight in outer if weight.role == "matrix")
    head = 4 * model.vocab * model.hidden + (2 * blueprint.weights[trained].size if trained else 0)
    return layers + attention + (1 + model.predictors) * head


def layer_loads(model: ModelConfig, tuning: Tuning | None, length: int) -> np.ndarray:
    """Each layer's FLOPs over the average layer's. The layers of a group count alike."""
    flops = np.ones(model.depth)
    if len(blueprint_of(model, tuning).groups) > 1:
        for group, layer in _groups(model, length, tuning):
            keys = (np.minimum(call.windows, length / 2).mean() for call in layer.attention)
            a_key = (6 * call.heads * (call.head_dim + call.value_dim) for call in layer.attention)
            flops[list(group.layers)] += _needed_matmuls(layer) + np.dot(list(keys), list(a_key))
    return flops / flops.mean()


def hardware_flops_per_token(
    model: ModelConfig, keys_per_query: float, recompute: str, tuning: Tuning | None = None, length: int | None = None
) -> float:
    """With the matmuls that backward runs again: attention's scores always, and the layers under `full`."""
    again = 0.0
    for group, layer in _groups(model, length, tuning):
        run: Costs = layer.by_recompute[recompute]
        more = _matmuls(layer, *run[:3]) - _needed_matmuls(layer)
        for call in layer.attention:
            width = call.head_dim + run.backward.attention_forward * (call.head_dim + call.value_dim)
            more += 2 * call.heads * width * keys_per_query
        again += len(group.layers) * more
    return model_flops_per_token(model, keys_per_query, tuning, length) + again
