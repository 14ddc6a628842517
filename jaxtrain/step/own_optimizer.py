"""Runs a user's Optax optimizer so that it gives what it would on one device.

On the mesh a weight is padded, and its layers may be out of order. An elementwise optimizer cannot tell, so it runs on
the arrays as they lie. Any other is given each array in its one-device form, and the compiler moves the data.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from jaxtrain.errors import InputError
from jaxtrain.model.weights import Weights
from jaxtrain.parallel.placement import Placement
from jaxtrain.settings.training import OptimizerConfig
from jaxtrain.step import inspection
from jaxtrain.step.losses import first_line
from jaxtrain.step.optimizer import WeightShapes, mirrored_weight
from jaxtrain.tracing.equations import inputs_of, needed_equations

MakeOptimizer = Callable[[Any], optax.GradientTransformation]
"""From the learning rate, which is traced, to an Optax transformation."""

BUILT_IN_KEYS = ("name", "b1", "b2", "eps", "weight_decay", "no_decay", "lr_scales", "moments")
_EXAMPLE = "optimizer=lambda lr: optax.lion(lr) would work."
_LEARNING_RATE = jax.ShapeDtypeStruct((), jnp.float32)


class OwnOptimizer:
    """`shapes` are the one-device shapes of the weights that train."""

    def __init__(
        self, make: MakeOptimizer, settings: OptimizerConfig, placement: Placement, shapes: WeightShapes
    ) -> None:
        _check_arguments(make, settings)
        if placement.layout.config.model.mup_width != 1:
            raise InputError(
                "muP's rates are those for the built-in AdamW and Muon, and another optimizer needs others. Leave "
                "optimizer= out, or set model.mup_base_hidden=null."
            )
        self._make, self._peak_lr, self._placement, self._shapes = make, settings.lr, placement, shapes
        try:
            first = jax.eval_shape(self._first_state, shapes)
            # Some optimizers widen a leaf in their first update. A compiled step needs it wide from the start.
            _, self.state_shapes = jax.eval_shape(self._plain_update, shapes, first, shapes, _LEARNING_RATE)
            traced, results = self._trace_update(shapes, self.state_shapes)
        except Exception as error:
            raise InputError(
                f"optimizer cannot be run: {first_line(error)}. It is made from a traced learning rate, and its update "
                f"gets the gradients, its state and the weights, but nothing more, such as the loss. {_EXAMPLE}"
            ) from error
        before, after = (shapes, first), results
        if _described(before, "shape") != _described(after, "shape") or (
            _described(self.state_shapes, "dtype") != _described(results[1], "dtype")
        ):
            raise InputError(
                f"optimizer must give one update for each weight, and keep the shape of its state. {_EXAMPLE}"
            )
        self._check_follows_schedule(traced.jaxpr, settings)
        self.fingerprint = inspection.fingerprint(traced)
        self.is_elementwise = self._ignores_shapes(traced)
        devices = placement.mesh.devices
        # Collectives that the compiler puts in a loop could run out of order on the CPU: see `parallel.ordering`.
        on_cpus = devices.size > 1 and devices.flat[0].platform == "cpu"
        self._runs_whole = on_cpus and inspection.has_control_flow(traced.jaxpr)

    def init(self, weights: Weights) -> optax.OptState:
        return self._run(self._plain_init, (weights,), (self._shapes,), self.state_shapes)

    def update(
        self, gradients: Weights, state: optax.OptState, weights: Weights, lr: Array
    ) -> tuple[Weights, optax.OptState]:
        """What to add to the weights, and the next state."""
        given = (self._shapes, self.state_shapes, self._shapes, _LEARNING_RATE)
        return self._run(self._plain_update, (gradients, state, weights, lr), given, given[:2])

    def describe_state(self) -> dict[str, str]:
        """For each leaf, the classes that hold it, its type and its shape: enough to tell Lion's `mu` from Adam's."""

        def describe(node: Any, key: str, classes: str) -> dict[str, str]:
            if isinstance(node, jax.ShapeDtypeStruct):
                return {key: f"{classes}{node.dtype}{list(node.shape)}"}
            if not jax.tree.leaves(node):
                return {}
            if type(node) not in (dict, list, tuple):
                classes += f"{type(node).__name__} "
            found: dict[str, str] = {}
            for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
                found |= describe(child, f"{key}.{jax.tree_util.keystr(path, simple=True)}", classes)
            return found

        return describe(self.state_shapes, "optimizer", "")

    def _check_follows_schedule(self, update: Any, settings: OptimizerConfig) -> None:
        if _reads_last_argument(update):
            return
        init = jax.make_jaxpr(lambda weights, lr: self._make(lr).init(weights))(self._shapes, _LEARNING_RATE)
        if not _reads_last_argument(init.jaxpr):
            raise InputError(
                "optimizer does not use the learning rate that it is given, so optimizer.lr would have no effect. "
                + _EXAMPLE
            )
        if settings.schedule != "constant" or settings.warmup_steps != 0:
            raise InputError(
                "optimizer keeps its first learning rate, so the schedule would have no effect. "
                "optimizer.schedule=constant optimizer.warmup_steps=0 would work; or give optax.inject_hyperparams "
                "`lambda step: lr` in place of `lr`."
            )

    def _first_state(self, weights: Weights) -> optax.OptState:
        return self._make(jnp.float32(self._peak_lr)).init(weights)

    def _plain_init(self, weights: Weights) -> optax.OptState:
        def settled(leaf: Any, like: jax.ShapeDtypeStruct) -> Array:
            return leaf if getattr(leaf, "dtype", None) == like.dtype else jnp.asarray(leaf, like.dtype)

        return jax.tree.map(settled, self._first_state(weights), self.state_shapes)

    def _plain_update(self, gradients: Weights, state: optax.OptState, weights: Weights, lr: Array) -> Any:
        return self._make(lr).update(gradients, state, weights)

    def _trace_update(self, weights: WeightShapes, state: Any) -> tuple[Any, Any]:
        return jax.make_jaxpr(self._plain_update, return_shape=True)(weights, state, weights, _LEARNING_RATE)

    def _ignores_shapes(self, update: Any) -> bool:
        """A shape can also enter as a Python number, so the program must be the same for other shapes."""
        for path, leaf in jax.tree.leaves_with_path(self.state_shapes):
            if leaf.shape and not mirrored_weight(path, leaf, self._shapes):
                return False

        def padded(name: str, leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self._placement.layout.splits[name].padded_shape, leaf.dtype)

        true = (self._shapes, self.state_shapes)
        init = jax.make_jaxpr(self._plain_init)
        programs = [update, init(self._shapes)]
        if not all(inspection.is_elementwise(program.jaxpr) for program in programs):
            return False
        weights, state = self._on_mirrors(padded, true, true)
        try:
            on_padded = [self._trace_update(weights, state)[0], init(weights)]
        except Exception:  # It insists on the true shapes.
            return False
        return list(map(inspection.fingerprint, programs)) == list(map(inspection.fingerprint, on_padded))

    def _run(self, function: Callable[..., Any], arguments: tuple[Any, ...], given: Any, returned: Any) -> Any:
        """`given` and `returned` are the one-device shapes of the arguments and of the result."""
        placement = self._placement
        if self.is_elementwise:
            # Padding must stay zero, whatever the optimizer makes of it: 0/0, or an initial value.
            return self._on_mirrors(placement.zero_padding, function(*arguments), returned)
        if self._runs_whole:
            everywhere = PartitionSpec()
            function = jax.shard_map(
                function, mesh=placement.mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
            )
        result = function(*self._on_mirrors(placement.strip, arguments, given))
        return self._on_mirrors(placement.pad, result, returned)

    def _on_mirrors(self, change: Callable[[str, Any], Any], tree: Any, shapes: Any) -> Any:
        def changed(path: Any, like: jax.ShapeDtypeStruct, leaf: Any) -> Any:
            name = mirrored_weight(path, like, self._shapes)
            return change(name, leaf) if name else leaf

        return jax.tree.map_with_path(changed, shapes, tree)


def _described(tree: Any, attribute: str) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [getattr(leaf, attribute) for leaf in leaves]


def _check_arguments(make: MakeOptimizer, settings: OptimizerConfig) -> None:
    if not callable(make):
        raise InputError(f"optimizer must be a function of the learning rate, not a {type(make).__name__}. {_EXAMPLE}")
    usual = OptimizerConfig()
    if keys := [key for key in BUILT_IN_KEYS if getattr(settings, key) != getattr(usual, key)]:
        given, defaults = (
            " ".join(f"optimizer.{key}={_shown(each.model_dump(mode='json')[key])}" for key in keys)
            for each in (settings, usual)
        )
        raise InputError(
            f"{given} would have no effect: only the built-in optimizers read that. Give such values to your own "
            f"optimizer, and leave the config at {defaults}."
        )


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _reads_last_argument(jaxpr: Any) -> bool:
    return jaxpr.invars[-1] in inputs_of(needed_equations(jaxpr.eqns, jaxpr.outvars), jaxpr.outvars)
