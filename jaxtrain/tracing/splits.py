"""Proves that a function gives the same results when one axis of its arguments is split over devices.

It is traced at two sizes of that axis, and the two programs are read side by side. They must be the same program but
for the size of one dimension of each value, and `split_rules` must find that no primitive mixes entries along
that dimension. Only an *exchange*, which stands for a collective, may. Nothing is compiled or run, so the real sizes
cost nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Var

from jaxtrain.tracing import split_rules
from jaxtrain.tracing.equations import inputs_of, needed_equations, scan_operands
from jaxtrain.tracing.sources import Line, is_own, line_at_fault
from jaxtrain.tracing.split_rules import Arange, EquationPair, Partial, Sharded, Spread, Where, Whole, Wrong

TERM, WHOLE = -1, -2
_PREFIX = "exchange: "
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "xla_metadata_call")
_WITH_OWN_GRADIENT = ("custom_jvp_call", "custom_vjp_call")


def exchange(name: str, x: Array, shape: Sequence[int] | None = None) -> Array:
    """Stands for a collective in a trace. Its value is `x`, cut or padded to `shape`."""
    return _named_padding(name)(x, tuple(jnp.shape(x) if shape is None else shape))


@functools.cache
def _named_padding(name: str) -> Any:
    def padded(x: Array, shape: tuple[int, ...]) -> Array:
        return lax.pad(x, np.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)])

    padded.__name__ = padded.__qualname__ = _PREFIX + name
    return jax.jit(padded, static_argnums=1)


def exchange_at(where: Where) -> str | None:
    name = where[-1].params.get("name", "") if where else ""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None


@dataclasses.dataclass(frozen=True)
class Proof:
    exchanges: Mapping[str, int]
    """The collectives over this axis, and what each takes: a split dimension, a `TERM` of a sum, or a `WHOLE` value."""
    of_gradients: bool = True
    """Whether hand-written gradients must hold too."""
    takes_whole: bool = False
    """Whether an exchange also takes a value that is not split, as when only a part of an axis' effect is varied."""
    _in_einsum: bool = False

    def first_fault(self, one: Any, other: Any, results: slice = slice(None)) -> Wrong | None:
        """The first of those results that would differ when split. `one` and `other` are the two closed jaxprs."""
        one, other = (
            ClosedJaxpr(it.jaxpr.replace(outvars=it.jaxpr.outvars[results]), it.consts) for it in (one, other)
        )
        given = [split_rules.by_shape(*twins) for twins in zip(one.jaxpr.invars, other.jaxpr.invars, strict=True)]
        faults = (state for state in self._follow(one, other, given, ()) if not isinstance(state, Whole | Sharded))
        return next((split_rules.as_wrong(state, ()) for state in faults), None)

    def _follow(self, one: Any, other: Any, given: Sequence[Spread], where: Where) -> list[Spread]:
        """From the states of two jaxprs' arguments to those of their results."""
        values = dict(_constants(one)) | dict(_constants(other))
        one, other = getattr(one, "jaxpr", one), getattr(other, "jaxpr", other)
        if len(one.invars) != len(other.invars):
            return [Wrong("depends on size", where)] * len(one.outvars)
        states, twins = dict(zip(one.invars, given, strict=True)), dict(zip(one.invars, other.invars, strict=True))

        def read(atom: Any, twin: Any) -> Spread:
            if isinstance(atom, Var) and atom in states:
                return states[atom] if twins[atom] is twin else Wrong("depends on size")
            return _of_constants(*(values.get(it) if isinstance(it, Var) else it.val for it in (atom, twin)))

        for eqns, other_eqns in itertools.zip_longest(self._steps(one), self._steps(other)):
            here = (*where, (eqns or other_eqns)[0])
            if not eqns or not other_eqns or self._signature(eqns[0]) != self._signature(other_eqns[0]):
                earlier = next((state for state in states.values() if isinstance(state, Wrong)), None)
                return [split_rules.as_wrong(earlier or Wrong("depends on size"), here)] * len(one.outvars)
            if self._is_long_einsum(eqns[0]):
                results = self._einsum(one, eqns, other_eqns, twins, read, here)
            else:
                operands = list(map(read, eqns[0].invars, other_eqns[0].invars))
                results = self._equation(EquationPair(eqns[0], other_eqns[0], here), operands)
            states.update(zip(eqns[-1].outvars, results, strict=True))
            twins.update(zip(eqns[-1].outvars, other_eqns[-1].outvars, strict=True))
        return list(map(read, one.outvars, other.outvars))

    def _is_long_einsum(self, eqn: Any) -> bool:
        """`jnp.einsum` names a scope after its subscripts."""
        return str(eqn.source_info.name_stack).rpartition("/")[2].count(",") > 1 and not self._in_einsum

    def _steps(self, jaxpr: Any) -> Iterator[list[Any]]:
        """The equations that matter, one at a time; but those of an einsum of three or more operands together."""

        def call_of(eqn: Any) -> int:
            return id(eqn.source_info.traceback if self._is_long_einsum(eqn) else eqn)

        return (list(eqns) for _, eqns in itertools.groupby(needed_equations(jaxpr.eqns, jaxpr.outvars), call_of))

    def _signature(self, eqn: Any) -> Any:
        if self._is_long_einsum(eqn):
            return str(eqn.source_info.name_stack)
        return eqn.primitive, len(eqn.invars), len(eqn.outvars)

    def _equation(self, pair: EquationPair, states: list[Spread]) -> list[Spread]:
        if (takes := self.exchanges.get(exchange_at(pair.where) or "")) is not None:
            return [self._exchange(pair, states[0], takes)]
        if pair.name in _CALLS or pair.name in _WITH_OWN_GRADIENT:
            key = next(key for key in ("jaxpr", "call_jaxpr") if key in pair.one.params)
            results = self._inside(pair, key, states)
            # JAX's own functions have forward-mode rules, and those are right.
            is_library = pair.name == "custom_jvp_call" and not _is_written_by_user(pair.one.params[key])
            needs_proof = self.of_gradients and pair.name in _WITH_OWN_GRADIENT and not is_library
            return self._with_gradient(pair, states, results) if needs_proof else results
        if pair.name == "call_hi_primitive":
            results = self._follow(_expanded(pair.one), _expanded(pair.other), states, pair.where)
            return self._with_gradient(pair, states, results) if self.of_gradients else results
        with_bodies = {"scan": self._scan, "while": self._while, "cond": self._cond, "custom_linear_solve": self._solve}
        return with_bodies.get(pair.name, split_rules.apply)(pair, states)

    def _inside(self, pair: EquationPair, key: str, states: Sequence[Spread]) -> list[Spread]:
        return self._follow(pair.one.params[key], pair.other.params[key], states, pair.where)

    def _exchange(self, pair: EquationPair, state: Spread, takes: int) -> Spread:
        if isinstance(state, Sharded):
            fits = state.dimension == takes and len(state.runs or ()) < 2
        else:
            fits = takes == TERM and (isinstance(state, Partial) or state == Whole(is_zero=True))
        if fits or ((self.takes_whole or takes == WHOLE) and isinstance(state, Whole)):
            return split_rules.by_shape(pair.one.outvars[0], pair.other.outvars[0])
        return split_rules.as_wrong(state, pair.where)

    def _einsum(
        self, jaxpr: Any, eqns: list[Any], other_eqns: list[Any], twins: Mapping[Any, Any], read: Any, where: Where
    ) -> list[Spread]:
        """An einsum orders its matmuls by their sizes, so the first trace's order is retraced at the second's sizes."""
        operands, others = inputs_of(eqns), inputs_of(other_eqns)
        constants = iter([var for var in others if var not in twins.values()])
        matched = [twins.get(var) or next(constants, None) for var in operands]
        if set(matched) != set(others):
            return [Wrong("depends on size", where)]
        alone = jaxpr.replace(constvars=[], invars=operands, outvars=eqns[-1].outvars, eqns=eqns)
        one, other = (_traced(functools.partial(jax.core.eval_jaxpr, alone, []), it) for it in (operands, matched))
        return dataclasses.replace(self, _in_einsum=True)._follow(one, other, list(map(read, operands, matched)), where)

    def _scan(self, pair: EquationPair, states: list[Spread]) -> list[Spread]:
        constants, carried = scan_operands(pair.one)
        fixed, start, scanned = states[:constants], states[constants:][:carried], states[constants + carried :]
        if pair.one.params["length"] == pair.other.params["length"]:
            slices = [_shifted(state, -1) for state in scanned]
            results = _settled(pair, start, lambda carry: self._inside(pair, "jaxpr", [*fixed, *carry, *slices]))
            return [*results[:carried], *(_shifted(state, 1) for state in results[carried:])]
        for state in states:
            if isinstance(state, Wrong):
                return pair.all(split_rules.as_wrong(state, pair.where))
        are_alike, runs = split_rules.agree(scanned)
        # A scan along the split dimension must be a map. A split constant would let each entry see all the others.
        is_map = all(isinstance(it, Whole) for it in fixed) and all(isinstance(it, Sharded) for it in scanned)
        if carried or not are_alike or not is_map:
            return pair.mixes()
        each = self._inside(pair, "jaxpr", [Whole()] * len(states))
        return pair.results(runs) if all(isinstance(it, Whole) for it in each) else pair.mixes()

    def _while(self, pair: EquationPair, states: list[Spread]) -> list[Spread]:
        first, second = itertools.accumulate(pair.one.params[key] for key in ("cond_nconsts", "body_nconsts"))
        body = states[first:second]
        results = _settled(pair, states[second:], lambda carry: self._inside(pair, "body_jaxpr", [*body, *carry]))
        (goes_on,) = self._inside(pair, "cond_jaxpr", [*states[:first], *results])
        return results if isinstance(goes_on, Whole) else pair.all(split_rules.as_wrong(goes_on, pair.where))

    def _cond(self, pair: EquationPair, states: list[Spread]) -> list[Spread]:
        if not isinstance(states[0], Whole):
            return pair.all(split_rules.as_wrong(states[0], pair.where))
        branches = zip(pair.one.params["branches"], pair.other.params["branches"], strict=True)
        results = (self._follow(*twins, states[1:], pair.where) for twins in branches)
        return [functools.reduce(functools.partial(_either, pair), each) for each in zip(*results, strict=True)]

    def _solve(self, pair: EquationPair, states: list[Spread]) -> list[Spread]:
        *_, first, stop, right = itertools.accumulate(pair.one.params["const_lengths"])
        one, other = (eqn.params["jaxprs"].solve for eqn in (pair.one, pair.other))
        return self._follow(one, other, [*states[first:stop], *states[right:]], pair.where)

    def _with_gradient(self, pair: EquationPair, states: list[Spread], results: list[Spread]) -> list[Spread]:
        if not all(isinstance(state, Whole | Sharded | Partial) for state in (*states, *results)):
            return results
        constants = pair.one.params.get("num_consts", 0)
        varied = [at for at, var in enumerate(pair.one.invars) if _is_float(var) and at >= constants]
        made = [at for at, var in enumerate(pair.one.outvars) if _is_float(var)]

        def backward(eqn: Any) -> Any:
            def gradients(*values: Any) -> Any:
                def forward(*inputs: Any) -> list[Any]:
                    operands = dict(enumerate(values[: len(states)])) | dict(zip(varied, inputs, strict=True))
                    return [_evaluate(eqn, *operands.values())[at] for at in made]

                return jax.vjp(forward, *(values[at] for at in varied))[1](list(values[len(states) :]))

            return _traced(gradients, [*eqn.invars, *(eqn.outvars[at] for at in made)])

        given = [*states, *(_of_gradient(results[at], pair.where) for at in made)]
        found = self._follow(backward(pair.one), backward(pair.other), given, pair.where)
        for at, state in zip(varied, found, strict=True):
            if isinstance(_either(pair, state, _of_gradient(states[at], pair.where)), Wrong):
                return pair.all(Wrong("gradient", pair.where))
        return results


