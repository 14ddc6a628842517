"""Finds where a model breaks the one rule: outside `ops`, treat each row, token, head and expert by itself.

Each layer is traced with `PlainOperations` at its real sizes, and again with one axis at another size.
`tracing.splits` then proves that the axis may be split, or names the first equation that stands in the way.
"""

import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.model.blueprint import Blueprint, Group
from jaxtrain.parallel.layout import RULES, TENSOR, axes_split_by_tp, tensor_axis_sizes
from jaxtrain.parallel.one_rule.mixing_faults import Fault, Mixed
from jaxtrain.parallel.one_rule.plain_operations import EXPERT_OUTPUT, PlainOperations
from jaxtrain.tracing import sources, splits
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.equations import all_equations
from jaxtrain.tracing.splits import TERM, Proof, exchange

ROW, SEQUENCE = 0, 1

# For each way to split: the exchanges that act along it, and what each takes.
_ROWS = {"output": ROW, "report": TERM}
_DECODING = {"output": SEQUENCE}
_CP = _DECODING | {"report": TERM, "sum_over sequence": TERM}
_FEATURES = dict.fromkeys(["project_out", "sum_over heads", "run_experts"], TERM)
_KV_COPY = _CP | _FEATURES | {"gather": SEQUENCE}
_TP = _KV_COPY | {"sum_over kv_heads": TERM}


class DeviceSizes(NamedTuple):
    """Of what one device holds. The fractions are of a weight's axis."""

    length: int
    piece: int
    rows: int = 1
    heads: Fraction = Fraction(1)
    kv_heads: Fraction = Fraction(1)
    experts: Fraction = Fraction(1)
    expert_rows: int = 2


class ModelPart(NamedTuple):
    """A group's layer, or the final norm, on rows of this length."""

    blueprint: Blueprint
    group: Group | None
    length: int

    @property
    def name(self) -> str:
        return self.group.name if self.group else "final_norm"

    @property
    def whole(self) -> DeviceSizes:
        return DeviceSizes(self.length, self.length)

    def arguments(self, sizes: DeviceSizes) -> tuple[Any, ...]:
        """The shapes that `run` takes."""
        shares = {TENSOR: sizes.heads, RULES["kv_heads"]: sizes.kv_heads, RULES["expert"]: sizes.experts}
        weights = {}
        for name in self.template.names:
            weight = self.blueprint.weights[name]
            axes = list(zip(weight.axes, weight.shape, strict=True))[weight.stacked :]
            shape = [math.ceil(size * shares.get(RULES.get(axis, ()), 1)) for axis, size in axes]
            weights[name] = jax.ShapeDtypeStruct(shape, jnp.float32)
        number, positions = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((), (sizes.rows, sizes.length)))
        stream = jax.ShapeDtypeStruct((sizes.rows, sizes.piece, self.blueprint.model.hidden), jnp.float32)
        return weights, number, positions, jax.ShapeDtypeStruct((sizes.rows, sizes.piece), bool), stream

    def run(
        self,
        sizes: DeviceSizes,
        weights: dict[str, Array],
        number: Array,
        positions: Array,
        is_token: Array,
        stream: Any,
    ) -> tuple[Any, list[Array]]:
        """The stream that it passes on, and its reports."""
        module, model = self.template.bind(weights), self.blueprint.model
        layers, experts = self.group.layers if self.group else range(0), (sizes.experts, sizes.expert_rows)
        ops = PlainOperations(model, number, layers, positions, is_token, experts)
        if not callable(module):
            raise InputError(f"`{self.name}` is of the class {type(module).__name__}, which needs a `__call__` method.")
        before = _values_of(module)
        result = module(stream, ops) if self.group else module(stream)
        for name, value in _values_of(module).items():
            if before.get(name) is not value:
                raise InputError(
                    f"{self.name}.{name} is set while the model runs, and the new value would be lost. Only the "
                    "optimizer changes a weight. Use `ops.report` to log a value."
                )
        if (given := jax.tree.map(jnp.shape, stream)) != (made := jax.tree.map(jnp.shape, result)):
            raise InputError(
                f"`{self.name}` turns an input of shape {given} into {made}. It must return its own piece of the "
                "sequence, so each `project_in` needs a `project_out`."
            )
        return jax.tree.map(lambda x: exchange("output", x), result), [*ops.totals, exchange("report", ops.extra_loss)]

    @property
    def template(self) -> Any:
        return self.group.layer if self.group else self.blueprint.final_norm


