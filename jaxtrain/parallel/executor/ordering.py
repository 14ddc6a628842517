"""Makes a CPU device run its collectives one after another, in the same order as every other device.

XLA's CPU runtime lets a collective start as soon as the loop before it has *started*, unless it needs that loop's
results. Devices then reach two collectives in different orders, and hang or take one's data for the other's. So a
scalar, the baton, is passed through every loop that communicates, and whatever communicates later depends on it.
A GPU's order is fixed by the compiler, and there the baton would only prevent overlap.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxtrain.parallel import collectives
from jaxtrain.parallel.executor import cpu_collectives
from jaxtrain.tracing.equations import inputs_of
from jaxtrain.tracing.replay import Replay


def in_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the baton passed through it. Use it inside `shard_map`."""

    def ordered(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        relay = _Relay(jnp.int32(0))
        results = relay.run(traced, jax.tree.leaves(arguments))
        # The optimizer's collectives, which XLA inserts, must wait for the baton too.
        return jax.tree.unflatten(jax.tree.structure(shapes), map(relay.hold, results))

    return ordered


class _Relay:
    """Traces one computation again: the program, or the body of a loop."""

    def __init__(self, baton: Array) -> None:
        self.baton, self.after_a_loop = baton, False

    def run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        replay = Replay(closed, arguments)
        for communicates, group in itertools.groupby(replay.eqns, collectives.communicates):
            if not communicates:
                replay.run(list(group))
                continue
            for eqn in group:
                if eqn.primitive.name in collectives.KINDS:
                    self._pass_on(self._communicate(eqn, replay))
                else:
                    with jax.named_scope(str(eqn.source_info.name_stack) or "ordered"):
                        replay.values.update(zip(eqn.outvars, self._enter(eqn, replay.read(eqn.invars)), strict=True))
        return replay.read(closed.jaxpr.outvars)

    def hold(self, x: Any) -> Any:
        """`x`, once the latest loop has ended. The baton is never negative, but the compiler cannot know that."""
        if not self.after_a_loop:
            return x
        # Only one entry is rewritten, in place: selecting all of `x` would copy it.
        corner = _corner(x)
        return lax.dynamic_update_slice(
            x, jnp.where(self.baton >= 0, corner, jnp.zeros_like(corner)), [0] * corner.ndim
        )

    def _communicate(self, eqn: JaxprEqn, replay: Replay) -> list[Array]:
        held = {var: self.hold(replay.values[var]) for var in inputs_of([eqn])}
        if held and (collective := cpu_collectives.faster_form(eqn)):
            with jax.named_scope(str(eqn.source_info.name_stack) or "ordered"):
                replay.values[eqn.outvars[0]] = collective(*held.values())
            return replay.read(eqn.outvars)
        return replay.run([eqn], held)

    def _pass_on(self, results: list[Array]) -> None:
        for result in results:
            self.baton |= (_corner(result) != 0).reshape(())

    def _enter(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "scan":
            return self._scan(eqn, operands)
        if eqn.primitive.name == "while":
            return self._while(eqn, operands)
        closed = (value for value in eqn.params.values() if hasattr(value, "consts"))
        called = next(closed, None) or ClosedJaxpr(eqn.params["jaxpr"], ())  # That of `jax.checkpoint` is open.
        return self.run(called, operands)

    def _scan(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        # JAX's versions describe these differently, but what is scanned always has one more dimension outside.
        carried = sum(outer.ndim == inner.ndim for outer, inner in zip(_avals(eqn), body.out_avals, strict=True))
        unscanned = sum(jnp.ndim(outer) == inner.ndim for outer, inner in zip(operands, body.in_avals, strict=True))
        constants, start, xs = (
            operands[: unscanned - carried],
            operands[unscanned - carried : unscanned],
            operands[unscanned:],
        )
        if length == 1:  # XLA inlines a loop of one trip, so this is no loop to wait for.
            results = self.run(body, [*constants, *start, *(x[0] for x in xs)])
            return [*results[:carried], *(jnp.expand_dims(y, 0) for y in results[carried:])]

        def step(carry: tuple[Array, list[Any]], x: list[Any]) -> tuple[tuple[Array, list[Any]], list[Any]]:
            relay = _Relay(carry[0])
            results = relay.run(body, [*constants, *carry[1], *x])
            return (relay.baton, results[:carried]), results[carried:]

        (self.baton, end), ys = lax.scan(step, (self.baton, start), xs, length, eqn.params["reverse"])
        self.after_a_loop = True
        return [*end, *ys]

    def _while(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        condition, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first, second = itertools.accumulate((eqn.params["cond_nconsts"], eqn.params["body_nconsts"]))

        def goes_on(carry: tuple[Array, list[Any]]) -> Array:
            return jax.core.eval_jaxpr(condition.jaxpr, condition.consts, *operands[:first], *carry[1])[0]

        def step(carry: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
            relay = _Relay(carry[0])
            results = relay.run(body, [*operands[first:second], *carry[1]])
            return relay.baton, results

        self.baton, end = lax.while_loop(goes_on, step, (self.baton, operands[second:]))
        self.after_a_loop = True
        return end


def _corner(x: Array) -> Array:
    return lax.slice(x, [0] * jnp.ndim(x), [1] * jnp.ndim(x))


def _avals(eqn: JaxprEqn) -> list[Any]:
    return [var.aval for var in eqn.outvars]
