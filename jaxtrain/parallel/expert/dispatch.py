"""Expert parallelism: every token reaches its experts, wherever they live, and none is dropped.

A capacity would drop different tokens on different layouts, and a buffer for the worst case is `ep` times too large.
So a rank takes as many tokens as its buffers hold, from whichever ranks they come, and the rest wait for later rounds.
In the names, t is tokens, c a token's choices, d the hidden width and r ranks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxtrain.kernels.blocks import Blocks, count_choices, earlier_alike, of_choice, sort_into_blocks
from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert.exchange import EP, Exchange, Load, Route, send
from jaxtrain.parallel.expert.sizes import LATER_SHARE, Buffers, first_round, parts_of
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.tracing.loops import at, repeat
from jaxtrain.tracing.saving import keep

FIRST, NEVER = 0, -1

# (this rank's expert weights, rows sorted into blocks, each row's gate, the blocks) → the outputs times the gates
Compute = Callable[[Any, Array, Array, Blocks], Array]


@dataclasses.dataclass(frozen=True)
class Experts:
    compute: Compute
    here: int
    """How many this rank holds."""
    block_size: Callable[[int, int], int]
    exchange: Exchange
    halves_from_bytes: float


class Inputs(NamedTuple):
    """The arguments that get a gradient."""

    weights: Any
    x_td: Array
    gates_tc: Array


class _Queue(NamedTuple):
    chosen_tc: Array
    round_tc: Array
    """The round that sends the token to that choice's rank; `NEVER` if an earlier choice already takes it there."""
    later_rounds: Array


