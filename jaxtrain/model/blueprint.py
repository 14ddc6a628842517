"""What the rest of jaxtrain knows of a model: its weights, and its modules with the values taken out.

It is found by building the family's modules abstractly, which allocates nothing and touches no device.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.model.adapted import A, Adapted, B
from jaxtrain.model.decoder import Decoder
from jaxtrain.model.token_rows import ROWS
from jaxtrain.model.weights import Sizes, Weight
from jaxtrain.settings.model import ModelConfig
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.sources import blaming_own_code

Build = Callable[[Sizes], Decoder]


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """A module without its values."""

    own_names: tuple[str, ...]
    graph: nnx.GraphDef
    structure: Any
    adapted: tuple[str, ...] = ()
    """Those of its weights that have an adapter."""
    adapter_scale: float = 1.0

    @property
    def names(self) -> tuple[str, ...]:
        return self.own_names + tuple(name + side for name in self.adapted for side in (A, B))

    def bind(self, weights: Mapping[str, Array]) -> Any:
        """The module around these values, which may be one device's shards."""
        values = [
            Adapted(weights[name], weights[name + A], weights[name + B], self.adapter_scale)
            if name in self.adapted
            else weights[name]
            for name in self.own_names
        ]
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, values))


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Consecutive layers of one kind."""

    name: str
    layers: range
    layer: Template


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    model: ModelConfig
    weights: dict[str, Weight]
    """In the order in which the family declares them."""
    groups: tuple[Group, ...]
    final_norm: Template
    embedding: str
    """The name of the embedding's table, and then that of the head's, which may be the same."""
    head: str
    embedding_scale: float
    logit_cap: float | None
    trained_tokens: Sequence[int] = ()
    """The ids whose rows train while their tables are frozen, in order."""

    def trained_part(self, table: str) -> str | None:
        """The name of the weight that gets a table's gradient: its own, that of its trained rows, or none."""
        return next((name for name in (table, table + ROWS) if name in self.trained), None)

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights.values() if weight.role not in ("balance_bias", "adapter"))

    @property
    def trained(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.weights.items() if weight.trains}


def draw_up(build: Build, model: ModelConfig) -> Blueprint:
    found = []
    with running_own_code(), blaming_own_code(f"building model.family={model.family}"):
        jax.eval_shape(lambda: found.append(_describe(build, model, build(Sizes(model, nnx.Rngs(0))))))
    return found[0]


def _describe(build: Build, model: ModelConfig, decoder: Decoder) -> Blueprint:
    if not isinstance(decoder, Decoder):
        raise InputError(f"model.family={model.family}: its build function must return a Decoder.")
    counts = [layers.count for layers in decoder.groups.values()]
    if sum(counts) != model.layers or min(counts) < 0:
        raise InputError(
            f"model.family={model.family} builds groups of {counts} layers, not model.layers={model.layers}."
        )
    weights: dict[str, Weight] = {}
    templates = {}
    for part, module in decoder.modules.items():
        graph, state = nnx.split(module)
        variables = nnx.to_flat_state(state)
        names = tuple(_name(part, path) for path, _ in variables)
        templates[part] = Template(names, graph, jax.tree.structure(state))
        for path, variable in sorted(variables, key=lambda entry: list(_places(module, entry[0]))):
            draw = functools.partial(_own_initial_value, build, model, part, path)
            weight = getattr(variable, "declared", None) or _undeclared(_name(part, path), variable, draw)
            if layers := decoder.groups.get(part):
                shape, axes = (layers.count, *weight.shape), ("layer", *weight.axes)
                weight = dataclasses.replace(weight, shape=shape, axes=axes, group=part)
            weights[_name(part, path)] = weight
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    groups = tuple(Group(name, range(*span), templates[name]) for name, span in zip(decoder.groups, edges, strict=True))
    first, *_, final_norm, last = templates.values()
    tables = first.names + last.names
    return Blueprint(
        model, weights, groups, final_norm, tables[0], tables[-1], decoder.embed.scale, decoder.head.soft_cap
    )


def _name(part: str, path: Sequence[Any]) -> str:
    """The attributes that lead to a weight. One that is called `weight` takes the name of its module."""
    return ".".join(map(str, (part, *path))).removesuffix(".weight")


def _places(module: Any, path: Sequence[Any]) -> Iterator[int]:
    """For sorting by declaration: how early each attribute on the path was set."""
    for key in map(str, path):
        yield list(vars(module)).index(key)
        module = vars(module)[key]


def _undeclared(name: str, variable: nnx.Variable, draw: Callable[[Array], Array]) -> Weight:
    """A stock Flax module's weight. Its axes have no meaning to `tp` and `ep`, so only ZeRO splits it."""
    if not isinstance(variable, nnx.Param):
        raise InputError(
            f"{name} is a {type(variable).__name__}, which would change as the model runs, and so with the layout. "
            "A family's modules may hold only parameters: no dropout and no running statistics."
        )
    shape = tuple(variable.shape)
    return Weight(
        shape, tuple(f"axis{n}" for n in range(len(shape))), "matrix" if len(shape) > 1 else "bias", draw=draw
    )


def _own_initial_value(build: Build, model: ModelConfig, part: str, path: Sequence[Any], key: Array) -> Array:
    module = build(Sizes(model, nnx.Rngs(key))).modules[part]
    return dict(nnx.to_flat_state(nnx.state(module)))[tuple(path)][...].astype(jnp.float32)
