"""Runs a traced function again, a few equations at a time, so that values can be changed on the way."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jaxtrain.tracing.equations import inputs_of, needed_equations, outputs_of


class Replay:
    def __init__(self, closed: Any, arguments: Sequence[Any]) -> None:
        self.jaxpr = jaxpr = closed.jaxpr
        self.eqns = needed_equations(jaxpr.eqns, jaxpr.outvars)
        self.values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [self.values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    def run(self, eqns: list[JaxprEqn], instead: Mapping[Any, Any] | None = None) -> list[Any]:
        """Runs the equations and returns all their outputs. `instead` replaces some inputs, for this call only."""
        given, made = {var: self.values[var] for var in inputs_of(eqns)} | dict(instead or {}), outputs_of(eqns)
        part = self.jaxpr.replace(constvars=[], invars=list(given), outvars=made, eqns=eqns)
        results = jax.core.eval_jaxpr(part, [], *given.values())
        self.values.update(zip(made, results, strict=True))
        return results

    def compute(self, atoms: Sequence[Any]) -> list[Any]:
        """The values of `atoms`, after running the equations that they need and that have not run yet."""
        self.run(needed_equations(self.eqns, list(atoms), given=self.values))
        return self.read(atoms)
