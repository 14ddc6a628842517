"""Counts what one layer costs, by tracing it and cutting it into passes as the step does. It needs no device.

Attention and the exchange of experts' rows are stand-ins, since their cost follows from the layout and not from the
layer. The trace has a prime number of tokens and another of experts' rows, so a size shows which it grows with.
A layer that mixes tokens may cut a row into chunks, pad it or square it, so it gets that many rows of the real length.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.sharding import AbstractMesh, PartitionSpec

from jaxtrain.kernels.attention import NO_WINDOW
from jaxtrain.kernels.recurrence_uses import LinearUse
from jaxtrain.model.blueprint import Blueprint, Group
from jaxtrain.parallel.collectives import KINDS
from jaxtrain.parallel.context.attention import attend
from jaxtrain.parallel.executor.passes import Pass, TracedLayer
from jaxtrain.parallel.layout import defers_gradient, tensor_axis_sizes
from jaxtrain.parallel.one_rule import mixing
from jaxtrain.parallel.one_rule.model_parts import ModelPart, recurs_by_summaries
from jaxtrain.parallel.operations import Methods, Tokens, run_layer
from jaxtrain.parallel.stream import DeviceSizes, stream_shapes
from jaxtrain.parallel.tensor.fp8_projections import Fp8TensorParallel
from jaxtrain.parallel.tensor.projections import TensorParallel
from jaxtrain.parallel.traced.stand_ins import ROWS, TOKENS, AttentionCall, RecurrenceCall, StandIns, stand_in
from jaxtrain.tracing.equations import MATMULS, matmul_flops, multiplies, summed_entries, variables
from jaxtrain.tracing.saving import SAVED

# These only relabel a value.
_FREE = ("name", "reshape", "squeeze", "copy", "stop_gradient")
USUAL_LENGTH = 1024


class Amount(NamedTuple):
    per_token: Any = 0
    """Of the sequence that a `tp` group shares."""
    per_row: Any = 0
    """Of those that the experts multiply."""


class PassCosts(NamedTuple):
    flops: Amount
    """Of matmuls, without attention's."""
    traffic: Amount
    """Bytes that element-wise work reads and writes, if all of it between two matmuls fuses."""
    gathered: Amount
    """Bytes that `tp`'s collectives move, in this many calls:"""
    gathers: Any
    attention_forward: Any
    """How often each of the layer's attention calls runs forward in this pass, and how often backward."""
    attention_backward: Any
    row_moves: Any
    """How often rows travel to or from their experts."""


class Costs(NamedTuple):
    """On one device, under one choice of recomputation, with backward split."""

    forward: PassCosts
    backward: PassCosts
    weight: PassCosts
    saved: Amount
    deferred: Amount
    offloadable: Amount
    """The part of `saved` that may wait on the host."""

    @property
    def passes(self) -> dict[str, PassCosts]:
        return {"forward": self.forward, "backward": self.backward, "weight": self.weight}


class Extent(NamedTuple):
    """One side of a matmul. Only one of these is not 0."""

    fixed: Any
    per_token: Any
    per_row: Any


class Product(NamedTuple):
    """One matmul, [m, k] × [k, n]."""

    m: Extent
    k: Extent
    n: Extent
    operand_itemsize: Any
    result_itemsize: Any
    is_exact: Any
    """Whether it may not round fp32 to TF32."""
    runs: tuple[tuple[Any, ...], ...]
    """[kind of recomputation, pass]"""


# For a layer that has none: the planner's arrays of matmuls may not be empty.
_NO_MATMUL = Product._make([*[Extent(1, 0, 0)] * 3, 4, 4, False, ((0, 0, 0),) * len(SAVED)])


@dataclasses.dataclass(frozen=True)
class LayerCosts:
    by_recompute: dict[str, Costs]
    attention: tuple[AttentionCall, ...]
    recurrences: tuple[RecurrenceCall, ...]
    linear_uses: tuple[LinearUse, ...]
    choices: float
    """The rows that a token sends to experts."""
    products: tuple[Product, ...]
    checkpointed_flops: float
    """For each token, those that backward repeats under any `train.recompute`, as for the step of `ops.recur`."""


