"""Counts what one device does in a traced step: matmul FLOPs and collectives, with loop trips multiplied in.

The jaxpr is counted, not the compiled text, since the CPU compiler widens bf16 collectives to fp32.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxtrain.parallel.collectives import KINDS
from jaxtrain.tracing.equations import MATMULS, inputs_of, matmul_flops, needed_equations, variables
from jaxtrain.tracing.loops import expected_trips


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]
    count: float
    bytes: float
    """Over all `count` calls, the size of the whole buffer: an all-gather's result, a reduce-scatter's input."""


@dataclasses.dataclass(frozen=True)
class Counts:
    """Where pipeline stages differ, these are their means."""

    flops: float
    collectives: list[Collective]

    def bytes(self, kind: str, axis: str) -> float:
        return sum(entry.bytes for entry in self.collectives if entry.kind == kind and axis in entry.axes)


def count(jaxpr: Any) -> Counts:
    flops = 0.0
    calls: dict[tuple[str, tuple[str, ...]], list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    for eqn, trips in equations(jaxpr):
        if eqn.primitive.name in MATMULS:
            flops += trips * matmul_flops(eqn)
        elif eqn.primitive.name in KINDS and trips:
            entry = calls[KINDS[eqn.primitive.name], users_axes(eqn.params.get("axes") or eqn.params["axis_name"])]
            entry[0] += trips
            entry[1] += trips * buffer_bytes(eqn)
    found = [Collective(kind, axes, *totals) for (kind, axes), totals in calls.items()]
    return Counts(flops, sorted(found, key=lambda entry: -entry.bytes))


def equations(jaxpr: Any, trips: float = 1.0, on_device: bool = False) -> Iterator[tuple[JaxprEqn, float]]:
    """Every live equation inside the step's `shard_map`, with the number of times that it runs."""
    for eqn in _live(jaxpr):
        name = eqn.primitive.name
        if on_device:
            yield eqn, trips
        if name == "while" and on_device:
            each = expected_trips(str(eqn.source_info.name_stack))
        else:
            each = eqn.params["length"] if name == "scan" else 1
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner, trips * each, on_device or name == "shard_map")


def _live(jaxpr: Any) -> list[JaxprEqn]:
    """Drops dead code as the compiler does, including a loop's unused results, such as frozen experts' gradients."""
    wanted, live = set(variables(jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if wanted.intersection(eqn.outvars):
            trim = {"while": _without_dead_state, "scan": _without_dead_stacks}.get(eqn.primitive.name)
            live.append(trim(eqn, wanted) if trim else eqn)
            wanted.update(variables(list(live[-1].invars)))
    return live[::-1]


def _without_dead_state(loop: JaxprEqn, wanted: set[Any]) -> JaxprEqn:
    """The loop without the carried values that nothing reads. The result can be counted, but not run."""
    condition, body = loop.params["cond_jaxpr"].jaxpr, loop.params["body_jaxpr"].jaxpr
    places, tested = range(-len(loop.outvars), 0), set(inputs_of(condition.eqns, condition.outvars))
    kept, more = set(), {at for at in places if loop.outvars[at] in wanted or condition.invars[at] in tested}
    while more:
        kept |= more
        results = [body.outvars[at] for at in kept]
        read = set(inputs_of(needed_equations(body.eqns, results), results))
        more = {at for at in places if body.invars[at] in read} - kept
    inputs = [*loop.invars[: places.start], *(loop.invars[at] for at in kept)]
    return loop.replace(invars=inputs, params={"cond": condition, "body": body.replace(outvars=results)})


def _without_dead_stacks(scan: JaxprEqn, wanted: set[Any]) -> JaxprEqn:
    """The same for a scan's stacked results, which have one more dimension outside the body than inside."""
    body = scan.params["jaxpr"].jaxpr
    pairs: Iterator[tuple[Any, Any]] = zip(body.outvars, scan.outvars, strict=True)
    results = [inner for inner, outer in pairs if outer in wanted or inner.aval.ndim == outer.aval.ndim]
    return scan.replace(params=scan.params | {"jaxpr": body.replace(outvars=results)})


def users_axes(axes: str | tuple[str, ...]) -> tuple[str, ...]:
    """`kv_copy` is part of `tp`. `replica`, the part of `dp` across ZeRO groups, is named only where it acts alone."""
    names = ["tp" if axis == "kv_copy" else axis for axis in ((axes,) if isinstance(axes, str) else axes)]
    return tuple(dict.fromkeys(name for name in names if name != "replica" or "dp" not in names))


def buffer_bytes(collective: Any) -> int:
    sides = (collective.invars, collective.outvars)
    return max(sum(var.aval.size * var.aval.dtype.itemsize for var in side) for side in sides)
