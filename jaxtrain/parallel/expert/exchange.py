"""Takes tokens to the ranks that hold their experts, and brings back the sum of the results.

A buffer has one block of rows for each peer, so that a plain all-to-all moves it with no further copy.
In the names, t is tokens, c a token's choices, d the hidden width and p peers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.blocks import Shuffle, count_choices, earlier_alike, of_choice
from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert.sizes import updates_a_peer
from jaxtrain.tracing import loops
from jaxtrain.tracing.saving import keep

EP = ("ep",)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """By default, the portable one: a single all-to-all of whole blocks."""

    ragged: bool = False
    """Whether only the rows in use are sent. XLA has that collective for GPUs, but not for CPUs."""
    node_ranks: int | None = None
    """For two levels, how many `ep` ranks share a node. A token then crosses the network once for each node."""


class Routed(NamedTuple):
    """Tokens on their way. Their experts count from the first that they can still reach; one past the last is none."""

    x_td: Array
    gates_tc: Array
    chosen_tc: Array


class Hop(NamedTuple):
    """One exchange, among `peers` ranks of `ep` that lie `stride` apart."""

    peers: int
    stride: int
    block: int
    """The most tokens that go to one peer."""
    even: float
    """Those that do under even routing."""
    ragged: bool = False

    @property
    def own(self) -> Array | int:
        return collectives.rank(EP) // self.stride % self.peers

    @property
    def groups(self) -> collectives.Groups:
        return collectives.groups_of(EP, self.peers, self.stride)


def there_and_back(hop: Hop, experts_a_rank: int, at_peer: Callable[[Routed], Array], tokens: Routed) -> Array:
    """Each token's sum of `at_peer`, over the peers that lead to its experts. No peer may get more than its block."""
    behind, choices = experts_a_rank * hop.stride, tokens.chosen_tc.shape[1]
    # The experts' numbers are exact as floats, so they travel with the gates. An unused row holds 0.
    labels = jnp.concatenate([tokens.gates_tc.astype(jnp.float32), 1 + tokens.chosen_tc.astype(jnp.float32)], 1)

    def on_arrival(x: Array, labels: Array) -> Array:
        chosen = labels[:, choices:].astype(jnp.int32) - 1 - hop.own * behind
        return at_peer(Routed(x, labels[:, :choices], jnp.where((chosen >= 0) & (chosen < behind), chosen, behind)))

    if hop.block >= len(labels) and not hop.ragged:  # Sorting the tokens would save no traffic.
        everyone = (collectives.all_gather(each, EP, 0, hop.groups) for each in (tokens.x_td, labels))
        return collectives.reduce_scatter(on_arrival(*keep(list(everyone), "costly")), EP, 0, hop.groups)
    shuffle, leaving = _into_blocks(hop, tokens.chosen_tc // behind)
    labels = keep(_whole_blocks(hop, shuffle.to_slots(labels)), "costly")
    arriving = (labels[:, -1] > 0).reshape(hop.peers, -1).sum(1)
    travel = functools.partial(_rows_in_use, hop) if hop.ragged else lambda rows, *_: _whole_blocks(hop, rows)
    x = keep(travel(shuffle.to_slots(tokens.x_td), leaving, arriving), "costly")
    return shuffle.to_rows(travel(on_arrival(x, labels), arriving, leaving))


def _into_blocks(hop: Hop, peer_tc: Array) -> tuple[Shuffle, Array]:
    """Gives a token one slot for each peer that it needs. Also returns the number of tokens in each block."""
    needs_tp, slots = jnp.minimum(count_choices(peer_tc, hop.peers), 1), hop.peers * hop.block
    through_tp = jnp.cumsum(needs_tp, 0)
    slot = jnp.where(needs_tp, jnp.arange(hop.peers) * hop.block + through_tp - 1, slots)
    if hop.peers > peer_tc.shape[1]:
        slot = jnp.where((peer_tc < hop.peers) & (earlier_alike(peer_tc) == 0), of_choice(slot, peer_tc), slots)
    return Shuffle.to(slot, slots), keep(through_tp[-1], "costly")


def _whole_blocks(hop: Hop, rows: Array) -> Array:
    return collectives.all_to_all(rows, EP, 0, 0, hop.groups)


def _send_ragged(hop: Hop, rows: Array, leaving: Array, arriving: Array) -> Array:
    count = int(updates_a_peer(hop.peers))
    # [peer, update]: where each update begins among the pair's rows.
    sent, received = (sizes[:, None] * jnp.arange(count + 1) // count for sizes in (leaving, arriving))
    starts, lands = (sent[:, :-1] + block * hop.block for block in (jnp.arange(hop.peers)[:, None], hop.own))
    lists = starts.ravel(), jnp.diff(sent).ravel(), lands.ravel(), jnp.diff(received).ravel()
    # For the estimate of a step's time. XLA drops the collective's own label, but keeps its buffer's.
    with jax.named_scope(f"rows_{round(hop.even * hop.peers)}"):
        return collectives.ragged_all_to_all(rows, loops.unwritten(rows.shape, rows.dtype), *lists, EP)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rows_in_use(hop: Hop, rows: Array, leaving: Array, arriving: Array) -> Array:
    """The rest of each block is left unwritten. The gradient goes back the same way."""
    return _send_ragged(hop, rows, leaving, arriving)


_rows_in_use.defvjp(
    lambda hop, rows, leaving, arriving: (_send_ragged(hop, rows, leaving, arriving), (arriving, leaving)),
    lambda hop, sizes, d_out: (_send_ragged(hop, d_out, *sizes), None, None),
)
