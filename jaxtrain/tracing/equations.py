"""Reads a jaxpr: which equations a value needs, and which of them multiply matrices."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

# A primitive that is missing here is assumed not to be element-wise.
ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp
    exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient sub tan
    tanh tanpi xor zeta""".split()  # noqa: SIM905
)
MATMULS = ("dot_general", "conv_general_dilated")


def needed_equations(eqns: list[JaxprEqn], results: Any, given: Iterable[Any] = ()) -> list[JaxprEqn]:
    """The equations that `results` depend on, not looking behind the `given` values."""
    known = set(given)
    wanted, needed = set(variables(results)) - known, []
    for eqn in reversed(eqns):
        if wanted.intersection(eqn.outvars):
            needed.append(eqn)
            wanted.update(var for var in eqn.invars if isinstance(var, Var) and var not in known)
    return needed[::-1]


def variables(tree: Any) -> list[Any]:
    """The variables among a tree's leaves, without the literals."""
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Var)]


def outputs_of(eqns: Iterable[JaxprEqn]) -> list[Any]:
    return [var for eqn in eqns for var in eqn.outvars]


def inputs_of(eqns: list[JaxprEqn], results: Any = ()) -> list[Any]:
    """What the equations and the results use but the equations do not make, in a repeatable order."""
    made = set(outputs_of(eqns))
    used = variables([[list(eqn.invars) for eqn in eqns], results])
    return [var for var in dict.fromkeys(used) if var not in made]


def all_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """A jaxpr's equations, including those in the bodies of loops and calls."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


def lies_in(eqn: JaxprEqn, *scopes: str) -> bool:
    """Whether it was traced inside one of these named scopes."""
    return any(scope in str(eqn.source_info.name_stack) for scope in scopes)


def multiplies(eqn: JaxprEqn) -> bool:
    """Whether it is a matmul, or holds one."""
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in MATMULS or any(map(multiplies, inner))


def summed_entries(eqn: Any) -> int:
    """A matmul's contracted size: how many products are summed into one entry of its result."""
    numbers, (left, right) = eqn.params["dimension_numbers"], (var.aval.shape for var in eqn.invars)
    if eqn.primitive.name == "dot_general":
        return math.prod(left[dimension] for dimension in numbers[0][0])
    return math.prod(right[dimension] for dimension in numbers.rhs_spec[1:])


def matmul_flops(eqn: Any) -> int:
    return 2 * summed_entries(eqn) * eqn.outvars[0].aval.size


def scan_operands(scan: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried. The rest are scanned."""
    # JAX's versions describe these differently, but what is scanned always has one more dimension outside.
    body = scan.params["jaxpr"].jaxpr
    unscanned, carried = (
        sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(*sides, strict=True))
        for sides in ((scan.invars, body.invars), (scan.outvars, body.outvars))
    )
    return unscanned - carried, carried