def apply_experts(experts: Experts, inputs: Inputs, chosen_tc: Array) -> Array:
    """For each token, the sum of its experts' outputs times their gates. A choice past the last expert is none."""
    if collectives.ranks(EP) == 1:
        return _on_this_rank(experts, inputs, chosen_tc, chosen_tc.size, chosen_tc.size)
    tokens, ranks = len(chosen_tc), collectives.ranks(EP)
    whole = _buffers(experts, tokens, chosen_tc.shape[1])
    parts = parts_of(tokens, ranks * whole.even * inputs.x_td.nbytes / tokens, experts.halves_from_bytes)
    first, window = _buffers(experts, tokens // parts, chosen_tc.shape[1]), math.ceil(LATER_SHARE * whole.rows)
    # A token is sent in the round that has room for its last choice, so its other choices may exceed the window.
    later = whole._replace(received=min(window, ranks * tokens), rows=window + chosen_tc.shape[1] - 1)

    queue = keep(_line_up(chosen_tc, experts.here, parts, first, window), "decision")
    inputs, late_td = _later_rounds(experts, later, inputs, queue)
    pieces = (jnp.split(each, parts) for each in (inputs.x_td, inputs.gates_tc, chosen_tc, queue.round_tc == FIRST))
    outs = [
        _round(experts, first, Inputs(inputs.weights, x, gates), *rest) for x, gates, *rest in zip(*pieces, strict=True)
    ]
    return jnp.concatenate(outs) + late_td


def _buffers(experts: Experts, tokens: int, choices: int) -> Buffers:
    ranks = collectives.ranks(EP)
    even, *sizes = first_round(tokens, choices, experts.here * ranks, ranks)
    return Buffers(float(even), *map(int, sizes))


def _line_up(chosen_tc: Array, here: int, parts: int, first: Buffers, window: int) -> _Queue:
    """Gives each token its round. The first takes what fits a rank's buffers, and each later one `window` more rows."""
    ranks = collectives.ranks(EP)
    rank_tc = chosen_tc // here
    rows_tr = count_choices(rank_tc, ranks)
    by_part = rows_tr.reshape(parts, -1, ranks)
    (tokens_through, rows_through), _ = _running_totals(jnp.stack([jnp.minimum(by_part, 1), by_part]))
    fits_tr = ((tokens_through <= first.received) & (rows_through <= first.rows)).reshape(rows_tr.shape)
    waiting_through_tr, waiting_r = _running_totals(jnp.where(fits_tr, 0, rows_tr))
    round_tr = jnp.where(fits_tr, FIRST, -(-waiting_through_tr // window))
    round_tc = jnp.where((rank_tc < ranks) & (earlier_alike(rank_tc) == 0), of_choice(round_tr, rank_tc), NEVER)
    return _Queue(chosen_tc, round_tc, collectives.all_max(-(-waiting_r.max() // window), TENSOR))


def _running_totals(counts_tr: Array) -> tuple[Array, Array]:
    """The cumulative sum over all `ep` ranks' tokens, at each of this rank's; and the total."""
    own_tr = jnp.cumsum(counts_tr, -2)
    by_sender = collectives.all_gather(own_tr[None, ..., -1:, :], EP, 0)
    return own_tr + at(jnp.cumsum(by_sender, 0) - by_sender, collectives.rank(EP)), by_sender.sum(0)


def _round(experts: Experts, buffers: Buffers, inputs: Inputs, chosen_tc: Array, leaves_tc: Array) -> Array:
    ranks, own, (tokens, choices) = collectives.ranks(EP), collectives.rank(EP), chosen_tc.shape
    rank_tc = jnp.where(leaves_tc, chosen_tc // experts.here, ranks)
    shuffle, by_rank = sort_into_blocks(rank_tc, ranks, 1, buffers.sent, buffers.sent)
    route = Route.packed(keep(collectives.all_gather(jnp.diff(by_rank.bounds)[None], EP, 0), "costly"))
    travel = functools.partial(send, experts.exchange, Load(buffers.even, buffers.block, tokens))

    # The experts' numbers are exact as floats, so they travel with the gates.
    labels = jnp.concatenate([inputs.gates_tc.astype(jnp.float32), chosen_tc.astype(jnp.float32)], 1)
    labels, x = keep(
        [travel(shuffle.to_slots(each), route, buffers.received) for each in (labels, inputs.x_td)], "costly"
    )
    has_arrived = jnp.arange(buffers.received)[:, None] < at(route.sizes, own, 1).sum()
    local = jnp.where(has_arrived, labels[:, choices:], -1).astype(jnp.int32) - own * experts.here
    local = jnp.where((local >= 0) & (local < experts.here), local, experts.here)

    out = _on_this_rank(experts, Inputs(inputs.weights, x, labels[:, :choices]), local, buffers.rows, tokens * choices)
    return shuffle.to_rows(travel(out, route.back, buffers.sent))


def _on_this_rank(experts: Experts, inputs: Inputs, chosen: Array, most_rows: int, even_rows: int) -> Array:
    # Each tp rank has routed its own piece of the sequence, and holds a share of every expert's width.
    x, gates, chosen = (collectives.all_gather(each, TENSOR, 0) for each in (inputs.x_td, inputs.gates_tc, chosen))
    most, even = (rows * collectives.ranks(TENSOR) for rows in (most_rows, even_rows))
    shuffle, blocks = sort_into_blocks(chosen, experts.here, experts.block_size(even, experts.here), most, even)
    gates = keep(shuffle.choices_to_slots(gates), "costly")
    partial = shuffle.to_rows(experts.compute(inputs.weights, shuffle.to_slots(x), gates, blocks))
    return collectives.reduce_scatter(partial, TENSOR, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _later_rounds(experts: Experts, buffers: Buffers, inputs: Inputs, queue: _Queue) -> tuple[Inputs, Array]:
    """The overflow's result. Returning the inputs too lets backward add to the first round's gradients in place."""

    def add_round(index: Array, out: Array) -> Array:
        return out + _round(experts, buffers, inputs, queue.chosen_tc, queue.round_tc == index)

    return inputs, repeat(1, 1 + queue.later_rounds, add_round, jnp.zeros_like(inputs.x_td), expected=0)


def _later_rounds_forward(
    experts: Experts, buffers: Buffers, inputs: Inputs, queue: _Queue
) -> tuple[tuple[Inputs, Array], tuple[Inputs, Inputs, _Queue]]:
    # None stands for a frozen weight. Passing its gradient through would make the first round save activations for it.
    trained = jax.tree.map(lambda leaf: leaf.value if leaf.perturbed else None, inputs)
    inputs, queue = custom_vjp_primal_tree_values((inputs, queue))
    return (inputs, _later_rounds(experts, buffers, inputs, queue)[1]), (inputs, trained, queue)


def _later_rounds_backward(
    experts: Experts, buffers: Buffers, saved: tuple[Inputs, Inputs, _Queue], cotangents: tuple[Inputs, Array]
) -> tuple[Inputs, None]:
    """No buffer can be set aside for an unknown number of rounds, so these run their forward pass again."""
    inputs, trained, queue = saved
    of_first_round, d_out = jax.tree.map(_as_array, cotangents)

    def of_trained(gradients: Inputs) -> Inputs:
        return jax.tree.map(lambda it, d: None if it is None else d, trained, gradients, is_leaf=lambda it: it is None)

    def add_round(index: Array, sums: Inputs) -> Inputs:
        _, pull_back = jax.vjp(
            lambda inputs: _round(experts, buffers, inputs, queue.chosen_tc, queue.round_tc == index), inputs
        )
        return jax.tree.map(jnp.add, sums, of_trained(*pull_back(d_out)))

    return repeat(1, 1 + queue.later_rounds, add_round, of_trained(of_first_round), expected=0), None


def _as_array(gradient: Array | SymbolicZero) -> Array:
    return jnp.zeros(gradient.shape, gradient.dtype) if isinstance(gradient, SymbolicZero) else gradient


_later_rounds.defvjp(_later_rounds_forward, _later_rounds_backward, symbolic_zeros=True)
