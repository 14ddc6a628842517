"""Holds XLA to a pairing of collectives and kernels, with a barrier between each pairing and the next.

Left alone, XLA merges all-gathers that could each have hidden under a matmul, and spends the matmuls that could have
hidden one collective on another.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxtrain.parallel.overlap.pairing import Pairing, TaskSet, pair_up
from jaxtrain.parallel.overlap.tasks import find_tasks
from jaxtrain.tracing.equations import inputs_of, outputs_of, variables
from jaxtrain.tracing.replay import Replay

# XLA folds these into the matmul next to them, which a barrier in between would prevent.
_RELABELS = "reshape", "name"
_FOLDED_AFTER = *_RELABELS, "add", "add_any", "slice"


def overlapped(precision: str, one_layer: Callable[..., Any]) -> Callable[..., Any]:
    """`one_layer`, with those barriers. Use it inside `shard_map`."""

    def arranged(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(one_layer, return_shape=True)(*arguments)
        replay = Replay(traced, jax.tree.leaves(arguments))
        _Arranger(replay, precision).run()
        return jax.tree.unflatten(jax.tree.structure(shapes), replay.compute(traced.jaxpr.outvars))

    return arranged


class _Arranger:
    def __init__(self, replay: Replay, precision: str) -> None:
        self._replay = replay
        self._tasks, self._bodies, self._needs = find_tasks(replay.eqns, precision)
        self._maker = {var: eqn for eqn in replay.eqns for var in eqn.outvars}
        self._users = collections.defaultdict(list)
        for eqn in replay.eqns:
            for var in variables(eqn.invars):
                self._users[var].append(eqn)
        self._done: TaskSet = 0

    def run(self) -> None:
        pairings = pair_up(self._tasks).pairings
        for pairing, following in itertools.zip_longest(pairings, pairings[1:]):
            self._done |= self._tasks[pairing.collective].needs | sum(1 << kernel for kernel in pairing.kernels)
            results = [self._after_folding(var) for kernel in pairing.kernels for var in self._results_of(kernel)]
            self._done |= 1 << pairing.collective
            self._barrier([*self._results_of(pairing.collective), *results], self._gates(following, pairing.collective))

    def _barrier(self, results: list[Any], paths: list[list[Any]]) -> None:
        tied, values = list(dict.fromkeys([*results, *(path[-1] for path in paths)])), self._replay.values
        values.update(zip(tied, lax.optimization_barrier(self._replay.compute(tied)), strict=True))
        for var in (var for path in paths for var in path if var not in tied):
            values.pop(var, None)  # To be made again, from what has passed the barrier.

    def _gates(self, pairing: Pairing | None, previous: int) -> list[list[Any]]:
        """What holds back a pairing's tasks. Those that need the previous collective wait in any case."""
        if pairing is None:
            return []
        paths = [[var] for var in inputs_of(self._bodies[pairing.collective])]
        ready = self._done | self._tasks[pairing.collective].needs
        paths += [self._gate(kernel) for kernel in pairing.kernels if not self._tasks[kernel].needs & ~ready]
        return [path for path in paths if path and not self._needs.get(path[-1], 0) >> previous & 1]

    def _gate(self, kernel: int) -> list[Any]:
        """The path back to the one value by which a kernel is held back: a weight or a scale, if it has one.

        Its other operands can then be prepared while the collective runs.
        """
        operands = (var for var in inputs_of(self._bodies[kernel]) if jnp.issubdtype(var.aval.dtype, jnp.floating))
        paths = [self._before_folding(var) for var in operands if var.aval.ndim > 1]
        return min(paths, key=lambda path: (bool(self._needs.get(path[-1])), path[-1].aval.size), default=[])

    def _before_folding(self, var: Any) -> list[Any]:
        eqn = self._maker.get(var)
        sources = variables(eqn.invars) if eqn else []
        if eqn and eqn.primitive.name in _RELABELS and sources:
            return [var, *self._before_folding(sources[0])]
        if eqn and eqn.primitive.name == "mul":  # An FP8 operand is its values times a scale.
            return [var, *[source for source in sources if not source.aval.ndim][:1]]
        return [var]

    def _after_folding(self, var: Any) -> Any:
        if len(self._users[var]) != 1 or (eqn := self._users[var][0]).primitive.name not in _FOLDED_AFTER:
            return var
        return var if self._needs[eqn.outvars[0]] & ~self._done else self._after_folding(eqn.outvars[0])

    def _results_of(self, task: int) -> list[Any]:
        """Without the values that only its own equations read."""
        body = self._bodies[task]
        own, returned = set(map(id, body)), set(variables(self._replay.jaxpr.outvars))
        return [var for var in outputs_of(body) if var in returned or not own.issuperset(map(id, self._users[var]))]