def line_of(where: Where, outermost_file: str) -> Line | None:
    """The line of the model that made an equation. Frames from `outermost_file` outwards are ignored."""
    line = None
    for eqn in where:
        frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
        lines = (Line(frame.file_name, frame.line_num, frame.function_name) for frame in frames)
        inside = itertools.takewhile(lambda it: it.file not in (outermost_file, __file__), _past_exchange(lines))
        line = line_at_fault(list(inside)) or line
        # JAX keeps the traces of its own functions, with the frames of whoever called them first.
        if eqn.primitive.name == "jit" and not _is_written_by_user(eqn.params["jaxpr"]):
            break
    return line


def _past_exchange(lines: Iterator[Line]) -> Iterator[Line]:
    return (line for line in lines if (line.file, line.function) != (__file__, exchange.__name__))


def _is_written_by_user(closed: Any) -> bool:
    file = closed.jaxpr.debug_info.func_filename
    return bool(file) and is_own(file)


def _constants(closed: Any) -> Iterator[tuple[Any, Any]]:
    return zip(closed.jaxpr.constvars, closed.consts, strict=True) if hasattr(closed, "consts") else iter(())


def _of_constants(one: Any, other: Any) -> Spread:
    if one is not None and other is not None:
        if jax.dtypes.issubdtype(getattr(one, "dtype", float), jax.dtypes.prng_key):
            one, other = map(jax.random.key_data, (one, other))
        one, other = np.asarray(one), np.asarray(other)
        if one.shape == other.shape and one.tobytes() == other.tobytes():
            return Whole(is_zero=not one.any())
    return Wrong("depends on size")


