"""Cuts one layer and its `jax.vjp` into the passes that a schedule runs at different times.

The layer is traced once, forward and backward together. Each pass is then the equations that its results need, back
to the values it is given. That one rule yields recomputation (fewer values are saved) and the split of backward
(the weight pass is what the input pass left undone), and it never saves a weight or a gathered sequence.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxtrain.errors import InputError
from jaxtrain.model.decoder import Stream
from jaxtrain.model.weights import PROBE, Reports, Weights
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.equations import inputs_of, lies_in, multiplies, needed_equations, outputs_of
from jaxtrain.tracing.rounding import before_rounding
from jaxtrain.tracing.saving import FOLDED, SAVED, Kind, Policy
from jaxtrain.tracing.sources import blaming_own_code

Shapes = list[jax.ShapeDtypeStruct]
# (weights, the layer's number, what is known of the micro-batch, x) → (y, a scalar added to the loss), reports
Layer = Callable[[Weights, Array, Any, Stream], tuple[tuple[Stream, Array], Reports]]
# A saved value that is this many times smaller than the layer's input does not repay a copy to the host.
SMALLEST_OFFLOADED = 16


@dataclasses.dataclass(frozen=True)
class Passes:
    prepare: Callable[[Any], Any]
    """what is known of the micro-batch → the context: that, with the values that all layers share"""
    forward: Callable[[Weights, Array, Any, Stream], tuple[Stream, Reports, list[Array]]]
    """(weights, layer, context, x) → y, reports, saved"""
    backward: Callable[[Weights, Array, Any, list[Array], Stream], tuple[Stream, Weights, list[Array]]]
    """(weights, layer, context, saved, dy) → dx, the gradients not deferred, what the weight pass needs"""
    weight: Callable[[list[Array]], Weights]
    """what backward left → the deferred gradients"""
    saved: Shapes
    offloadable: list[int]
    """The numbers of the saved values that may wait on the host."""
    deferred: Shapes
    reports: dict[str, jax.ShapeDtypeStruct]


class Pass(NamedTuple):
    """Trees of the trace's variables, and the equations from one to the other."""

    arguments: Any
    results: Any
    eqns: list[JaxprEqn]


class Cut(NamedTuple):
    prepare: Pass
    forward: Pass
    backward: Pass
    weight: Pass
    saved: list[Any]
    deferred: list[Any]


