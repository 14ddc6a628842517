"""Finds where a model breaks the one rule: outside `ops`, treat each row, token, head and expert by itself.

Each part is traced with `PlainOperations` at its real sizes, and again with one axis at another size.
`tracing.splits` then proves that the axis may be split, or names the first equation that stands in the way.
"""

import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction

import jax

from jaxtrain.model.blueprint import Blueprint
from jaxtrain.parallel.layout import axes_split_by_tp, tensor_axis_sizes
from jaxtrain.parallel.one_rule import model_parts
from jaxtrain.parallel.one_rule.mixing_faults import Fault, Mixed
from jaxtrain.parallel.one_rule.model_parts import (
    OUTPUTS,
    ModelPart,
    exchanges_in,
    parts_of,
    recurs,
    traced,
    traced_whole,
)
from jaxtrain.parallel.one_rule.plain_operations import EXPERT_OUTPUT
from jaxtrain.parallel.stream import DeviceSizes
from jaxtrain.tracing import sources, splits
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.splits import TERM, WHOLE, Proof

ROW, SEQUENCE, HEADS = 0, 1, 2

# For each way to split: the exchanges that act along it, and what each takes.
_ROWS = dict.fromkeys(OUTPUTS.values(), ROW) | {"report": TERM}
_DECODING = dict.fromkeys([*OUTPUTS.values(), "recur starts", "recur input"], SEQUENCE) | {"recur output": WHOLE}
_TOKEN_SUMS = {"report": TERM, "sum_over sequence": TERM}
_CP = _DECODING | _TOKEN_SUMS
_RECURRENCE = {"recur input": WHOLE, "recur weight": WHOLE, "recur output": HEADS}
_FEATURES = dict.fromkeys(["project_out", "sum_over heads", "run_experts"], TERM)
_KV_COPY = _TOKEN_SUMS | _FEATURES | {"output": SEQUENCE, "gather": SEQUENCE, "output heads": HEADS}
_TP = _KV_COPY | {"sum_over kv_heads": TERM, "output kv_heads": HEADS}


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
    if not exchanges_in(traced_whole(part), "expert rows"):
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


def works_along_rows(part: ModelPart) -> bool:
    """Whether its own code is given a row's tokens together, and so may cut them into chunks or pad them."""
    return recurs(part) or bool(across_tokens(part))


def in_decoding(part: ModelPart) -> Fault | None:
    """The same for a model that has trained, and so can only fail by needing rows of its own length."""
    return of_this_length(part) or across_tokens(part)


def of_this_length(part: ModelPart) -> Fault | None:
    return _failure(part, "tokens", part.whole)


def under_cp(part: ModelPart, cp: int, tp: int) -> Fault | None:
    # What may be cut between any two tokens may be cut anywhere, so all meshes share one proof.
    return (_cut_into(part, part.length) and _cut_into(part, 2 * cp)) or _recurring_by_heads(part, cp, tp)


@functools.lru_cache(maxsize=1024)
def _recurring_by_heads(part: ModelPart, cp: int, tp: int) -> Fault | None:
    """Under `cp`, a rank runs the step of `ops.recur` on a share of the heads that `tp` leaves it."""
    sizes = DeviceSizes.under_tp(part.blueprint, 1, part.length, tp)
    if not recurs(part) or _failure(part, "features", sizes):  # Then `tp` is at fault.
        return None
    for name, dimension in (("recur input", HEADS), ("recur weight", 0)):
        for eqn in exchanges_in(traced(part, sizes), name):
            if (heads := eqn.invars[0].aval.shape[dimension]) % cp:
                line = splits.line_of((eqn,), model_parts.__file__)
                return Fault("recurring heads", "does not divide", part.name, line, str(heads))
    other = part.whole._replace(recurring_heads=Fraction(_other_count(cp), cp))
    return _compare(part, "recurring heads", Proof(_RECURRENCE), part.whole, other)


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
    streams = len(jax.tree.leaves(part.arguments(one)[-1])) if part.group and not reports else None
    with running_own_code(), sources.blaming_own_code(f"tracing the gradient of `{part.name}`"):
        wrong = proof.first_fault(traced(part, one), traced(part, other), slice(streams))
    if not wrong:
        return None
    line, last = splits.line_of(wrong.where, model_parts.__file__), wrong.where[-1] if wrong.where else None
    if last and str(last.source_info.name_stack).endswith(EXPERT_OUTPUT):
        return Fault(mixed, "misplaced", part.name, line, "run_experts")
    operation = splits.exchange_at(wrong.where) or (last.primitive.name if last else "")
    return Fault(mixed, wrong.cause, part.name, line, operation)


def _failure(part: ModelPart, mixed: Mixed, sizes: DeviceSizes) -> Fault | None:
    try:
        with running_own_code():
            traced(part, sizes)
    except Exception as error:
        line = sources.line_at_fault(sources.lines_of(error)[::-1])
        return Fault(mixed, "fails", part.name, line, sources.summary_of(error))
    return None
