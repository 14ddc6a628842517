"""What the head weighs beside the layers, for a pipeline whose last stage owns it."""

import functools

from jaxtrain.model.blueprint import Blueprint

# Of a layer in FP8. The head stays in bf16.
FP8_SPEED_UP = 1.3


@functools.lru_cache(maxsize=64)
def layers_like_the_head(blueprint: Blueprint, precision: str) -> int:
    """How many layers take about as long, by the weights that a token is multiplied by."""
    model, groups = blueprint.model, blueprint.layers_by_group
    stacked = (it for it in blueprint.weights.values() if it.group in groups and it.low_precision)
    used = sum(it.size * (model.top_k / model.experts if it.role == "expert" else 1) for it in stacked)
    head = (1 + model.predictors) * model.vocab * model.hidden
    return round(head * model.depth / max(used, 1) * (FP8_SPEED_UP if precision == "fp8" else 1))