def parts_of(blueprint: Blueprint, length: int) -> list[ModelPart]:
    return [ModelPart(blueprint, group, length) for group in (*blueprint.groups, None)]


@functools.lru_cache(maxsize=64)
def key_value_widths(blueprint: Blueprint) -> dict[str, int]:
    """By weight. `sizes.where` may have made one that is no multiple of the key/value heads."""
    weights = blueprint.weights.items()
    return {name: it.shape[it.axes.index("kv_heads")] for name, it in weights if "kv_heads" in it.axes}


def first_fault(blueprint: Blueprint, length: int, find: Callable[..., Fault | None], *split: int) -> Fault | None:
    """`find` is one of the functions below, and `split` its further arguments."""
    return next(filter(None, (find(part, *split) for part in parts_of(blueprint, length))), None)


@functools.lru_cache(maxsize=1024)
def in_any_layout(part: ModelPart) -> Fault | None:
    """An expert is given whatever rows chose it, so it may never mix them."""
    traced = traced_whole(part)
    if not any(splits.exchange_at((eqn,)) == "expert rows" for eqn in all_equations(traced.jaxpr)):
        return None
    return _compare(part, "expert rows", Proof({"expert rows": ROW}), part.whole, part.whole._replace(expert_rows=3))


@functools.lru_cache(maxsize=1024)
def across_rows(part: ModelPart) -> Fault | None:
    # JAX leaves out steps for a dimension of size 1, so neither trace may have one row.
    return _compare(part, "rows", Proof(_ROWS), part.whole._replace(rows=2), part.whole._replace(rows=3))


@functools.lru_cache(maxsize=1024)
def across_tokens(part: ModelPart) -> Fault | None:
    """Whether a token's result needs more than that token. Reports and gradients do not count."""
    few, proof = _other_count(part.length), Proof(_DECODING, of_gradients=False)
    return _compare(part, "tokens", proof, part.whole, DeviceSizes(few, few), reports=False)


def in_decoding(part: ModelPart) -> Fault | None:
    """The same for a model that has trained, and so can only fail by needing rows of its own length."""
    return of_this_length(part) or across_tokens(part)


def of_this_length(part: ModelPart) -> Fault | None:
    return _failure(part, "tokens", part.whole)


def under_cp(part: ModelPart, cp: int) -> Fault | None:
    # What may be cut between any two tokens may be cut anywhere, so all meshes share one proof.
    return _cut_into(part, part.length) and _cut_into(part, 2 * cp) if cp > 1 else None