def trace_costs(
    blueprint: Blueprint,
    group: Group,
    tp: int = 1,
    dtype: Any = jnp.float32,
    in_fp8: bool = False,
    length: int | None = None,
    fuses_recurrences: bool = False,
) -> LayerCosts:
    """`length` is that of the run's rows. It matters only to a layer that recurs, or mixes tokens outside `ops`."""
    part = ModelPart(blueprint, group.name, length or USUAL_LENGTH)
    if not (mixing.works_along_rows(part) or recurs_by_summaries(part)):
        return _trace_costs(blueprint, group, tp, dtype, in_fp8, 1, TOKENS * tp, False)
    # One that mixes rows too only ever runs on one row, so all its sizes may count as growing with the tokens.
    rows = 1 if mixing.across_rows(part) else TOKENS
    return _trace_costs(blueprint, group, tp, dtype, in_fp8, rows, part.length, fuses_recurrences)


@functools.lru_cache(maxsize=1024)
def _trace_costs(
    blueprint: Blueprint,
    group: Group,
    tp: int,
    dtype: Any,
    in_fp8: bool,
    rows: int,
    length: int,
    fuses_recurrences: bool,
) -> LayerCosts:
    sizes = tensor_axis_sizes(tp, blueprint.model.kv_heads)
    declared = {name: blueprint.weights[name] for name in group.layer.names}
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    local = DeviceSizes.under_tp(blueprint, rows, length, tp)
    stand_ins, traces = StandIns(len(group.layers), fuses_recurrences), []
    across_ranks = functools.partial(attend, stand_ins, "ring")
    projections = Fp8TensorParallel() if in_fp8 else TensorParallel()
    methods = Methods(across_ranks, NO_WINDOW, projections, stand_ins.experts, stand_ins.recur)
    positions, is_token = (jax.ShapeDtypeStruct((rows, length), kind) for kind in (jnp.int32, bool))
    tokens: Any = Tokens._make([positions, None, is_token, jax.ShapeDtypeStruct((), jnp.float32), None])
    x = stream_shapes(blueprint, local, dtype)

    def trace() -> None:
        layer, trained = functools.partial(run_layer, group, methods), declared.keys() & blueprint.trained.keys()
        traces.append(
            TracedLayer(layer, {name: local.struct(it, dtype) for name, it in declared.items()}, trained, tokens, x)
        )

    jax.eval_shape(jax.shard_map(trace, mesh=mesh, in_specs=(), out_specs=PartitionSpec(), check_vma=False))
    deferred, counter = [name for name, weight in declared.items() if defers_gradient(weight)], _Counter(rows * length)
    by_recompute, runs = {}, []
    for recompute in SAVED:
        cut = traces[0].cut(recompute, deferred)
        parts = cut.forward, cut.backward, cut.weight
        passes = (counter.of_pass(part, len(stand_ins.calls)) for part in parts)
        # The experts' rows outnumber the tokens in a step, though not in this trace.
        narrow = (var for var in cut.saved if traces[0].is_worth_offloading(var) and var.aval.size % ROWS)
        by_recompute[recompute] = Costs._make([*passes, *map(counter.of_values, (cut.saved, cut.deferred, narrow))])
        runs.append([_matmuls(part) for part in parts])
        backward = cut.backward
    matmuls = dict.fromkeys(eqn for by_pass in runs for counts in by_pass for eqn in counts)
    products = (counter.of_matmul(eqn, tuple(tuple(it[eqn] for it in by_pass) for by_pass in runs)) for eqn in matmuls)
    choices = stand_ins.assignments * tp / counter.tokens
    repeated = counter.amount(_checkpointed_flops(backward)).per_token
    calls = tuple(stand_ins.calls), tuple(stand_ins.recurrences), tuple(stand_ins.linear_uses)
    return LayerCosts(by_recompute, *calls, choices, tuple(products) or (_NO_MATMUL,), repeated)


