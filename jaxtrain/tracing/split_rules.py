"""For each primitive, how its results are sharded over an axis, given how its operands are.

Each equation comes as a pair: traced at two sizes of that axis. So the dimension that differs between the two is the
one that is split, and any other difference means that the equation would depend on the split.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

from jaxtrain.tracing.equations import ELEMENTWISE

# The loops and calls that an equation is nested in, outermost first, and then the equation.
Where = tuple[Any, ...]
# A run is a stretch of a dimension that is sharded by itself: a sequence is one, and two rows flattened into one
# dimension are two. These are each run's lengths in the two traces. If they are equal, that run is replicated.
RunLengths = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Whole:
    """The same on every device."""

    is_zero: bool = False


@dataclasses.dataclass(frozen=True)
class Sharded:
    dimension: int
    runs: RunLengths | None
    """None if the value is the same all along the dimension, so that any runs will do."""


@dataclasses.dataclass(frozen=True)
class Partial:
    """Each device holds one term of a sum."""

    where: Where = dataclasses.field(default=(), compare=False)


@dataclasses.dataclass(frozen=True)
class Wrong:
    """It differs from what one device would compute."""

    cause: Literal["mixes", "depends on size", "split twice", "misplaced", "gradient"]
    where: Where = dataclasses.field(default=(), compare=False)


@dataclasses.dataclass(frozen=True)
class Arange:
    """An `arange` along the split dimension. It is valid only as an index into that dimension."""

    where: Where = dataclasses.field(compare=False)
    column: int = 0
    """Its place among the indices that it was joined with, and then their runs."""
    runs: RunLengths | None = None
    is_sign: bool = False
    """Whether it is only the test for a negative index, which never holds."""


Spread = Whole | Sharded | Partial | Wrong | Arange


class EquationPair(NamedTuple):
    """An equation of the first trace, and its twin in the second."""

    one: Any
    other: Any
    where: Where

    @property
    def name(self) -> str:
        return self.one.primitive.name

    def sizes(self, operand: int, dimension: int) -> tuple[int, int]:
        return self.one.invars[operand].aval.shape[dimension], self.other.invars[operand].aval.shape[dimension]

    def setting(self, key: str, dimension: int) -> tuple[int, int]:
        return self.one.params[key][dimension], self.other.params[key][dimension]

    def results(self, runs: RunLengths | None) -> list[Spread]:
        """Each result is sharded along the dimension that differs between the traces. If none does, it has mixed."""
        found = (by_shape(*twins, self.where) for twins in zip(self.one.outvars, self.other.outvars, strict=True))
        return [
            Sharded(it.dimension, runs) if isinstance(it, Sharded) else it if isinstance(it, Wrong) else self.mixes()[0]
            for it in found
        ]

    def all(self, state: Spread) -> list[Spread]:
        return [state] * len(self.one.outvars)

    def mixes(self) -> list[Spread]:
        return self.all(Wrong("mixes", self.where))


def by_shape(one: Any, other: Any, where: Where = ()) -> Spread:
    """A variable's state from its two shapes alone: replicated, or sharded as a single run."""
    if one.aval.ndim != other.aval.ndim:
        return Wrong("depends on size", where)
    sizes = list(zip(one.aval.shape, other.aval.shape, strict=True))
    dimensions = [dimension for dimension, (a, b) in enumerate(sizes) if a != b]
    if len(dimensions) > 1:
        return Wrong("split twice", where)
    return Sharded(dimensions[0], (sizes[dimensions[0]],)) if dimensions else Whole()


def as_wrong(state: Spread, where: Where) -> Wrong:
    """For a state that cannot be used at `where`. The fault lies where it was made, if that is known."""
    if isinstance(state, Wrong | Partial | Arange):
        cause = (
            state.cause if isinstance(state, Wrong) else "mixes" if isinstance(state, Partial) else "depends on size"
        )
        return Wrong(cause, state.where or where)  # type: ignore[arg-type]
    return Wrong("misplaced", where)


def agree(states: Sequence[Spread]) -> tuple[bool, RunLengths | None]:
    """Whether all the sharded states have the same runs, and those runs."""
    found = {state.runs for state in states if isinstance(state, Sharded) and state.runs}
    return len(found) < 2, next(iter(found), None)


