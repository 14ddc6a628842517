"""Expert parallelism: every token reaches its experts, wherever they live, and none is dropped.

A capacity would drop different tokens on different layouts, and a buffer for the worst case is `ep` times too large.
So a rank takes as many tokens as its buffers hold, and the rest wait for later rounds.
In the names, t is tokens, c a token's choices and d the hidden width.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxtrain.kernels.blocks import Blocks, sort_into_blocks
from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert.exchange import EP, Exchange, Routed, there_and_back
from jaxtrain.parallel.expert.rounds import FIRST, Queue, Round, first_round_of, later_round_of, line_up
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.tracing.loops import repeat
from jaxtrain.tracing.saving import keep

# (this rank's expert weights, rows sorted into blocks, each row's gate, the blocks) → the outputs times the gates
Compute = Callable[[Any, Array, Array, Blocks], Array]


@dataclasses.dataclass(frozen=True)
class Experts:
    compute: Compute
    here: int
    """How many this rank holds."""
    block_size: Callable[[int, int], int]
    exchange: Exchange
    in_halves: bool = False


class Inputs(NamedTuple):
    """The arguments that get a gradient."""

    weights: Any
    x_td: Array
    gates_tc: Array


def apply_experts(experts: Experts, inputs: Inputs, chosen_tc: Array) -> Array:
    """For each token, the sum of its experts' outputs times their gates. A choice past the last expert is none."""
    if (ranks := collectives.ranks(EP)) == 1:
        return _on_this_rank(experts, inputs, chosen_tc, chosen_tc.size, chosen_tc.size)
    (tokens, choices), count = chosen_tc.shape, experts.here * ranks
    parts = 2 if experts.in_halves and tokens % 2 == 0 else 1
    first = first_round_of(experts.exchange, tokens // parts, choices, count)
    later, window = later_round_of(experts.exchange, tokens, choices, count)

    queue = keep(line_up(chosen_tc, experts.here, parts, first, window), "decision")
    inputs, late_td = _later_rounds(experts, later, inputs, queue)
    pieces = (jnp.split(each, parts) for each in (inputs.x_td, inputs.gates_tc, _due(experts, queue, FIRST)))
    outs = [
        _round(experts, first, Inputs(inputs.weights, x, gates), due) for x, gates, due in zip(*pieces, strict=True)
    ]
    return jnp.concatenate(outs) + late_td


def _due(experts: Experts, queue: Queue, index: Array | int) -> Array:
    """The choices that travel in that round, and none for the others."""
    return jnp.where(queue.round_tc == index, queue.chosen_tc, experts.here * collectives.ranks(EP))


def _round(experts: Experts, sizes: Round, inputs: Inputs, chosen_tc: Array) -> Array:
    def multiply(tokens: Routed) -> Array:
        return _on_this_rank(experts, Inputs(inputs.weights, *tokens[:2]), tokens.chosen_tc, sizes.rows, chosen_tc.size)

    journey: Callable[[Routed], Array] = multiply
    for hop in reversed(sizes.hops):
        journey = functools.partial(there_and_back, hop, experts.here, journey)
    return journey(Routed(inputs.x_td, inputs.gates_tc, chosen_tc))


def _on_this_rank(experts: Experts, inputs: Inputs, chosen: Array, most_rows: int, even_rows: int) -> Array:
    # Each tp rank has routed its own piece of the sequence, and holds a share of every expert's width.
    x, gates, chosen = (collectives.all_gather(each, TENSOR, 0) for each in (inputs.x_td, inputs.gates_tc, chosen))
    most, even = (rows * collectives.ranks(TENSOR) for rows in (most_rows, even_rows))
    shuffle, blocks = sort_into_blocks(chosen, experts.here, experts.block_size(even, experts.here), most, even)
    gates = keep(shuffle.choices_to_slots(gates), "costly")
    partial = shuffle.to_rows(experts.compute(inputs.weights, shuffle.to_slots(x), gates, blocks))
    return collectives.reduce_scatter(partial, TENSOR, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _later_rounds(experts: Experts, sizes: Round, inputs: Inputs, queue: Queue) -> tuple[Inputs, Array]:
    """The overflow's result. Returning the inputs too lets backward add to the first round's gradients in place."""

    def add_round(index: Array, out: Array) -> Array:
        return out + _round(experts, sizes, inputs, _due(experts, queue, index))

    return inputs, repeat(1, 1 + queue.later_rounds, add_round, jnp.zeros_like(inputs.x_td), expected=0)


def _later_rounds_forward(
    experts: Experts, sizes: Round, inputs: Inputs, queue: Queue
) -> tuple[tuple[Inputs, Array], tuple[Inputs, Inputs, Queue]]:
    # None stands for a frozen weight. Passing its gradient through would make the first round save activations for it.
    trained = jax.tree.map(lambda leaf: leaf.value if leaf.perturbed else None, inputs)
    inputs, queue = custom_vjp_primal_tree_values((inputs, queue))
    return (inputs, _later_rounds(experts, sizes, inputs, queue)[1]), (inputs, trained, queue)


def _later_rounds_backward(
    experts: Experts, sizes: Round, saved: tuple[Inputs, Inputs, Queue], cotangents: tuple[Inputs, Array]
) -> tuple[Inputs, None]:
    """No buffer can be set aside for an unknown number of rounds, so these run their forward pass again."""
    inputs, trained, queue = saved
    of_first_round, d_out = jax.tree.map(_as_array, cotangents)

    def of_trained(gradients: Inputs) -> Inputs:
        return jax.tree.map(lambda it, d: None if it is None else d, trained, gradients, is_leaf=lambda it: it is None)

    def add_round(index: Array, sums: Inputs) -> Inputs:
        _, pull_back = jax.vjp(lambda inputs: _round(experts, sizes, inputs, _due(experts, queue, index)), inputs)
        return jax.tree.map(jnp.add, sums, of_trained(*pull_back(d_out)))

    return repeat(1, 1 + queue.later_rounds, add_round, of_trained(of_first_round), expected=0), None


def _as_array(gradient: Array | SymbolicZero) -> Array:
    return jnp.zeros(gradient.shape, gradient.dtype) if isinstance(gradient, SymbolicZero) else gradient


_later_rounds.defvjp(_later_rounds_forward, _later_rounds_backward, symbolic_zeros=True)
