"""What the rest of jaxtrain knows of a model: its weights, and its modules with the values taken out.

It is found by building the family's modules abstractly, which allocates nothing and touches no device.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.model import mup, predictors
from jaxtrain.model.adapted import A, Adapted, B
from jaxtrain.model.decoder import Decoder, Stream, Zeros
from jaxtrain.model.token_rows import ROWS
from jaxtrain.model.weights import Sizes, Weight
from jaxtrain.settings.model import ModelConfig
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.sources import blaming_own_code

Build = Callable[[Sizes], Decoder]


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """A module without its values."""

    part: str
    """What the `Decoder` calls it."""
    own_names: tuple[str, ...]
    graph: nnx.GraphDef
    structure: Any
    adapted: tuple[str, ...] = ()
    """Those of its weights that have an adapter."""
    adapter_scale: float = 1.0
    final_norm: "Template | None" = None
    """Only the predictors' has it, and so also those weights from outside the layers."""

    @property
    def names(self) -> tuple[str, ...]:
        adapters = tuple(name + side for name in self.adapted for side in (A, B))
        return self.own_names + adapters + (self.final_norm.names if self.final_norm else ())

    def bind(self, weights: Mapping[str, Array]) -> Any:
        """The module around these values, which may be one device's shards."""
        values = [
            Adapted(weights[name], weights[name + A], weights[name + B], self.adapter_scale)
            if name in self.adapted
            else weights[name]
            for name in self.own_names
        ]
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, values))

    def run(self, weights: Mapping[str, Any], *arguments: Any) -> Any:
        module = self.bind(weights)
        if not callable(module):
            raise InputError(f"`{self.part}` is of the class {type(module).__name__}, which needs a `__call__` method.")
        before = _values_of(module)
        result = module(*arguments)
        for name, value in _values_of(module).items():
            if before.get(name) is not value:
                raise InputError(
                    f"{self.part}.{name} is set while the model runs, and the new value would be lost. Only the "
                    "optimizer changes a weight. Use `ops.report` to log a value."
                )
        return result


def _values_of(module: nnx.Module) -> dict[str, Any]:
    variables = nnx.to_flat_state(nnx.state(module, nnx.Variable))
    return {".".join(map(str, path)): next(iter(jax.tree.leaves(variable)), None) for path, variable in variables}


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The layers of one kind."""

    name: str
    layers: tuple[int, ...]
    """Their numbers in the model, in order."""
    layer: Template

    def run(self, weights: Mapping[str, Any], stream: Stream, ops: Any) -> Stream:
        if self.layer.final_norm:
            predictor = functools.partial(self.layer.run, weights)
            return predictors.predict(predictor, functools.partial(self.layer.final_norm.run, weights), stream, ops)
        if isinstance(stream, predictors.Queued):
            return stream._replace(x=self.layer.run(weights, stream.x, ops))
        return self.layer.run(weights, stream, ops)


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    model: ModelConfig
    weights: dict[str, Weight]
    """In the order in which the family declares them."""
    groups: tuple[Group, ...]
    """Those that run, in the order of their first layers."""
    outer: dict[str, Template]
    """The modules outside the layers: `embed`, `final_norm` and `head`."""
    enter: Callable[[Stream, Zeros], Stream] | None
    embedding: str
    """The name of the embedding's table, and then that of the head's, which may be the same."""
    head: str
    logit_cap: float | None
    trained_tokens: Sequence[int] = ()
    """The ids whose rows train while their tables are frozen, in order."""

    @property
    def layers_by_group(self) -> dict[str, tuple[int, ...]]:
        return {group.name: group.layers for group in self.groups}

    @property
    def carried(self) -> list[str]:
        """The weights of predictors that do not run."""
        return [name for name, it in self.weights.items() if it.group and it.group not in self.layers_by_group]

    def layers_of(self, group: str) -> Sequence[int]:
        """Their numbers in the model, whether they run or not."""
        return self.layers_by_group.get(group) or range(self.model.layers, self.model.layers + self.model.mtp_layers)

    def is_of_predictors(self, name: str) -> bool:
        return bool(self.model.mtp_layers) and self.weights[name].group == predictors.GROUP

    @property
    def look_ups(self) -> dict[str, tuple[str, int]]:
        """By the name of its rows, each table with each distance ahead at which it looks tokens up."""
        depths = range(1 + self.model.predictors)
        return {predictors.ahead(table, depth): (table, depth) for depth in depths for table in self.tables}

    @property
    def is_tied(self) -> bool:
        return self.head in self.tables

    @property
    def tables(self) -> list[str]:
        """Those in which the embedding looks tokens up."""
        return [name for name in self.outer["embed"].names if "vocab" in self.weights[name].axes]

    def dense_names(self, *modules: str) -> list[str]:
        """The weights of those outer modules, but for their tables."""
        return [name for it in modules for name in self.outer[it].names if "vocab" not in self.weights[name].axes]

    def trained_part(self, table: str) -> str | None:
        """The name of the weight that gets a table's gradient: its own, that of its trained rows, or none."""
        return next((name for name in (table, table + ROWS) if name in self.trained), None)

    @property
    def embedding_trains(self) -> bool:
        return any(map(self.trained_part, self.outer["embed"].names))

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights.values() if weight.role not in ("balance_bias", "adapter"))

    @property
    def trained(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.weights.items() if weight.trains}

    @property
    def changing(self) -> dict[str, Weight]:
        """By their gradient, or by steering."""
        return {name: weight for name, weight in self.weights.items() if weight.trains or weight.steer}


