"""A whole model: an embedding, groups of layers, a final norm and a head, which run in that order."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
from flax import nnx

from jaxtrain.errors import InputError
from jaxtrain.model.weights import Sizes, weight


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
        _check_adds_nothing("the Decoder", self, Decoder, ("embed", "final_norm", "head", "groups"), _IN_A_LAYER)
        _check_adds_nothing("embed", self.embed, Embedding, ("scale", "weight"), _BEFORE_THE_LAYERS)
        _check_adds_nothing("head", self.head, Head, ("soft_cap", "weight"), _AFTER_THE_LAYERS)
        _check_is_module("final_norm", self.final_norm, "(x)")
        _check_tables(self, modules)
        for name, module in modules.items():
            _check_weights(name, module, is_layer=name in layers)
        return modules


_IN_A_LAYER = "jaxtrain runs the parts in order by itself, so put that work in a layer."
_BEFORE_THE_LAYERS = (
    "jaxtrain looks the rows up by itself, in a table that it splits over the devices. Use `Embedding(sizes, scale=)`, "
    "or put that work in a first group of one layer."
)
_AFTER_THE_LAYERS = (
    "jaxtrain makes the logits by itself, inside the loss. Use `Head(sizes, soft_cap=)`, or put that work in "
    "`final_norm`, whose result is multiplied by the table: scaling that scales the logits."
)


def _check_adds_nothing(name: str, part: Any, kind: type, known: Collection[str], remedy: str) -> None:
    """Only the `known` attributes of these classes are read, and none is ever called."""
    if not isinstance(part, kind):
        raise InputError(
            f"{name} is of the class {type(part).__name__}, and must be jaxtrain's {kind.__name__}. {remedy}"
        )
    if callable(part):
        code = getattr(part.__call__, "__code__", None)
        place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        raise InputError(f"{type(part).__name__}.__call__{place} would never be called. {remedy}")
    for attribute in sorted(set(dir(part)) - set(dir(kind)) - set(known)):
        value = getattr(part, attribute)
        is_helper = attribute.startswith("_") or (callable(value) and attribute not in vars(part))
        if isinstance(value, nnx.Variable | nnx.Module) or not is_helper:
            raise InputError(f"{name} has the attribute `{attribute}`, which would never be used. {remedy}")


def _check_is_module(name: str, module: Any, arguments: str) -> None:
    if not isinstance(module, nnx.Module):
        raise InputError(
            f"{name} is of the class {type(module).__name__}, and must be one nnx.Module, called as {name}{arguments}."
        )


def _check_is_group(name: str, layers: Any) -> None:
    remedy = f"Besides embed, final_norm and head, a Decoder takes only groups, as in {name}=Layers(layer, 1)."
    _check_adds_nothing(name, layers, Layers, ("layer", "count"), remedy)
    _check_is_module(f"{name}.layer", layers.layer, "(x, ops)")


def _check_tables(decoder: Decoder, modules: dict[str, nnx.Module]) -> None:
    for name, number in (("embed", decoder.embed.scale), ("head", decoder.head.soft_cap)):
        if isinstance(number, nnx.Variable | jax.Array) or (name == "head" and number is not None and not number > 0):
            needs = "its scale must be a plain number" if name == "embed" else "its soft_cap must be None or above 0"
            raise InputError(f"{name}: {needs}.")
        if (table := getattr(modules[name], "weight", None)) is None and name == "head":
            continue
        if getattr(getattr(table, "declared", None), "axes", None) != ("vocab", "hidden"):
            raise InputError(f'{name}.weight must be declared as weight(sizes, "vocab hidden", "embedding").')
        for other, module in modules.items():
            if other != name and any(node is table for _, node in nnx.iter_graph(module)):
                raise InputError(
                    f"{other} holds the table of {name}, and would get a copy that trains by itself. "
                    "Only the head can share it: leave both as they are, and set model.tied=true."
                )


def _check_weights(part: str, module: nnx.Module, is_layer: bool) -> None:
    for path, node in nnx.iter_graph(module):
        if not (isinstance(node, nnx.Variable) and (declared := getattr(node, "declared", None))):
            continue
        name = ".".join(map(str, (part, *path)))
        if not isinstance(node.get_value(), jax.ShapeDtypeStruct):
            raise InputError(
                f"{name} is given a value after `weight` declared it, which would not be used. Set its start with "
                "`mean` and `std`, or make it a plain `nnx.Param(value)`."
            )
        if declared.steer and not is_layer:
            raise InputError(f"{name} has a `steer`, which would never be called: only layers have reports.")
        if taken := {"layer", *(() if part in ("embed", "head") else ["vocab"])}.intersection(declared.axes):
            raise InputError(
                f"{name} has the axis {min(taken)}, which jaxtrain splits over `pp` for its own use. "
                "Give it another name, with `sizes.where`."
            )
