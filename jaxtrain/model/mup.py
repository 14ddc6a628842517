"""muP (Yang et al., arXiv:2203.03466), in the form of its table 3: only initial values and rates follow the width.

The forward pass is untouched, so any family takes it, and an export needs no change.
"""

import dataclasses

from jaxtrain.errors import InputError
from jaxtrain.model import predictors
from jaxtrain.model.weights import Weight

# The norms whose output the head's table multiplies.
_LAST_NORMS = ("final_norm", f"{predictors.GROUP}.out_norm")


def scaled_for_width(weights: dict[str, Weight], width: float, embedding_gain: float) -> dict[str, Weight]:
    """`width` is over the base width. `embedding_gain` is how far the embedding's own multiplier has grown with it."""
    is_tied = "head" not in weights
    if is_tied and getattr(weights.get("final_norm"), "role", None) != "norm":
        raise InputError(
            "with a tied head, muP scales the logits through the weight of `final_norm`, and this model's has none. "
            "model.tied=false would work."
        )

    def scaled(name: str, weight: Weight) -> Weight:
        if name == "embed":
            return _scaled(weight, 1 / embedding_gain, 1 / embedding_gain)
        if name == "head" or weight.role == "router":
            return _scaled(weight, 1 / width, 1 / width)
        if weight.role in ("matrix", "expert"):
            return _scaled(weight, width**-0.5, 1 / width)
        if is_tied and name.removesuffix(".bias") in _LAST_NORMS:
            # The table keeps the embedding's scale, so the norm before it takes the head's factor. A scale starts at 1.
            factor = embedding_gain / width
            return dataclasses.replace(weight, mean=weight.mean - (1 - factor) * (weight.role == "norm"), rate=factor)
        return weight

    return {name: scaled(name, weight) for name, weight in weights.items()}


def _scaled(weight: Weight, std: float, rate: float) -> Weight:
    return dataclasses.replace(weight, std=weight.std if weight.has_own_std else weight.std * std, rate=rate)