def draw_up(build: Build, model: ModelConfig) -> Blueprint:
    found = []
    with running_own_code(), blaming_own_code(f"building model.family={model.family}"):
        jax.eval_shape(lambda: found.append(_describe(build, model, build(Sizes(model, nnx.Rngs(0))))))
    return found[0]


def _describe(build: Build, model: ModelConfig, decoder: Decoder) -> Blueprint:
    if not isinstance(decoder, Decoder):
        raise InputError(f"model.family={model.family}: its build function must return a Decoder.")
    numbers = decoder.layers_by_group(model.layers)
    counts = {name: len(layers) for name, layers in numbers.items()}
    counts |= {predictors.GROUP: model.mtp_layers} if model.mtp_layers else {}
    weights: dict[str, Weight] = {}
    templates = {}
    for part, module in _modules(Sizes(model, nnx.Rngs(0)), decoder).items():
        graph, state = nnx.split(module)
        variables = nnx.to_flat_state(state)
        names = tuple(_name(part, path) for path, _ in variables)
        templates[part] = Template(part, names, graph, jax.tree.structure(state))
        for path, variable in sorted(variables, key=lambda entry: list(_places(module, entry[0]))):
            draw = functools.partial(_own_initial_value, build, model, part, path)
            weight = getattr(variable, "declared", None) or _undeclared(_name(part, path), variable, draw)
            if part in counts:
                shape, axes = (counts[part], *weight.shape), ("layer", *weight.axes)
                weight = dataclasses.replace(weight, shape=shape, axes=axes, group=part)
                if part not in numbers and not model.mtp_weight:
                    weight = dataclasses.replace(weight, trains=False, steer=None)
            weights[_name(part, path)] = weight
    groups = tuple(Group(name, layers, templates.pop(name)) for name, layers in numbers.items())
    if model.mtp_layers:
        if large := [name for name in templates["final_norm"].names if weights[name].low_precision]:
            raise InputError(
                f"multi-token prediction cannot share the matrix {large[0]}. model.mtp_layers=0 would work."
            )
        layer = dataclasses.replace(templates.pop(predictors.GROUP), final_norm=templates["final_norm"])
        groups += (Group(predictors.GROUP, tuple(range(model.layers, model.depth)), layer),) * bool(model.predictors)
    if base := model.mup_base_hidden:
        # Gemma's multiplier of the embedding, for one, follows the width.
        narrow = build(Sizes(model.model_copy(update={"hidden": base}), nnx.Rngs(0)))
        weights = mup.scaled_for_width(weights, model.mup_width, decoder.embed.scale / narrow.embed.scale)
    head = "head" if "head" in weights else "embed"
    return Blueprint(model, weights, groups, templates, decoder.enter, "embed", head, decoder.head.soft_cap)


def _modules(sizes: Sizes, decoder: Decoder) -> dict[str, nnx.Module]:
    modules, model = decoder.modules, sizes.model
    if not model.mtp_layers:
        return modules
    if predictors.GROUP in modules:
        raise InputError(f"the group `{predictors.GROUP}` is that of model.mtp_layers. Give yours another name.")
    last = next(name for name, its in decoder.layers_by_group(model.layers).items() if model.layers - 1 in its)
    block = decoder.mtp_block or modules[last]
    return modules | {predictors.GROUP: predictors.Predictor(sizes, block, decoder.final_norm)}


def _name(part: str, path: Sequence[Any]) -> str:
    """The attributes that lead to a weight. One that is called `weight` takes the name of its module."""
    name = ".".join(map(str, (part, *path))).removesuffix(".weight")
    return name.replace(".block.", ".", 1) if name.startswith(f"{predictors.GROUP}.block.") else name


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
    sizes = Sizes(model, nnx.Rngs(key))
    module = _modules(sizes, build(sizes))[part]
    return dict(nnx.to_flat_state(nnx.state(module)))[tuple(path)][...].astype(jnp.float32)
