"""The one executor. It runs any schedule's table; plain gradient accumulation is the table of a single stage.

Each tick is: head · embed · backward · weight · receive activations · forward · receive gradients · embed_gradient.
Where the layers' own collectives leave no room to hide the sends, those run between the ticks instead.
One loop runs the ticks, and each action sits in a loop of zero or one trip, so the program holds one copy of each.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.model.decoder import Stream
from jaxtrain.parallel import collectives
from jaxtrain.parallel.executor.timetable import Columns, timetable, wires
from jaxtrain.schedules import Slots, Table
from jaxtrain.settings.run import Config
from jaxtrain.tracing import loops
from jaxtrain.tracing.loops import Index

PP = ("pp",)


class Turn(NamedTuple):
    """The arguments of one pass over a chunk of layers."""

    micro_batch: Index
    chunk: Index
    saved: Index
    """The slot for what forward saves."""
    deferred: Index
    """The slot for what backward leaves to the weight pass."""
    next_chunk: Index
    """Of this stage's next pass, so that ZeRO-3 can prefetch that pass's first layer."""
    next_is_backward: Index
    active: Array | None
    """In an aligned table, False where the stage has no work but runs the pass anyway, since the pass holds a
    `ppermute` that every stage must enter. Such a turn must change nothing. None in other tables."""
    last: bool
    """Whether there is one stage and this is its last backward, after which a layer's gradient is complete."""


class Stage(Protocol):
    """The work that the executor calls for. `state` is the stage's own.

    Where each stage holds part of a table, all run `embed` and `embed_gradient`, or `head`, together. A *share* is one
    term of a sum over the stages that run it.
    """

    def embed(self, micro_batch: Index) -> Stream: ...

    def forward(self, state: Any, turn: Turn, x: Stream) -> tuple[Any, Stream]: ...

    def head(self, state: Any, micro_batch: Index, x: Stream) -> tuple[Any, Stream | None]:
        """Returns a share of the gradient of `x`; None when evaluating."""

    def backward(self, state: Any, turn: Turn, dy: Stream) -> tuple[Any, Stream]: ...

    def weight(self, state: Any, turn: Turn) -> Any: ...

    def embed_gradient(self, state: Any, micro_batch: Index, share: Stream) -> Any:
        """Takes a share of the gradient of what `embed` returned."""


class _Carry(NamedTuple):
    state: Any
    forward_inbox: Stream
    backward_inbox: Stream
    y: Stream
    """The latest forward result. It is sent in the next tick, to travel during the backward work."""
    dx: Stream


def run(
    config: Config, table: Table, slots: Slots, stage: Stage, state: Any, x: Stream, *, backward: bool, last_apart: bool
) -> Any:
    """Runs the table over activations shaped like `x`. With `last_apart`, the last tick gets code of its own."""
    columns = timetable(table, slots, config.ends, backward)

    def unwritten(*count: int) -> Stream:
        return jax.tree.map(lambda leaf: loops.unwritten((*count, *leaf.shape), leaf.dtype), x)

    carry = _Carry(
        state,
        unwritten(slots.forward_inbox.depth),
        unwritten(slots.backward_inbox.depth),
        y=unwritten(),
        dx=unwritten(),
    )
    spans = [slice(None, -1), slice(-1, None)] if last_apart else [slice(None)]
    for span in spans:
        ticks = _Ticks(
            config, table, slots, stage, {name: column[span] for name, column in columns.items()}, span.start == -1
        )
        carry = ticks.run(carry)
    return carry.state


