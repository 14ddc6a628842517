"""Decides in which round each token travels to each rank, so that no buffer overflows.

In the names, t is tokens, c a token's choices, r receiving ranks, s sending ranks and n nodes.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.blocks import count_choices, of_choice
from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert.exchange import EP, Exchange, Hop
from jaxtrain.parallel.expert.sizes import LATER_SHARE, first_round
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.tracing.loops import at

FIRST = 0


class Round(NamedTuple):
    hops: tuple[Hop, ...]
    rows: int
    """The most that a rank's experts multiply."""


class Queue(NamedTuple):
    chosen_tc: Array
    round_tc: Array
    """The round that takes the token to that choice's rank."""
    later_rounds: Array


def first_round_of(exchange: Exchange, tokens: int, choices: int, experts: int) -> Round:
    ranks = collectives.ranks(EP)
    local = exchange.node_ranks or ranks
    nodes, by_rank = ranks // local, first_round(tokens, choices, experts, ranks)
    inside = Hop(local, 1, nodes * int(by_rank.block), nodes * float(by_rank.even), exchange.ragged)
    if nodes == 1:
        return Round((inside,), int(by_rank.rows))
    by_node = first_round(tokens, choices, experts, nodes)
    return Round((Hop(nodes, local, int(by_node.block), float(by_node.even)), inside), int(by_rank.rows))


def later_round_of(exchange: Exchange, tokens: int, choices: int, experts: int) -> tuple[Round, int]:
    """And its window: the further rows that each such round takes from one rank to one other."""
    ranks = collectives.ranks(EP)
    whole = first_round(tokens, choices, experts, ranks)
    window = math.ceil(LATER_SHARE * whole.rows / ranks)
    hop = Hop(ranks, 1, min(window, tokens), min(window, float(whole.even)), exchange.ragged)
    # A token is sent in the round that has room for its last choice, so its other choices may exceed the window.
    return Round((hop,), ranks * (window + choices - 1)), window


def line_up(chosen_tc: Array, experts_a_rank: int, parts: int, first: Round, window: int) -> Queue:
    """The first round, which goes in so many `parts`, takes what fits."""
    rank_tc = chosen_tc // experts_a_rank
    rows_tr = count_choices(rank_tc, collectives.ranks(EP))
    fits_tr = _fit(rows_tr.reshape(parts, -1, rows_tr.shape[1]), first).reshape(rows_tr.shape)
    waiting_through_tr = jnp.cumsum(jnp.where(fits_tr, 0, rows_tr), 0)
    round_tr = jnp.where(fits_tr, FIRST, -(-waiting_through_tr // window))
    return Queue(chosen_tc, of_choice(round_tr, rank_tc), collectives.all_max(round_tr.max(), (*EP, *TENSOR)))


def _fit(rows_tr: Array, first: Round) -> Array:
    """Of [part, t, r]. All senders share a rank's rows, and those that a token passes through share its block."""
    *across, inside = first.hops
    tokens_through, rows_through = through = jnp.cumsum(jnp.stack([jnp.minimum(rows_tr, 1), rows_tr]), -2)
    tokens_sr, rows_sr = collectives.all_gather(through[None, ..., -1:, :], EP, 0).swapaxes(0, 1)
    same_relay = at(tokens_sr.reshape(-1, inside.peers, *tokens_sr.shape[1:]), inside.own, 1)
    fits_tr = _within(tokens_through, same_relay.sum(0), inside.block)
    fits_tr &= _within(rows_through, rows_sr.sum(0), first.rows)
    for hop in across:
        needs_tn = (rows_tr.reshape(*rows_tr.shape[:2], hop.peers, -1) > 0).any(-1)
        fits_tr &= jnp.repeat(jnp.cumsum(needs_tn, -2) <= hop.block, inside.peers, -1)
    return fits_tr


def _within(through_tr: Array, total_r: Array, room: int) -> Array:
    """Where the senders' total is more than the room, each holds back the same share of its own."""
    own_r, excess_r = through_tr[..., -1:, :], jnp.maximum(total_r - room, 0)
    # The product could overflow an integer. One more covers the float's rounding.
    held_back_r = jnp.ceil(own_r * (excess_r / jnp.maximum(total_r, 1))).astype(jnp.int32) + (excess_r > 0)
    return through_tr <= own_r - held_back_r
