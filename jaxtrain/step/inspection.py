"""What a user's traced function does: whether it is elementwise, whether it loops, and a fingerprint of it."""

import hashlib
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from jaxtrain.tracing.equations import ELEMENTWISE, all_equations

_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "cond"})
_CONTROL_FLOW = frozenset({"while", "scan", "cond"})


def _all_scalars(atoms: Any) -> bool:
    return not any(atom.aval.shape for atom in atoms)


def is_elementwise(jaxpr: Any) -> bool:
    """Whether each entry of a result comes only from scalars and the same entry of the arguments."""

    def keeps_entries_apart(eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        if not _all_scalars(atom for atom in eqn.invars if not isinstance(atom, Var)):
            return False
        if name in _CALLS:
            return all(map(is_elementwise, jaxprs_in_params(eqn.params)))
        if name == "broadcast_in_dim":
            return _all_scalars(eqn.invars)
        return name in ELEMENTWISE or _all_scalars([*eqn.invars, *eqn.outvars])

    return _all_scalars(jaxpr.constvars) and all(map(keeps_entries_apart, jaxpr.eqns))


def has_control_flow(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in _CONTROL_FLOW for eqn in all_equations(jaxpr))


def fingerprint(closed: Any) -> str:
    """Of the operations, their wiring and their constants, but not of the shapes. Another JAX may give another."""
    described = [list(map(_bytes_of, closed.consts)), _describe(closed.jaxpr)]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _describe(jaxpr: Any) -> list[Any]:
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def named(atoms: Any) -> list[Any]:
        return [numbers.setdefault(x, len(numbers)) if isinstance(x, Var) else _bytes_of(x.val) for x in atoms]

    def line(eqn: JaxprEqn) -> tuple[Any, ...]:
        settings = sorted((key, str(x)) for key, x in eqn.params.items() if isinstance(x, int | float | np.dtype))
        inner = list(map(_describe, jaxprs_in_params(eqn.params)))
        return eqn.primitive.name, settings, inner, named(eqn.invars), named(eqn.outvars)

    return [*map(line, jaxpr.eqns), named(jaxpr.outvars)]


def _bytes_of(constant: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