@functools.lru_cache(maxsize=1024)
def under_tp(part: ModelPart, tp: int, cp: int) -> Fault | None:
    blueprint, model = part.blueprint, part.blueprint.model
    ranks = tensor_axis_sizes(tp, model.kv_heads)
    finest = math.gcd(model.heads, *(size for *_, size in axes_split_by_tp(blueprint)))
    first = math.gcd(finest, model.kv_heads, *key_value_widths(blueprint).values())
    # Again the finest split is tried first. Past the key/value heads, `tp` splits all else further.
    for before, after, at_most in ((1, ranks["tp"], first), (ranks["tp"], tp, finest)):
        is_in_doubt = after > before and _split_further(part, before, at_most, 1)
        if is_in_doubt and (fault := _split_further(part, before, after, part.length // cp // after)):
            return fault
    return None


@functools.lru_cache(maxsize=1024)
def under_ep(part: ModelPart) -> Fault | None:
    experts = part.blueprint.model.experts
    other = part.whole._replace(experts=Fraction(_other_count(experts), experts))
    return _compare(part, "experts", Proof({"experts": 0}), part.whole, other)


@functools.lru_cache(maxsize=1024)
def _cut_into(part: ModelPart, pieces: int) -> Fault | None:
    other = part.length // pieces * _other_count(pieces)
    return _compare(part, "tokens", Proof(_CP), part.whole, DeviceSizes(other, other))


@functools.lru_cache(maxsize=1024)
def _split_further(part: ModelPart, before: int, after: int, tokens: int) -> Fault | None:
    """From `before` ranks to `after`, each of which has a multiple of `tokens` between the blocks."""
    splits_kv = after <= part.blueprint.model.kv_heads
    one = part.whole._replace(heads=Fraction(1, before), kv_heads=Fraction(1, before))
    heads = Fraction(_other_count(after // before), after)
    features = one._replace(heads=heads, kv_heads=heads if splits_kv else one.kv_heads)
    piece = tokens * _other_count(part.length // tokens)
    exchanges = _TP if splits_kv else _KV_COPY
    if not (fault := _compare(part, "both", Proof(exchanges), one, features._replace(piece=piece))):
        return None
    if fault.cause == "split twice" and fault.detail == "dot_general":
        return fault
    # Varying the features alone, and then the tokens, shows which of them are mixed, and often an earlier line.
    of_features = {name: takes for name, takes in exchanges.items() if takes == TERM}
    by_features = _compare(part, "features", Proof(of_features, takes_whole=True), one, features)
    by_tokens = _compare(part, "piece", Proof(exchanges, takes_whole=True), one, one._replace(piece=piece))
    return (by_tokens or by_features if fault.cause == "gradient" else by_features or by_tokens) or fault


def _other_count(count: int) -> int:
    """It shares no factor with `count`, so that no block of several entries divides both."""
    return next(other for other in itertools.count(2) if math.gcd(other, count) == 1)


def _compare(
    part: ModelPart, mixed: Mixed, proof: Proof, one: DeviceSizes, other: DeviceSizes, reports: bool = True
) -> Fault | None:
    traced_whole(part)
    if failure := _failure(part, mixed, one) or _failure(part, mixed, other):
        return failure  # The layer works at its real sizes, so the fault lies in needing those.
    streams = len(jax.tree.leaves(part.arguments(one)[-1]))
    with running_own_code(), sources.blaming_own_code(f"tracing the gradient of `{part.name}`"):
        wrong = proof.first_fault(_traced(part, one), _traced(part, other), slice(None if reports else streams))
    if not wrong:
        return None
    line, last = splits.line_of(wrong.where, __file__), wrong.where[-1] if wrong.where else None
    if last and str(last.source_info.name_stack).endswith(EXPERT_OUTPUT):
        return Fault(mixed, "misplaced", part.name, line, "run_experts")
    operation = splits.exchange_at(wrong.where) or (last.primitive.name if last else "")
    return Fault(mixed, wrong.cause, part.name, line, operation)


def _failure(part: ModelPart, mixed: Mixed, sizes: DeviceSizes) -> Fault | None:
    try:
        with running_own_code():
            _traced(part, sizes)
    except Exception as error:
        line = sources.line_at_fault(sources.lines_of(error)[::-1])
        return Fault(mixed, "fails", part.name, line, sources.summary_of(error))
    return None


def traced_whole(part: ModelPart) -> Any:
    """Any error in the user's code raises here."""
    adapted = " and with adapters, under which only `weight[...]` is an array," * bool(part.template.adapted)
    with running_own_code(), sources.blaming_own_code(f"tracing `{part.name}` on {part.length:,} tokens{adapted}"):
        return _traced(part, part.whole)


@functools.lru_cache(maxsize=64)
def _traced(part: ModelPart, sizes: DeviceSizes) -> Any:
    return jax.make_jaxpr(functools.partial(part.run, sizes))(*part.arguments(sizes))


def _values_of(module: nnx.Module) -> dict[str, Any]:
    variables = nnx.to_flat_state(nnx.state(module, nnx.Variable))
    return {".".join(map(str, path)): next(iter(jax.tree.leaves(variable)), None) for path, variable in variables}