@dataclasses.dataclass(frozen=True)
class _Ticks:
    config: Config
    table: Table
    slots: Slots
    stage: Stage
    columns: Columns
    last: bool

    def run(self, carry: _Carry) -> _Carry:
        """A column that holds one value becomes a Python int, so that its conditions vanish from the program."""
        columns = dict(self.columns)
        for kind in ("forward", "backward", "weight"):
            if kind in columns:
                own = columns[kind]
                columns[f"{kind}.runs"] = (
                    np.broadcast_to(own.max(1, keepdims=True), own.shape) if self.table.aligned else own
                )
        fixed = {name: int(column[0, 0]) for name, column in columns.items() if (column == column[0, 0]).all()}
        chances = {name: float(column.mean()) for name, column in columns.items()}
        varying = [name for name in columns if name not in fixed]
        if not varying and len(columns["forward"]) == 1:
            return self._tick(carry, fixed, chances)
        entries = np.stack([columns[name] for name in varying] or [columns["forward"]], axis=-1)
        mine = loops.at(jnp.asarray(entries.astype(np.min_scalar_type(entries.max()))), collectives.rank(PP), axis=1)

        def tick(carry: _Carry, row: Array) -> tuple[_Carry, None]:
            values = {name: row[index].astype(jnp.int32) for index, name in enumerate(varying)}
            return self._tick(carry, fixed | values, chances), None

        return lax.scan(tick, carry, mine)[0]

    def _tick(self, carry: _Carry, row: dict[str, Any], chances: dict[str, float]) -> _Carry:
        def when(name: str, action: Callable[[_Carry, dict[str, Any]], _Carry], carry: _Carry) -> _Carry:
            return loops.when(row.get(name, 0), lambda carry: action(carry, row), carry, chance=chances.get(name, 0))

        hides_sends = not self.config.layers_communicate
        if not hides_sends:
            carry = self._exchange(carry, "forward", row)
        carry = when("head", self._head, carry)
        carry = when("embed", self._embed, carry)
        # A send waits for the all-reduces over `pp`: two collectives at once among the same GPUs can deadlock.
        if self.table.stages > 1:
            y, (forward, backward) = collectives.during(carry.y, (carry.forward_inbox, carry.backward_inbox))
            carry = carry._replace(y=y, forward_inbox=forward, backward_inbox=backward)
        arriving = self._send("forward", carry.y, row) if hides_sends else {}
        carry = when("backward.runs", self._backward, carry)
        arriving, dx = collectives.during(arriving, carry.dx)
        carry, returning = carry._replace(dx=dx), self._send("backward", dx, row) if hides_sends else {}
        carry = when("weight.runs", self._weight, carry)
        carry = carry._replace(forward_inbox=_receive(carry.forward_inbox, arriving, row))
        if (chances.get("forward.runs") == 1 and 0 < chances.get("backward.runs", 0) < 1) or not hides_sends:
            # Forward overwrites activations that this tick's backward reads. Without a barrier, XLA would copy them.
            inbox, dx = collectives.during(carry.forward_inbox, carry.dx)
            carry = carry._replace(forward_inbox=inbox, dx=dx)
        carry = when("forward.runs", self._forward, carry)
        returning, (y, dx) = collectives.during(returning, (carry.y, carry.dx))
        carry = carry._replace(y=y, dx=dx, backward_inbox=_receive(carry.backward_inbox, returning, row))
        if not hides_sends:
            carry = self._exchange(carry, "backward", row)
        return when("embed_gradient", self._embed_gradient, carry)

    def _exchange(self, carry: _Carry, kind: str, row: dict[str, Any]) -> _Carry:
        """Sends the latest result and takes in the neighbour's, after the work before it and before the work after."""
        y, dx = lax.optimization_barrier((carry.y, carry.dx))
        inbox = f"{kind}_inbox"
        messages, (y, dx) = collectives.during(self._send(kind, y if kind == "forward" else dx, row), (y, dx))
        return carry._replace(y=y, dx=dx, **{inbox: _receive(getattr(carry, inbox), messages, row)})

    def _send(self, kind: str, value: Stream, row: dict[str, Any]) -> dict[str, Stream]:
        """Every stage sends in every tick, since a `ppermute` that some stages skip would deadlock."""
        names = {wire: f"{kind}<{wire}>" for wire in wires(self.table, kind)}
        return {name: collectives.shift(value, PP, wire) for wire, name in names.items() if name in row}

    def _turn(self, kind: str, row: dict[str, Any]) -> Turn:
        active = jnp.asarray(row[kind], bool) if self.table.aligned else None
        return Turn(**{name: row.get(f"{kind}.{name}", 0) for name in Turn._fields[:6]}, active=active, last=self.last)

    def _holds(self, chunk: int) -> Array | int:
        """Whether this stage holds the model's first chunk (0), or its last (-1)."""
        return collectives.rank(PP) == self.table.placement[chunk][0]

    def _share(self, chunk: int, value: Stream) -> Stream:
        """Zero on all stages but the one that holds that chunk."""
        return value if self.table.stages == 1 else jax.tree.map(lambda x: jnp.where(self._holds(chunk), x, 0), value)

    def _embed(self, carry: _Carry, row: dict[str, Any]) -> _Carry:
        x = self.stage.embed(row["embed.micro_batch"])
        return carry._replace(forward_inbox=_put_if(self._holds(0), carry.forward_inbox, row["embed.slot"], x))

    def _forward(self, carry: _Carry, row: dict[str, Any]) -> _Carry:
        x = _take(carry.forward_inbox, row["forward.inbox"])
        state, y = self.stage.forward(carry.state, self._turn("forward", row), x)
        return carry._replace(state=state, y=y)

    def _head(self, carry: _Carry, row: dict[str, Any]) -> _Carry:
        stages = () if self.config.ends.head else PP
        y = collectives.all_reduce(self._share(-1, carry.y), stages)
        state, share = self.stage.head(carry.state, row["head.micro_batch"], y)
        if share is not None:
            dy = collectives.all_reduce(share, stages)
            carry = carry._replace(backward_inbox=_put_if(self._holds(-1), carry.backward_inbox, row["head.slot"], dy))
        return carry._replace(state=state)

    def _backward(self, carry: _Carry, row: dict[str, Any]) -> _Carry:
        dy = _take(carry.backward_inbox, row["backward.inbox"])
        state, dx = self.stage.backward(carry.state, self._turn("backward", row), dy)
        return carry._replace(state=state, dx=dx)

    def _weight(self, carry: _Carry, row: dict[str, Any]) -> _Carry:
        return carry._replace(state=self.stage.weight(carry.state, self._turn("weight", row)))

    def _embed_gradient(self, carry: _Carry, row: dict[str, Any]) -> _Carry:
        dx = self._share(0, carry.dx)
        return carry._replace(state=self.stage.embed_gradient(carry.state, row["embed_gradient.micro_batch"], dx))


def _receive(inbox: Stream, messages: dict[str, Stream], row: dict[str, Any]) -> Stream:
    for name, message in messages.items():
        inbox = _put_if(row[name], inbox, row[f"{name}.slot"], message)
    return inbox


def _take(inbox: Stream, slot: Index) -> Stream:
    return jax.tree.map(lambda buffer: loops.at(buffer, slot), inbox)


def _put_if(condition: Array | int, inbox: Stream, slot: Index, value: Stream) -> Stream:
    if not isinstance(condition, int):
        value = jax.tree.map(lambda new, old: jnp.where(condition, new, old), value, _take(inbox, slot))
    elif not condition:
        return inbox
    return jax.tree.map(lambda buffer, leaf: loops.put_at(buffer, slot, leaf), inbox, value)