def apply(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    """The states of the results. Whatever is not known to be right is wrong."""
    if any(isinstance(state, Arange) for state in states) and (found := _of_arange(pair, states)):
        return found
    if faults := [state for state in states if isinstance(state, Wrong)] + [
        it for it in states if isinstance(it, Arange)
    ]:
        # A mean divides its sum by a constant that follows the size, and is better named for the sum.
        sums = [state for state in states if isinstance(state, Partial) and not faults[0].where]
        return pair.all(as_wrong([*sums, *faults][0], pair.where))
    if any(isinstance(state, Partial) for state in states):
        return _of_partial(pair, states)
    if pair.name == "new_ref":  # What is written into it later cannot be followed.
        return pair.mixes()
    if not _have_same_settings(pair):
        return pair.all(Wrong("depends on size", pair.where))
    if not any(isinstance(state, Sharded) for state in states):
        return _of_whole(pair, states)
    if rule := _RULES.get("scatter" if pair.name.startswith("scatter") else pair.name):
        return rule(pair, states)
    return _apart_from(pair, states, _worked_along(pair))


# These only move entries, so zeros stay zeros and partial sums stay partial sums.
_MOVES = frozenset(
    """broadcast_in_dim concatenate copy device_put name optimization_barrier pad reshape rev sharding_constraint slice
    split squeeze stack stop_gradient tile transpose unstack xla_metadata_value""".split()  # noqa: SIM905
)
_LAST_TWO = ("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve")
# These parameters hold shapes, which differ between the traces, so each primitive's own rule compares them.
_BOUNDS = "start_indices", "limit_indices"
_SIZED = frozenset({"shape", "new_sizes", "sizes", "slice_sizes", "reps", "feature_group_count", *_BOUNDS})


def _have_same_settings(pair: EquationPair, ignored: Collection[str] = _SIZED) -> bool:
    plain = (key for key, value in pair.one.params.items() if isinstance(value, int | float | tuple))
    # As text, so that NaN equals itself.
    return all(repr(pair.one.params[key]) == repr(pair.other.params[key]) for key in plain if key not in ignored)


def _worked_along(pair: EquationPair) -> Collection[int] | None:
    """The operands' dimensions along which a primitive mixes entries; None if it may be any."""
    name, settings = pair.name, pair.one.params
    last = pair.one.invars[0].aval.ndim - 1
    if name in _LAST_TWO:
        return last - 1, last
    if name == "fft":
        return range(last, last - len(settings["fft_lengths"]), -1)
    if name in ("rev", "reduce"):
        return settings["dimensions"]
    if name.startswith("reduce_window"):
        keys = "window_dimensions", "window_strides", "base_dilation", "padding"
        return [at for at, each in enumerate(zip(*map(settings.get, keys), strict=True)) if each != (1, 1, 1, (0, 0))]
    if name == "pad":
        return [at for at, padding in enumerate(settings["padding_config"]) if any(padding)]
    if name in ELEMENTWISE or name in ("bitcast_convert_type", "random_bits", "random_fold_in", "random_split"):
        return ()
    if name.startswith(("reduce_", "argm")) and "axes" in settings:
        return settings["axes"]
    if name.startswith("cum") or name in ("top_k", "approx_top_k", "sort", "unstack", "lu_pivots_to_permutation"):
        return [settings.get("axis", settings.get("dimension", settings.get("reduction_dimension", last))) % (last + 1)]
    return () if name in _MOVES else None


def _apart_from(pair: EquationPair, states: list[Spread], mixed: Collection[int] | None) -> list[Spread]:
    """For a primitive that mixes entries only along the `mixed` dimensions."""
    are_alike, runs = agree(states)
    if mixed is None or not are_alike or any(isinstance(it, Sharded) and it.dimension in mixed for it in states):
        return pair.mixes()
    return pair.results(runs)


def _of_whole(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    shaped = [by_shape(*twins, pair.where) for twins in zip(pair.one.outvars, pair.other.outvars, strict=True)]
    if all(isinstance(state, Whole) for state in shaped) and _have_same_settings(pair, ignored=()):
        keeps_zero = pair.name in _MOVES or pair.name == "convert_element_type"
        return pair.all(Whole(keeps_zero and all(state == Whole(is_zero=True) for state in states)))
    if isinstance(result := shaped[0], Sharded):
        if pair.name == "iota" and pair.one.params["dimension"] == result.dimension:
            return [Arange(pair.where)]
        if pair.name in ("broadcast_in_dim", "iota"):
            return pair.results(None)
        if pair.name == "tile":
            return pair.results(None if pair.sizes(0, result.dimension) == (1, 1) else result.runs)
    return pair.all(Wrong("depends on size", pair.where))


def _of_partial(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    """A partial sum stays one under any primitive that is linear in it."""
    name, first = pair.name, next(state for state in states if isinstance(state, Partial))
    are_terms = [isinstance(state, Partial) or state == Whole(is_zero=True) for state in states]
    are_whole = [isinstance(state, Whole) for state in states]
    if name in ("mul", "dot_general"):
        is_linear = any(are_whole)
    elif name in ("div", "gather", "dynamic_slice"):
        is_linear = all(are_whole[1:])
    elif name == "select_n":
        is_linear = are_whole[0] and all(are_terms[1:])
    elif name == "convert_element_type":
        before, after = (var.aval.dtype.kind in "iub" for var in (*pair.one.invars, *pair.one.outvars))
        is_linear = pair.one.outvars[0].aval.dtype != bool and before >= after
    else:
        is_linear = all(are_terms) and (
            name in _MOVES or name in ("add", "add_any", "sub", "neg", "reduce_sum", "cumsum")
        )
    return pair.all(first if is_linear and _have_same_settings(pair, ignored=()) else as_wrong(first, pair.where))


def _of_arange(pair: EquationPair, states: list[Spread]) -> list[Spread] | None:
    """Follows `x[jnp.arange(len(x)), chosen]` from the `arange` to the gather or the scatter."""
    at, arange = next((at, state) for at, state in enumerate(states) if isinstance(state, Arange))
    name, others = pair.name, [*states[:at], *states[at + 1 :]]
    if arange.is_sign:
        return [states[1]] if name == "select_n" and at == 0 else None
    if not all(isinstance(state, Whole | Sharded) for state in others):
        return None
    counted: Any = by_shape(pair.one.invars[at], pair.other.invars[at])
    if name == "lt" and states == [arange, Whole(is_zero=True)]:
        return [dataclasses.replace(arange, is_sign=True)]
    if name in ("broadcast_in_dim", "convert_element_type", "reshape") and arange == Arange(()):
        moved = apply(pair, [counted])[0]
        return [arange] if isinstance(moved, Sharded) and moved.runs == counted.runs else None
    if name == "concatenate" and arange == Arange(()):
        last, (are_alike, runs) = pair.one.invars[0].aval.ndim - 1, agree(others)
        are_columns = all(pair.sizes(number, last) == (1, 1) for number in range(len(states)))
        return [Arange(arange.where, at, runs)] if are_alike and are_columns else None
    if (name == "gather" or name.startswith("scatter")) and at == 1 and isinstance(operand := states[0], Sharded):
        indexed = _indexed_dimensions(pair)[arange.column]
        if operand.dimension == indexed and (pair.sizes(0, indexed),) == counted.runs:
            return _apart_from(pair, [*others, Sharded(indexed, arange.runs)], ())
    return None


def _runs_of(pair: EquationPair, states: list[Spread], operand: int, dimension: int) -> RunLengths:
    return getattr(states[operand], "runs", None) or (pair.sizes(operand, dimension),)


def _reshape(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    """The runs keep their places in memory, and must fall along one dimension of the result."""
    given: Any = states[0]
    (result,) = pair.results(None)
    if not isinstance(result, Sharded) or pair.one.params["dimensions"] is not None:
        return pair.mixes()
    sides = (pair.one.invars[0].aval.shape, given.dimension), (pair.one.outvars[0].aval.shape, result.dimension)
    (outer, inner), (new_outer, new_inner) = ((math.prod(it[:at]), math.prod(it[at + 1 :])) for it, at in sides)
    if given.runs is None and new_outer % outer == 0 and new_inner % inner == 0:
        return [result]
    common = math.gcd(outer, new_outer)
    flat = [(a * inner, b * inner) for a, b in _runs_of(pair, states, 0, given.dimension)] * (outer // common)
    own = flat[: len(flat) // (new_outer // common)]
    if own * (new_outer // common) != flat or any(length % new_inner for run in set(own) for length in run):
        return pair.mixes()
    return pair.results(tuple((a // new_inner, b // new_inner) for a, b in own))


def _between(pair: EquationPair, given: Any, start: tuple[int, int], stop: tuple[int, int]) -> Spread:
    """A stretch of the split dimension, which must be whole runs."""
    runs = _runs_of(pair, [given], 0, given.dimension)
    edges = list(itertools.accumulate(runs, lambda edge, run: (edge[0] + run[0], edge[1] + run[1]), initial=(0, 0)))
    if start not in edges or stop not in edges:
        return pair.mixes()[0]
    inside = runs[edges.index(start) : edges.index(stop)]
    return Whole() if all(a == b for a, b in inside) else Sharded(given.dimension, given.runs and inside)


def _slice(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    given: Any = states[0]
    at, strides = given.dimension, pair.one.params["strides"]
    part = _between(pair, given, *(pair.setting(key, at) for key in _BOUNDS))
    bounds = (pair.setting(key, it) for key in _BOUNDS for it in range(pair.one.invars[0].aval.ndim) if it != at)
    return pair.mixes() if any(a != b for a, b in bounds) or (strides and strides[at] > 1) else [part]


def _split(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    given: Any = states[0]
    if given.dimension != pair.one.params["axis"]:
        return pair.results(given.runs)
    edges = zip(*(itertools.accumulate(it.params["sizes"], initial=0) for it in (pair.one, pair.other)), strict=True)
    return [_between(pair, given, *span) for span in itertools.pairwise(edges)]


def _concatenate(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    at = pair.one.params["dimension"]
    if not any(isinstance(state, Sharded) and state.dimension == at for state in states):
        return _apart_from(pair, states, [at])
    return pair.results(tuple(run for number in range(len(states)) for run in _runs_of(pair, states, number, at)))


def _tile(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    given: Any = states[0]
    times, other_times = pair.setting("reps", given.dimension)
    return pair.results(given.runs and given.runs * times) if times == other_times else pair.mixes()


def _reduce_sum(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    given: Any = states[0]
    return _summed(pair, states) if given.dimension in pair.one.params["axes"] else pair.results(given.runs)


def _summed(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    """A sum over the split dimension is a partial sum, unless a replicated run would be counted on every device."""
    are_alike, runs = agree(states)
    return [Partial(pair.where)] if are_alike and all(a != b for a, b in runs or ()) else pair.mixes()


def _dot_general(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    summed = zip(states, pair.one.params["dimension_numbers"][0], strict=True)
    if any(isinstance(state, Sharded) and state.dimension in dimensions for state, dimensions in summed):
        return _summed(pair, states)
    results = pair.results(agree(states)[1])
    return results if isinstance(results[0], Wrong) else _apart_from(pair, states, ())


def _convolution(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    """A convolution may be sharded by rows, by whole groups of features, or by output features if it has one group."""
    numbers, groups = pair.one.params["dimension_numbers"], pair.one.params["feature_group_count"]
    by_row, by_input, by_output = numbers.lhs_spec[0], numbers.lhs_spec[1], numbers.rhs_spec[0]
    split = tuple(getattr(state, "dimension", None) for state in states)
    if pair.one.params["batch_group_count"] > 1:
        return pair.mixes()
    if split == (by_row, None) or (split == (None, by_output) and groups == 1):
        return _apart_from(pair, states, ())
    if split != (by_input, by_output):
        return pair.mixes()

    def in_groups(operand: int, dimension: int) -> list[tuple[float, float]]:
        width = pair.sizes(operand, dimension)[0] / groups
        return [(a / width, b / width) for a, b in _runs_of(pair, states, operand, dimension)]

    inputs = in_groups(0, by_input)
    if inputs != in_groups(1, by_output) or any(count % 1 for run in inputs for count in run):
        return pair.mixes()
    return pair.results(_runs_of(pair, states, 1, by_output))


def _indexed_dimensions(pair: EquationPair) -> Sequence[int]:
    numbers = pair.one.params["dimension_numbers"]
    return numbers.start_index_map if pair.name == "gather" else numbers.scatter_dims_to_operand_dims


def _gather(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    """Also a dynamic slice, whose start is moved to 0 along a dimension that it takes whole."""
    if isinstance(operand := states[0], Sharded):
        at, numbers = operand.dimension, pair.one.params.get("dimension_numbers")
        is_taken_whole = pair.setting("slice_sizes", at) == pair.sizes(0, at)
        is_indexed = numbers and at in numbers.start_index_map
        if is_indexed or not (is_taken_whole or (numbers and at in numbers.operand_batching_dims)):
            return pair.mixes()
    return _apart_from(pair, states, ())


def _scatter(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    operand, _, updates = states
    if operand == Whole(is_zero=True) and pair.name in ("scatter-add", "scatter_add"):
        return _summed(pair, states)
    if (
        isinstance(operand, Sharded)
        and isinstance(updates, Sharded)
        and operand.dimension not in _indexed_dimensions(pair)
    ):
        return _apart_from(pair, states, ())
    return pair.mixes()


def _dynamic_update_slice(pair: EquationPair, states: list[Spread]) -> list[Spread]:
    operand = states[0]
    covers_it = isinstance(operand, Sharded) and pair.sizes(0, operand.dimension) == pair.sizes(1, operand.dimension)
    return _apart_from(pair, states, () if covers_it else None)


_RULES: dict[str, Callable[[EquationPair, list[Spread]], list[Spread]]] = {
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "dynamic_slice": _gather,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "optimization_barrier": lambda pair, states: states,
    "reduce_sum": _reduce_sum,
    "reshape": _reshape,
    "scatter": _scatter,
    "slice": _slice,
    "split": _split,
    "tile": _tile,
}
