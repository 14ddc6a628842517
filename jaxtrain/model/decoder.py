"""A whole model: an embedding, groups of layers, a final norm and a head, which run in that order."""

import dataclasses
from typing import Any

from flax import nnx

from jaxtrain.model import ignored
from jaxtrain.model.weights import Sizes, weight

_IN_A_LAYER = "jaxtrain runs the parts in order by itself, so put that work in a layer."
_BEFORE_THE_LAYERS = (
    "jaxtrain looks the rows up by itself, in a table that it splits over the devices. Use `Embedding(sizes, scale=)`, "
    "or put that work in a first group of one layer."
)
_AFTER_THE_LAYERS = (
    "jaxtrain makes the logits by itself, inside the loss. Use `Head(sizes, soft_cap=)`, or put that work in "
    "`final_norm`, whose result is multiplied by the table: scaling that scales the logits."
)


class Embedding(nnx.Module):
    """A token's row of the table, times `scale`."""

    def __init__(self, sizes: Sizes, scale: float = 1.0) -> None:
        self.scale = scale
        self.weight = weight(sizes, "vocab hidden", "embedding")


class Head(nnx.Module):
    """The logits, bounded by a tanh if there is a `soft_cap`. With `model.tied`, it uses the embedding's table."""

    def __init__(self, sizes: Sizes, soft_cap: float | None = None) -> None:
        self.soft_cap = soft_cap
        self.weight = None if sizes.model.tied else weight(sizes, "vocab hidden", "embedding")


@dataclasses.dataclass(frozen=True)
class Layers:
    """`count` layers like `layer`, each with weights of its own. It is called as `layer(x, operations)`."""

    layer: nnx.Module
    count: int


class Decoder:
    """Each further argument is a group of layers, and its name starts the names of their weights."""

    def __init__(self, *, embed: Embedding, final_norm: nnx.Module, head: Head, **groups: Layers) -> None:
        self.embed, self.final_norm, self.head = embed, final_norm, head
        for name, layers in groups.items():
            _check_is_group(name, layers)
        self.groups = {name: layers for name, layers in groups.items() if layers.count}

    @property
    def modules(self) -> dict[str, nnx.Module]:
        """By name, once it is sure that jaxtrain would use all that they define."""
        layers = {name: layers.layer for name, layers in self.groups.items()}
        modules = {"embed": self.embed, **layers, "final_norm": self.final_norm, "head": self.head}
        ignored.check_adds_nothing("the Decoder", self, Decoder, ("embed", "final_norm", "head", "groups"), _IN_A_LAYER)
        ignored.check_adds_nothing("embed", self.embed, Embedding, ("scale", "weight"), _BEFORE_THE_LAYERS)
        ignored.check_adds_nothing("head", self.head, Head, ("soft_cap", "weight"), _AFTER_THE_LAYERS)
        ignored.check_is_module("final_norm", self.final_norm, "(x)")
        ignored.check_tables(modules)
        for name, module in modules.items():
            ignored.check_weights(name, module, is_layer=name in layers)
        return modules


def _check_is_group(name: str, layers: Any) -> None:
    remedy = f"Besides embed, final_norm and head, a Decoder takes only groups, as in {name}=Layers(layer, 1)."
    ignored.check_adds_nothing(name, layers, Layers, ("layer", "count"), remedy)
    ignored.check_is_module(f"{name}.layer", layers.layer, "(x, ops)")
