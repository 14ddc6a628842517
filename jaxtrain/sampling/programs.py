"""The two compiled programs of sampling: one starts replies in free slots, and one runs the slots on.

Every rank along `dp`, `ep` and `cp` has slots of its own. In the names, b is those slots and t the places of a text.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxtrain.job import xla
from jaxtrain.parallel import collectives
from jaxtrain.parallel.executor.ordering import in_order
from jaxtrain.parallel.layout import BATCH, CP, MESH_AXES
from jaxtrain.parallel.placement import full_precision
from jaxtrain.sampling.caches import Decode, Prefill
from jaxtrain.sampling.drawing import Drawing, Texts
from jaxtrain.sampling.forward import Cache, Forward
from jaxtrain.sampling.working_weights import Working

RANKS = (*BATCH, *CP)


class Replies(NamedTuple):
    """What the host reads of the slots."""

    ids_bt: Array
    """The prompt, and then the reply."""
    log_probs_bt: Array
    lengths_b: Array
    is_live_b: Array


class Slots(NamedTuple):
    replies: Replies
    limits_b: Array
    """The length at which a text ends at the latest."""
    keys_b2: Array
    latest_bd: Array
    """What the head makes the next token from."""


class Admission(NamedTuple):
    """The limits and the keys go with the entries of the `Prefill`."""

    prefill: Prefill
    limits: Any
    keys: Any


State = tuple[Slots, Cache]


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    forward: Forward
    drawing: Drawing
    stop_ids: tuple[int, ...]
    slots: int
    """Of one rank."""

    @functools.cached_property
    def blank(self) -> Callable[[], State]:
        return self._compiled(self._blank, (), _STATE)

    @functools.cached_property
    def admit(self) -> Callable[[Working, State, Admission], State]:
        """The admission's arrays have a first axis of ranks."""
        return self._compiled(self._admit, (self.forward.working.specs, _STATE, PartitionSpec(RANKS)), _STATE)

    @functools.cached_property
    def advance(self) -> Callable[..., tuple[State, Replies]]:
        """`(weights, state, temperature, steps, fewest)` runs that many steps, or until so few replies are live."""
        given = self.forward.working.specs, _STATE, *[PartitionSpec()] * 3
        return self._compiled(self._advance, given, (_STATE, PartitionSpec()))

    def _compiled(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        mesh, precision = self.forward.placement.mesh, self.forward.placement.layout.config.train.precision
        platform = mesh.devices.flat[0].platform
        ordered = in_order(function) if platform == "cpu" and mesh.size > 1 else function

        def on_mesh(*arguments: Any) -> Any:
            with full_precision(precision):
                return jax.shard_map(ordered, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
                    *arguments
                )

        options = xla.compiler_options(platform, precision)
        return jax.jit(on_mesh, donate_argnums=(1,) * bool(in_specs), compiler_options=options)

    def _blank(self) -> State:
        forward, count = self.forward, self.slots
        ids_bt, lengths_b = jnp.zeros((count, forward.length), jnp.int32), jnp.zeros(count, jnp.int32)
        replies = Replies(ids_bt, jnp.zeros(ids_bt.shape), lengths_b, jnp.zeros(count, bool))
        latest_bd = jnp.zeros((count, forward.blueprint.model.hidden), forward.working.dtype)
        return Slots(replies, lengths_b, jnp.zeros((count, 2), jnp.uint32), latest_bd), forward.blank_cache(count)

    def _admit(self, weights: Working, state: State, admission: Admission) -> State:
        (slots, cache), (prefill, limits, keys) = state, jax.tree.map(lambda it: it[0], admission)
        hidden_sd, cache = self.forward(weights, cache, prefill)
        ids_bt = prefill.ids.at[prefill.starts[:, None] + jnp.arange(self.forward.length)].get(mode="clip")
        replies = Replies(ids_bt, jnp.zeros(ids_bt.shape), prefill.lengths, jnp.ones(self.slots, bool))
        new = Slots(replies, limits, keys, hidden_sd[prefill.starts + prefill.lengths - 1])
        places = jnp.where(jnp.arange(self.slots) < prefill.used, prefill.slots, self.slots)
        return jax.tree.map(lambda old, its: old.at[places].set(its, mode="drop"), slots, new), cache

    def _advance(
        self, weights: Working, state: State, temperature: Array, steps: Array, fewest: Array
    ) -> tuple[State, Replies]:
        def step(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            state = self.step(weights, carry[0], temperature)
            return state, carry[1] + 1, collectives.all_reduce(state[0].replies.is_live_b.sum(), RANKS)

        start = state, jnp.int32(0), fewest + 1
        state, _, _ = lax.while_loop(lambda carry: (carry[1] < steps) & (carry[2] > fewest), step, start)
        return state, jax.tree.map(lambda it: collectives.all_gather(it, RANKS, 0), state[0].replies)

    def step(self, weights: Working, state: State, temperature: Array) -> State:
        """Draws each live slot's next token, and runs it through the layers."""
        (slots, cache), rows = state, jnp.arange(self.slots)
        ids_bt, log_probs_bt, lengths_b, is_live_b = slots.replies
        logits_bv = self.forward.head(weights).logits(slots.latest_bd)
        ids_b, log_probs_b = self.drawing(logits_bv, Texts(ids_bt, lengths_b, slots.keys_b2), temperature)
        places_b = jnp.where(is_live_b, lengths_b, ids_bt.shape[1])
        ids_bt = ids_bt.at[rows, places_b].set(ids_b, mode="drop")
        log_probs_bt = log_probs_bt.at[rows, places_b].set(log_probs_b, mode="drop")
        goes_on_b = is_live_b & (lengths_b + 1 < slots.limits_b) & ~jnp.isin(ids_b, jnp.array(self.stop_ids, jnp.int32))
        latest_bd, cache = self.forward(weights, cache, Decode(ids_b, lengths_b, goes_on_b))
        replies = Replies(ids_bt, log_probs_bt, lengths_b + is_live_b, goes_on_b)
        return slots._replace(replies=replies, latest_bd=latest_bd), cache


_STATE = PartitionSpec(RANKS), PartitionSpec(MESH_AXES)