@dataclasses.dataclass(frozen=True)
class _Counter:
    tokens: int

    def amount(self, counts: Iterable[int]) -> Amount:
        """Whatever grows with neither tokens nor rows is a weight's, and is left out."""
        counts = list(counts)
        per_token = sum(filter(self._grows_with_tokens, counts)) / self.tokens
        return Amount(per_token, sum(count for count in counts if count % ROWS == 0) / ROWS)

    def _grows_with_tokens(self, count: int) -> bool:
        return count % TOKENS == 0 if self.tokens % TOKENS == 0 else count % ROWS > 0

    def of_values(self, values: Iterable[Any]) -> Amount:
        return self.amount(map(_bytes, values))

    def of_matmul(self, eqn: Any, runs: tuple[tuple[int, ...], ...]) -> Product:
        left, result, k = eqn.invars[0].aval, eqn.outvars[0].aval, summed_entries(eqn)
        if eqn.primitive.name == "dot_general":
            m = left.size // k  # A batch counts as more rows.
        else:
            m = result.size // result.shape[eqn.params["dimension_numbers"].out_spec[1]]
        sides = (
            Extent(0, *grows) if any(grows := self.amount([it])) else Extent(it, 0, 0)
            for it in (m, k, result.size // m)
        )
        is_exact = left.dtype == jnp.float32 and "HIGHEST" in str(eqn.params["precision"])
        return Product._make([*sides, left.dtype.itemsize, result.dtype.itemsize, is_exact, runs])

    def of_pass(self, part: Pass, attention_calls: int) -> PassCosts:
        stand_ins: collections.Counter[str] = collections.Counter()
        moved = []
        for eqn, trips in _with_trips(part.eqns):
            if eqn.primitive is stand_in:
                stand_ins[eqn.params["kind"]] += trips
            elif eqn.primitive.name in KINDS:
                moved += [max(map(_bytes, [*eqn.invars, *eqn.outvars]))] * trips
        return PassCosts(
            flops=self.amount(matmul_flops(eqn) * trips for eqn, trips in _matmuls(part).items()),
            traffic=self.of_values(_between_kernels(part)),
            gathered=self.amount(moved),
            gathers=sum(map(self._grows_with_tokens, moved)),
            attention_forward=stand_ins["attention_forward"] / max(attention_calls, 1),
            attention_backward=stand_ins["attention_backward"] / max(attention_calls, 1),
            row_moves=stand_ins["row_move"],
        )


def _bytes(var: Any) -> int:
    return var.aval.size * var.aval.dtype.itemsize


def _matmuls(part: Pass) -> collections.Counter[JaxprEqn]:
    """With the number of times that each runs."""
    counts: collections.Counter[JaxprEqn] = collections.Counter()
    for eqn, trips in _with_trips(part.eqns):
        if eqn.primitive.name in MATMULS:
            counts[eqn] += trips
    return counts


def _checkpointed_flops(backward: Pass) -> Iterator[int]:
    for eqn, trips in _with_trips(backward.eqns):
        if "rematted_computation" in str(eqn.source_info.name_stack):
            yield from (matmul_flops(it) * n for it, n in _with_trips([eqn], trips) if it.primitive.name in MATMULS)


def _with_trips(eqns: Iterable[JaxprEqn], trips: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    for eqn in eqns:
        yield eqn, trips
        for inner in jaxprs_in_params(eqn.params):
            yield from _with_trips(inner.eqns, trips * (eqn.params["length"] if eqn.primitive.name == "scan" else 1))


def _between_kernels(part: Pass) -> list[Any]:
    """The values that element-wise work reads from memory, and those that it must write back."""
    origin: dict[Any, Any] = {}
    fused: set[Any] = set()
    read: set[Any] = set()
    written: set[Any] = set()
    for eqn in part.eqns:
        inputs = {origin.get(var, var) for var in variables(list(eqn.invars))}
        if eqn.primitive.name in _FREE and inputs:
            origin[eqn.outvars[0]] = inputs.pop()
        elif eqn.primitive is stand_in or eqn.primitive.name in KINDS or multiplies(eqn):
            written |= inputs & fused
        else:
            read |= inputs - fused
            fused.update(eqn.outvars)
    written |= {origin.get(var, var) for var in variables(part.results)} & fused
    return [*read, *written]