def _traced(function: Callable[..., Any], atoms: Sequence[Any]) -> Any:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms))


def _evaluate(eqn: Any, *operands: Any) -> list[Any]:
    alone = _traced(lambda *values: values, eqn.invars).jaxpr
    alone = alone.replace(eqns=[eqn.replace(invars=alone.invars)], outvars=eqn.outvars)
    return jax.core.eval_jaxpr(alone, [], *operands)


def _expanded(eqn: Any) -> Any:
    """JAX keeps some of its functions, such as `searchsorted`, as one equation until it compiles them."""
    shapes = (jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in eqn.invars)
    return jax.jit(functools.partial(_evaluate, eqn)).trace(*shapes).lojax.jaxpr


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _of_gradient(state: Spread, where: Where) -> Spread:
    """A replicated value's gradient is a partial sum on each device, and a partial sum's gradient is replicated."""
    return Partial(where) if isinstance(state, Whole) else Whole() if isinstance(state, Partial) else state


def _shifted(state: Spread, by: int) -> Spread:
    if isinstance(state, Arange):
        return split_rules.as_wrong(state, ())
    return Sharded(state.dimension + by, state.runs) if isinstance(state, Sharded) else state


def _either(pair: EquationPair, one: Spread, other: Spread) -> Spread:
    """The state of a value that may come from either of two places."""
    if one == other or other == Whole(is_zero=True):
        return one
    if one == Whole(is_zero=True):
        return other
    if isinstance(one, Sharded) and isinstance(other, Sharded):
        are_alike, runs = split_rules.agree([one, other])
        return Sharded(one.dimension, runs) if are_alike else pair.mixes()[0]
    culprit = min(one, other, key=lambda state: (not isinstance(state, Wrong), isinstance(state, Whole | Sharded)))
    return split_rules.as_wrong(culprit, pair.where)


def _settled(pair: EquationPair, carry: list[Spread], body: Callable[[list[Spread]], list[Spread]]) -> list[Spread]:
    """The states of a loop's results, found by iterating its body to a fixed point."""
    while True:
        results = body(carry)
        after = [_either(pair, before, it) for before, it in zip(carry, results, strict=False)]
        if after == carry:
            return [*after, *results[len(after) :]]
        carry = after
