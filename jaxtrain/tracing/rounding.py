"""Keeps gradients in fp32, by skipping the cast with which autodiff rounds a gradient to its weight's type."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxtrain.tracing.replay import Replay


def before_rounding(eqns: list[JaxprEqn], results: Any) -> Any:
    """A tree of a trace's variables, with each one that is a cast from fp32 replaced by what was cast."""
    casts = (eqn for eqn in eqns if eqn.primitive.name == "convert_element_type")
    wider = {eqn.outvars[0]: eqn.invars[0] for eqn in casts if _is_fp32(eqn.invars[0])}
    return jax.tree.map(lambda var: wider.get(var, var) if isinstance(var, Var) else var, results)


def unrounded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function`, and returns each result as it was before its final cast from fp32."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = before_rounding(traced.jaxpr.eqns, list(traced.jaxpr.outvars))
    return jax.tree.unflatten(jax.tree.structure(shapes), Replay(traced, jax.tree.leaves(arguments)).compute(results))


def _is_fp32(value: Any) -> bool:
    return isinstance(value, Var) and value.aval.dtype == jnp.float32  # type: ignore[attr-defined]
