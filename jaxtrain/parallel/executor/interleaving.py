"""Orders ZeRO's all-gathers and reduce-scatters among a layer's matmuls, so that they overlap.

A GPU runs one collective at a time. Left alone, XLA puts ZeRO's at the end of the layer, where no work is left to hide
them. So barriers queue them: first the prefetch of the next layer's weights, then each gradient as it is made. The
collectives that the layer waits for, such as `tp`'s, cut it into stretches of work. Each stretch has a queue of its
own, which must be empty when the stretch ends.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import ZERO
from jaxtrain.tracing.equations import lies_in, multiplies, needed_equations, outputs_of, variables
from jaxtrain.tracing.replay import Replay

Function = TypeVar("Function", bound=Callable[..., Any])
Equations = list[JaxprEqn]
_SCOPE = "beside_the_layer"


def beside_the_layer(function: Function) -> Function:
    """Marks ZeRO's prefetch and gradient reduction, which the layer does not wait for."""
    return jax.named_call(function, name=_SCOPE)


def interleaved(one_layer: Function) -> Function:
    """`one_layer`, with those barriers. Use it inside `shard_map`."""
    if collectives.ranks(ZERO) == 1:
        return one_layer

    def arranged(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(one_layer, return_shape=True)(*arguments)
        replay = Replay(traced, jax.tree.leaves(arguments))
        for earlier, later in _waits(replay.eqns):
            tied = list(dict.fromkeys([*outputs_of(earlier), *(var for eqn in later for var in variables(eqn.invars))]))
            replay.values.update(zip(tied, lax.optimization_barrier(replay.compute(tied)), strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), replay.compute(traced.jaxpr.outvars))

    return cast(Function, arranged)


def _waits(eqns: Equations) -> Iterator[tuple[Equations, Equations]]:
    """Pairs of some collectives and the equations that must wait for them, in program order."""
    beside = [eqn for eqn in eqns if _is_beside(eqn)]
    own = [eqn for eqn in eqns if not _is_beside(eqn)]
    place = {id(eqn): index for index, eqn in enumerate(own)}
    ends = list(_ends(own))
    stretches = [_Stretch(own[start:stop]) for start, stop in itertools.pairwise([0, *ends, len(own)])]

    def ready_at(transfer: JaxprEqn) -> int:
        return max((place.get(id(source), 0) for source in needed_equations(eqns, transfer.invars)), default=0)

    for eqn in sorted((eqn for eqn in beside if eqn.primitive.name == "reduce_scatter"), key=ready_at):
        stretches[bisect.bisect(ends, ready := ready_at(eqn))].add_reduction(eqn, own[ready])
    for eqn in sorted((eqn for eqn in beside if eqn.primitive.name == "all_gather"), key=_bytes, reverse=True):
        max(stretches, key=lambda stretch: stretch.work_a_byte(eqn)).gathers.append(eqn)

    gathered: Equations = []
    sums: Equations = []
    for stretch, end in itertools.zip_longest(stretches, ends):
        # An all-reduce of statistics must end before an all-gather starts, or it would stall the matmuls above that.
        if sums and stretch.gathers:
            yield sums, stretch.gathers
            sums = []
        # XLA would combine the all-gathers of all stretches into one, if none waited for another.
        if gathered and stretch.gathers:
            yield gathered, stretch.gathers
        if stretch.gathers and end is not None and (counting := stretch.counting_for(own[end])):
            yield stretch.gathers, counting
        queue = [stretch.gathers, *([eqn] for eqn in stretch.reductions), [] if end is None else [own[end]]]
        yield from itertools.pairwise(filter(None, queue))
        gathered = stretch.gathers or gathered
        if end is not None and own[end].primitive.name == "psum":
            sums.append(own[end])


def _ends(eqns: Equations) -> Iterator[int]:
    """Where each stretch ends. An all-gather that needs none of its matmuls is no end: XLA merges it with the last."""
    start = 0
    for index, eqn in enumerate(eqns):
        if _is_an_exchange(eqn):
            stretch = eqns[start:index]
            overtakes = any(map(_is_a_kernel, stretch)) and not any(
                map(_is_a_kernel, needed_equations(stretch, eqn.invars))
            )
            if not (overtakes and eqn.primitive.name == "all_gather"):
                yield index
                start = index + 1


class _Stretch:
    def __init__(self, eqns: Equations) -> None:
        self._eqns = self._over_gathers = eqns
        self.gathers: Equations = []
        self.reductions: Equations = []

    def add_reduction(self, reduction: JaxprEqn, last_needed: JaxprEqn) -> None:
        """The all-gathers go first in the queue, so only the work before the first gradient can hide them."""
        if not self.reductions:
            self._over_gathers = [*itertools.takewhile(lambda eqn: eqn is not last_needed, self._eqns), last_needed]
        self.reductions.append(reduction)

    def counting_for(self, exchange: JaxprEqn) -> Equations:
        """For a collective of token counts: the equations that start to count, just after the router's matmul.

        XLA's scheduler overestimates a cumsum's time, and would overlap an all-gather with it in place of the matmuls.
        """
        if not all(jnp.issubdtype(var.aval.dtype, jnp.integer) for var in variables(exchange.invars)):
            return []
        needed = needed_equations(self._eqns, exchange.invars)
        results = set(outputs_of(list(filter(multiplies, needed))[-1:]))
        return [eqn for eqn in needed if results & set(variables(eqn.invars))]

    def work_a_byte(self, further: JaxprEqn) -> float:
        """How well it could hide one more all-gather. A kernel's work is taken to be the size of its operands."""
        kernels = (eqn for eqn in self._over_gathers if _is_a_kernel(eqn) and not _is_an_exchange(eqn))
        work = sum(var.aval.size for eqn in kernels for var in variables([eqn.invars, eqn.outvars]))
        return work / sum(map(_bytes, [*self.gathers, further]))


def _is_beside(eqn: JaxprEqn) -> bool:
    return lies_in(eqn, _SCOPE)


def _is_a_kernel(eqn: JaxprEqn) -> bool:
    """A matmul, or a call of a fused kernel. A plain `jit` call is only one of JAX's small functions."""
    return multiplies(eqn) or (eqn.primitive.name != "jit" and any(jaxprs_in_params(eqn.params)))


def _is_an_exchange(eqn: JaxprEqn) -> bool:
    """A collective that the layer waits for. A ring's `ppermute` overlaps with compute, so it is none."""
    return collectives.communicates(eqn) and eqn.primitive.name != "ppermute"


def _bytes(transfer: JaxprEqn) -> int:
    return max(var.aval.size * var.aval.dtype.itemsize for var in variables([transfer.invars, transfer.outvars]))
