"""A whole model: an embedding, groups of layers, a final norm and a head, which run in that order."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.model import ignored
from jaxtrain.model.operations import Lookup
from jaxtrain.model.weights import Sizes, weight

Stream = Any
"""What a layer takes and returns: an array, or any pytree of arrays, each of them [rows, tokens, ...]."""
Zeros = Callable[[str, int], Array]
_PARTS = "embed", "enter", "mtp_block", "groups", "final_norm", "head"


class Embedding(nnx.Module):
    """A token's row of the table, times `scale`. A subclass may add weights, and further tables."""

    def __init__(self, sizes: Sizes, scale: float = 1.0) -> None:
        self.scale = scale
        self.weight = weight(sizes, "vocab hidden", "embedding")

    def __call__(self, ops: Lookup) -> Stream:
        x_bsd = ops.look_up(self.weight)
        return x_bsd if self.scale == 1 else x_bsd * self.scale


class Head(nnx.Module):
    """The logits, bounded by a tanh if there is a `soft_cap`. With `model.tied`, it uses the embedding's table."""

    def __init__(self, sizes: Sizes, soft_cap: float | None = None) -> None:
        self.soft_cap = soft_cap
        self.weight = None if sizes.model.tied else weight(sizes, "vocab hidden", "embedding")

    def __call__(self, x_bsd: Array) -> Array:
        """What is multiplied by the table. jaxtrain does that inside the loss, and never holds all the logits."""
        return x_bsd


@dataclasses.dataclass(frozen=True)
class Layers:
    """`count` layers like `layer`, each with weights of its own. It is called as `layer(stream, operations)`."""

    layer: nnx.Module
    count: int
    at: Sequence[int] | None = None
    """Their numbers in the model, from 0. By default, the first that no other group has taken."""

    @classmethod
    def by_kind(cls, kinds: Sequence[str], make: Callable[[str], nnx.Module]) -> dict[str, Any]:
        """The groups of a `Decoder`, from the name of each layer's group. `make` gives a layer for such a name."""
        places = {kind: [layer for layer, its in enumerate(kinds) if its == kind] for kind in dict.fromkeys(kinds)}
        return {kind: cls(make(kind), len(at), at) for kind, at in places.items()}


class Decoder:
    """Each further argument is a group of layers, and its name starts the names of their weights.

    `enter(embedded, zeros)` makes the first layer's stream, and `final_norm` folds the last one's into one array.
    `zeros(axis, size)` is a further value of that width, split as that axis is. `mtp_block` is the block of
    multi-token prediction; by default, one like the last layer.
    """

    def __init__(
        self,
        *,
        embed: Embedding,
        final_norm: nnx.Module,
        head: Head,
        enter: Callable[[Stream, Zeros], Stream] | None = None,
        mtp_block: nnx.Module | None = None,
        **groups: Layers,
    ) -> None:
        self.embed, self.final_norm, self.head, self.enter = embed, final_norm, head, enter
        self.mtp_block = mtp_block
        for name, layers in groups.items():
            remedy = f"Besides embed, enter, final_norm and head, a Decoder takes only groups: {name}=Layers(layer, 1)."
            ignored.check_adds_nothing(name, layers, Layers, ("layer", "count", "at"), remedy)
            ignored.check_is_module(f"{name}.layer", layers.layer, "(x, ops)")
        self.groups = {name: layers for name, layers in groups.items() if layers.count or layers.at}

    @property
    def modules(self) -> dict[str, nnx.Module]:
        """By name, once it is sure that jaxtrain would use all that they define."""
        layers = {name: layers.layer for name, layers in self.groups.items()}
        modules = {"embed": self.embed, **layers, "final_norm": self.final_norm, "head": self.head}
        remedy = "jaxtrain runs the parts in order by itself, so put that work in one of them."
        ignored.check_adds_nothing("the Decoder", self, Decoder, _PARTS, remedy)
        ignored.check_is_used("embed", self.embed, Embedding, ("scale", "weight"), "ops")
        ignored.check_is_used("head", self.head, Head, ("soft_cap", "weight"), "x")
        ignored.check_is_module("final_norm", self.final_norm, "(x)")
        ignored.check_tables(modules)
        for name, module in modules.items():
            ignored.check_weights(name, module, is_layer=name in layers)
        return modules

    def layers_by_group(self, total: int) -> dict[str, tuple[int, ...]]:
        """In the order of their first layers."""
        counts = [layers.count for layers in self.groups.values()]
        if sum(counts) != total or min(counts) < 0:
            raise InputError(f"the family builds groups of {counts} layers, not model.layers={total}.")
        found = {name: tuple(sorted(map(int, it.at))) for name, it in self.groups.items() if it.at is not None}
        free = list(range(total))
        for name, numbers in found.items():
            if len(numbers) != (count := self.groups[name].count):
                raise InputError(f"{name} has {count} layers, but its `at` lists {len(numbers)}. Give as many.")
            for number in numbers:
                if number not in free:
                    cause = "another layer is there" if 0 <= number < total else f"they run from 0 to {total - 1}"
                    raise InputError(
                        f"{name} cannot have a layer at {number}: {cause}. Give each layer its own number."
                    )
                free.remove(number)
        for name, layers in self.groups.items():
            if name not in found:
                found[name], free = tuple(free[: layers.count]), free[layers.count :]
        return dict(sorted(found.items(), key=lambda entry: entry[1]))