class TracedLayer:
    """The arguments give only shapes. Of `weights`, only the `trained` ones get a gradient.

    `widen` turns the weights as they are held into those that the layer computes with, and that the gradient is of.
    The layer gets `probe` as one more weight, all zeros. Its gradient is a report that only backward can make.
    """

    def __init__(
        self,
        layer: Layer,
        weights: Any,
        trained: Collection[str],
        batch: Any,
        x: Any,
        widen: Callable[[Weights], Weights] = dict,
        probe: jax.ShapeDtypeStruct | None = None,
    ) -> None:
        probes = {PROBE: probe} if probe else {}

        def whole(held: Weights, number: Array, batch: Any, x: Stream, dy: Stream) -> tuple[Any, ...]:
            weights = widen(held)

            def forward(varied: Weights, x: Stream) -> Any:
                return layer(weights | varied, number, batch, x)

            varied = {name: weights[name] for name in trained} | jax.tree.map(jnp.zeros_like, probes)
            (y, extra_loss), pull_back, reports = jax.vjp(forward, varied, x, has_aux=True)
            gradients, dx = pull_back((dy, jnp.ones_like(extra_loss)))
            return y, reports, dx, gradients

        arguments = weights, jax.ShapeDtypeStruct((), jnp.int32), batch, x, x
        with running_own_code(), blaming_own_code("tracing a layer and its gradient"):
            self._traced, shapes = jax.make_jaxpr(whole, return_shape=True)(*arguments)
        jaxpr, self._report_shapes = self._traced.jaxpr, shapes[1] | probes
        self._eqns, self._constants = jaxpr.eqns, list(jaxpr.constvars)
        self.weights, self._number, self._batch, self._x, self._dy = _arranged(arguments, jaxpr.invars)
        self._y, self._reports, self._dx, gradients = _arranged(shapes, jaxpr.outvars)
        # A gradient that a matmul made in fp32 is accumulated as it is, without a round trip through bf16.
        self._gradients = before_rounding(self._eqns, gradients)

    def cut(self, recompute: str, defer: Collection[str]) -> Cut:
        """The gradients named in `defer` go to the weight pass."""
        now = {name: var for name, var in self._gradients.items() if name not in defer}
        later = {name: var for name, var in self._gradients.items() if name in defer}
        shared, savable = self._marked(["shared"]), self._savable(SAVED[recompute])
        in_backward = needed_equations(self._eqns, (self._dx, now), given=savable + shared)
        by_backward = outputs_of(eqn for eqn in in_backward if not lies_in(eqn, FOLDED))
        # Backward leaves the weight pass the operands of its matmuls, which are smaller than what they are made from.
        weight_eqns = needed_equations(self._eqns, later, given=savable + self._marked(get_args(Kind)) + by_backward)
        deferred = [var for var in inputs_of(weight_eqns, later) if var not in self._constants]
        results = self._dx, now, deferred
        read_later = set(inputs_of(needed_equations(self._eqns, results, given=savable + shared), results))
        saved = [var for var in dict.fromkeys(savable) if var in read_later]
        known = self.weights, self._number, (self._batch, shared)
        prepare = self._pass(self._batch, (self._batch, shared))
        if not set(inputs_of(prepare.eqns)) <= {*jax.tree.leaves(self._batch), *self._constants}:
            raise InputError("a value that is kept as `shared` may depend on the positions, but not on the layer.")
        return Cut(
            prepare,
            self._pass((*known, self._x), (self._y, self._reports, saved)),
            self._pass((*known, saved, self._dy), results),
            self._pass(deferred, later),
            saved,
            deferred,
        )

    def is_worth_offloading(self, saved: Any) -> bool:
        """Forward hides a copy to the host only up to the size of the layer's input. The MLP's values are larger."""
        value, most = saved.aval, max(leaf.aval.size for leaf in jax.tree.leaves(self._x))
        return jnp.issubdtype(value.dtype, jnp.floating) and most / SMALLEST_OFFLOADED <= value.size <= most

    def passes(self, recompute: str, defer: Collection[str]) -> Passes:
        cut = self.cut(recompute, defer)
        return Passes(
            prepare=self._function(cut.prepare),
            forward=self._function(cut.forward),
            backward=self._function(cut.backward),
            weight=self._function(cut.weight),
            saved=[jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in cut.saved],
            offloadable=[number for number, var in enumerate(cut.saved) if self.is_worth_offloading(var)],
            deferred=[jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in cut.deferred],
            reports=self._report_shapes,
        )

    def _savable(self, policy: Policy) -> list[Any]:
        marked = self._marked(policy.kinds)
        if "costly" in policy.kinds:
            # A matmul is never run again, marked or not. Where a mark follows one, backward stops at the mark.
            forward = needed_equations(self._eqns, (self._y, self._reports), self._marked(["shared"]))
            marked += outputs_of(filter(multiplies, forward))
        parts = (eqn for eqn in self._eqns if lies_in(eqn, *policy.recomputed))
        dropped = set(outputs_of(parts)) - set(self._marked(["decision"]))
        return [*jax.tree.leaves(self._x), *(var for var in marked if var not in dropped)]

    def _marked(self, kinds: Collection[str]) -> list[Any]:
        return outputs_of(eqn for eqn in self._eqns if eqn.primitive.name == "name" and eqn.params["name"] in kinds)

    def _pass(self, arguments: Any, results: Any) -> Pass:
        return Pass(arguments, results, needed_equations(self._eqns, results, given=jax.tree.leaves(arguments)))

    def _function(self, part: Pass) -> Callable[..., Any]:
        inputs, outputs = self._constants + jax.tree.leaves(part.arguments), jax.tree.leaves(part.results)
        jaxpr = self._traced.jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=part.eqns)
        evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr, [], *self._traced.consts)
        return lambda *values: _arranged(part.results, evaluate(*jax.tree.leaves(values)))


def _arranged(like: Any, leaves: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
