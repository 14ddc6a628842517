"""An all-to-all in which each pair of ranks exchanges its own number of rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert.sizes import updates_a_peer
from jaxtrain.tracing import loops
from jaxtrain.tracing.loops import at, repeat

EP = ("ep",)


class Route(NamedTuple):
    """Three tables by [sender, receiver], the same on all ranks."""

    sizes: Array
    starts: Array
    """Where the rows lie in the sender's buffer."""
    lands: Array
    """And where in the receiver's."""

    @classmethod
    def packed(cls, sizes: Array) -> "Route":
        """Both buffers hold their rows in the order of the other ranks, with no gaps."""
        return cls(sizes, jnp.cumsum(sizes, 1) - sizes, jnp.cumsum(sizes, 0) - sizes)

    @property
    def back(self) -> "Route":
        return Route(self.sizes.T, self.lands.T, self.starts.T)


class Load(NamedTuple):
    """Rows from one rank to one other."""

    even: float
    """Under even routing."""
    block: int
    """What a message of fixed size should hold."""
    most: int


# (the rows to send, the buffer to receive into, the route, the load) → that buffer, changed only where rows arrive
Exchange = Callable[[Array, Array, Route, Load], Array]


def ragged(rows: Array, buffer: Array, route: Route, load: Load) -> Array:
    """Sends only the rows themselves. XLA has this collective for GPUs, but not for CPUs."""
    own = collectives.rank(EP)
    # [sender, receiver, update]: where each update begins among the pair's rows, and how many it holds.
    count = int(updates_a_peer(len(route.sizes)))
    edges = route.sizes[..., None] * jnp.arange(count + 1) // count
    offsets, sizes = at(edges, own)[:, :-1], jnp.diff(edges)
    starts, lands = ((at(table, own)[:, None] + offsets).ravel() for table in (route.starts, route.lands))
    leaving, arriving = at(sizes, own).ravel(), at(sizes, own, 1).ravel()
    return collectives.ragged_all_to_all(rows, buffer, starts, leaving, lands, arriving, EP)


def in_blocks(rows: Array, buffer: Array, route: Route, load: Load) -> Array:
    """The portable twin: plain all-to-alls of one block for each pair, as many as the busiest pair needs."""
    own, size = collectives.rank(EP), load.block
    starts, lands, sizes = at(route.starts, own), at(route.lands, own, 1), at(route.sizes, own, 1)
    offsets = jnp.arange(len(buffer))[:, None] - lands
    is_from = (offsets >= 0) & (offsets < sizes)
    sender, offset = is_from.argmax(1), jnp.where(is_from, offsets + 1, 0).sum(1) - 1

    def send_block(block: Array | int, buffer: Array) -> Array:
        leaving = rows.at[(starts[:, None] + block * size + jnp.arange(size)).ravel()].get(mode="clip")
        arrived = collectives.all_to_all(leaving, EP, split=0, join=0)
        placed = arrived.at[sender * size + offset % size].get(mode="promise_in_bounds")
        return jnp.where((offset // size == block)[:, None], placed, buffer)

    if size >= load.most:
        return send_block(0, buffer)
    return repeat(0, -(-route.sizes.max() // size), send_block, buffer, expected=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _send(exchange: Exchange, load: Load, before: int, after: int, rows: Array, route: Route) -> Array:
    # For the estimate of a step's time. XLA drops the collective's own label, but keeps its buffer's.
    with jax.named_scope(f"rows_{round(load.even * collectives.ranks(EP))}"):
        return exchange(rows, loops.unwritten((after, rows.shape[1]), rows.dtype), route, load)


_send.defvjp(
    lambda exchange, load, before, after, rows, route: (_send(exchange, load, before, after, rows, route), route),
    lambda exchange, load, before, after, route, d_out: (_send(exchange, load, after, before, d_out, route.back), None),
)


def send(exchange: Exchange, load: Load, rows: Array, route: Route, capacity: int) -> Array:
    """A buffer of `capacity` rows, unwritten beyond those that arrive. Its gradient goes back the same way."""
    return _send(exchange, load, len(rows), capacity, rows, route)
