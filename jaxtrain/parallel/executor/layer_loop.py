"""Runs a pass over a stage's chunk of layers: prefetches their weights, saves activations and sums gradients.

Nothing is differentiated through these loops. That would save every gathered weight for backward.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.model.blueprint import Group
from jaxtrain.model.decoder import Stream
from jaxtrain.model.weights import PROBE, Reports, Weights
from jaxtrain.parallel import collectives
from jaxtrain.parallel.data.zero import SCALE, Zero, widen
from jaxtrain.parallel.executor.halves import half_shapes, in_halves
from jaxtrain.parallel.executor.interleaving import beside_the_layer, interleaved
from jaxtrain.parallel.executor.passes import Passes, TracedLayer
from jaxtrain.parallel.executor.saved_buffers import SavedBuffers
from jaxtrain.parallel.executor.ticks import PP, Turn
from jaxtrain.parallel.layout import defers_gradient
from jaxtrain.parallel.operations import Methods, run_layer
from jaxtrain.parallel.overlap.barriers import overlapped
from jaxtrain.parallel.pipeline.stages import LayerSlots
from jaxtrain.tracing import loops
from jaxtrain.tracing.apart import narrowed, with_row
from jaxtrain.tracing.loops import Index

PassName = Literal["forward", "backward", "weight"]


class RecomputeSpan(NamedTuple):
    """Consecutive slots of a chunk, whose layers recompute alike. Each span is a loop with buffers of its own."""

    slots: range
    passes: Passes
    offloads: bool
    unrolled: bool

    @property
    def key(self) -> int:
        return self.slots.start

    @property
    def saved(self) -> SavedBuffers:
        return SavedBuffers(self.passes.saved, self.passes.offloadable if self.offloads else (), self.unrolled)

    @property
    def deferred(self) -> SavedBuffers:
        return SavedBuffers(self.passes.deferred)

    def row(self, buffers: list[Array], micro_batch_slot: Index, slot: Index, active: Array | None) -> Index:
        """In one of its buffers. Work that is thrown away uses the last row, which an aligned table leaves spare."""
        row = micro_batch_slot * len(self.slots) + slot - self.slots.start
        return row if active is None or not buffers else jnp.where(active, row, len(buffers[0]) - 1)


class LoopState(NamedTuple):
    """What a group's layers on one stage carry through a step."""

    sums: Weights
    """The gradients so far."""
    reduced: Weights
    """The gradients that the last micro-batch has already reduced, moved here from `sums`."""
    saved: dict[int, list[Array]]
    """By each span's `key`."""
    deferred: dict[int, list[Array]]
    fetched: Weights
    """ZeRO-3's prefetch: the weights of the next layer to run, gathered while the one before it ran."""
    brought: dict[int, dict[int, Array]]
    """The same for offloaded activations, during backward."""
    reports: Reports


_BandCarry = tuple[dict[str, LoopState], Stream]


class _Layer(NamedTuple):
    """One trip of a loop over layers."""

    span: RecomputeSpan
    slot: Index
    row: Index
    """Among the stage's stacked weights."""
    weights: Weights
    active: Array | None
    """False if its results are to be thrown away. None if they never are."""
    row_follows_trip: bool
    """Whether the compiler can tell the row from the trip's number. Only then can cuBLAS work inside a stack."""


@dataclasses.dataclass(frozen=True)
class LayerLoop:
    """One group's layers on this stage."""

    zero: Zero
    slots: LayerSlots
    weights: Weights
    """The stage's stacked layers, from `Zero.for_step`."""
    spans: list[RecomputeSpan]
    tokens: Callable[[Index, Array | None], Any]
    """What the layers need to know about a micro-batch. In a turn that is not active, all of it is padding."""
    single_pass: bool
    """Whether the step has one micro-batch, so that its gradients need no adding up."""
    arrange: Callable[[Any], Any]
    """Orders the collectives and the matmuls of one trip of the loop."""
    borrowed: Sequence[str] = ()
    """Small weights from outside the layers. Each slot has a copy, and a gradient of its own."""

    @property
    def unrolled(self) -> bool:
        return self.spans[0].unrolled

    def start(self, sums: Weights, saved_slots: int, deferred_slots: int) -> LoopState:
        rows, reports = self.slots.slots_per_stage, self.spans[0].passes.reports
        return LoopState(
            sums=sums | {name: jnp.zeros(self.weights[name].shape) for name in self.borrowed if name in sums},
            reduced={},
            saved={span.key: span.saved.buffers(saved_slots * len(span.slots)) for span in self.spans},
            deferred={span.key: span.deferred.buffers(deferred_slots * len(span.slots)) for span in self.spans},
            fetched=self.fetch(0, self.weights) if self.slots.in_every_chunk else {},
            brought={},
            reports=jax.tree.map(lambda value: jnp.zeros((rows, *value.shape), value.dtype), reports),
        )

    def sums_of(self, done: LoopState) -> Weights:
        return {name: total.sum(0) if name in self.borrowed else total for name, total in done.sums.items()}

    @beside_the_layer
    def fetch(self, row: Index, weights: Weights) -> Weights:
        names = filter(self.zero.gathers_at_use, weights)
        return {name: self.zero.for_use(name, loops.at(weights[name], row)) for name in names}

    @beside_the_layer
    def add_gradients(self, state: LoopState, layer: _Layer, gradients: Weights) -> LoopState:
        sums, reduced = dict(state.sums), dict(state.reduced)
        for name, gradient in gradients.items():
            if not (layer.row_follows_trip or self.zero.sums_shards(name)):
                # Or the sum would be copied out of its stack for cuBLAS to add to, and back.
                gradient = lax.optimization_barrier(gradient)
            total = _select(layer.active, self.zero.for_sum(name, gradient))
            if name not in reduced:
                sums[name] = loops.add_at(sums[name], layer.row, total)
                continue
            if not self.single_pass:
                total += loops.at(sums.get(name, reduced[name]), layer.row)
            reduced[name] = loops.put_at(reduced[name], layer.row, self.zero.reduce(name, total))
        return state._replace(sums=sums, reduced=reduced)


def run_pass(
    name: PassName, bands: Sequence[Mapping[str, LayerLoop]], states: dict[str, LoopState], turn: Turn, stream: Stream
) -> tuple[dict[str, LoopState], Stream]:
    """Over the turn's chunk. `stream` is the activations, or their gradient; None for the weight pass."""
    for band in bands[:: 1 if name == "forward" else -1]:
        own, stream = _run_band(name, band, turn, ({group: states[group] for group in band}, stream))
        states = states | own
    return states, stream


def _run_band(name: PassName, band: Mapping[str, LayerLoop], turn: Turn, carry: _BandCarry) -> _BandCarry:
    """A chunk that has none of the band's layers skips it, unless the table is aligned."""
    direction, rounds = 1 if name == "forward" else -1, next(iter(band.values())).slots.rounds
    entered = np.any([loop.slots.per_round for loop in band.values()], (0, 3)) | (turn.active is not None)
    walks = {group: _Walk(loop, name, turn, entered) for group, loop in list(band.items())[::direction]}

    def one_round(done: Index, carry: _BandCarry) -> _BandCarry:
        states, stream = dict(carry[0]), carry[1]
        for group, walk in walks.items():
            states[group], stream = walk.run_round(done if direction > 0 else rounds - 1 - done, states[group], stream)
        return states, stream

    def all_rounds(carry: _BandCarry) -> _BandCarry:
        carry = {group: walk.begin(carry[0][group]) for group, walk in walks.items()}, carry[1]
        if rounds == 1 or next(iter(band.values())).unrolled:
            states, stream = functools.reduce(lambda carry, done: one_round(done, carry), range(rounds), carry)
        else:
            states, stream = lax.fori_loop(0, rounds, one_round, carry)
        return {group: walk.finish(states[group]) for group, walk in walks.items()}, stream

    runs = 1 if entered.all() else _of_this_stage(entered, turn.chunk)
    return loops.when(runs, all_rounds, carry, chance=entered.mean())


class _Walk:
    """One pass over one group's layers in a chunk. Backward and the weight pass go from the last slot to the first."""

    def __init__(self, loop: LayerLoop, name: PassName, turn: Turn, entered: np.ndarray) -> None:
        """`entered`, [stage, chunk], says where it runs at all."""
        self._loop, self._slots, self._name, self._turn, self._entered = loop, loop.slots, name, turn, entered
        self._ends_the_step = turn.last and name == "backward"
        self._count = self._own(loop.slots.per_round.sum(2), turn.chunk)
        if name != "weight":
            self._context = loop.spans[0].passes.prepare(loop.tokens(turn.micro_batch, turn.active))

    def begin(self, state: LoopState) -> LoopState:
        first = 0 if self._name == "forward" else self._count - 1
        if not self._slots.in_every_chunk and self._name != "weight":
            # The turn before may have had no layer of this group, and so could prefetch none.
            row = self._nearest_row(self._turn.chunk, first)
            state = state._replace(fetched=self._loop.fetch(row, self._loop.weights))
        if self._slots.rounds > 1:
            state = functools.reduce(lambda state, span: self._bring_back(span, state, first), self._loop.spans, state)
        return self._reducing_as_it_goes(state) if self._ends_the_step else state

    def finish(self, state: LoopState) -> LoopState:
        sums = {name: total for name, total in state.sums.items() if name not in state.reduced}
        return state._replace(sums=sums, brought={}, fetched=state.fetched if self._slots.in_every_chunk else {})

    def run_round(self, number: Index, state: LoopState, stream: Stream) -> tuple[LoopState, Stream]:
        for span in self._loop.spans[:: 1 if self._name == "forward" else -1]:
            state, stream = self._run_span(span, number, state, stream)
        return state, stream

    def _run_span(self, span: RecomputeSpan, number: Index, state: LoopState, stream: Stream) -> tuple[Any, Stream]:
        turn, per_round, direction = self._turn, self._slots.per_round, 1 if self._name == "forward" else -1
        ends = per_round.cumsum(2)
        starts, stops = (edges.clip(span.slots.start, span.slots.stop) for edges in (ends - per_round, ends))
        counts = stops - starts
        # Every stage must enter a `ppermute`, so in an aligned table all make as many trips as the fullest chunk.
        trips = counts if turn.active is None else np.broadcast_to(counts.max((0, 1)), counts.shape)
        first = self._own(starts if direction > 0 else stops - 1, turn.chunk, number)
        count, stop = self._own(counts, turn.chunk, number), self._own(trips, turn.chunk, number)
        is_static = turn.active is None and all(isinstance(it, int) for it in (turn.chunk, first, stop))

        def one_layer(weights: Weights, trip: Array, carry: tuple[LoopState, Stream]) -> tuple[LoopState, Stream]:
            (state, stream), slot, active = carry, first + direction * trip, turn.active
            following = slot + direction
            if active is not None and (trips != counts).any():
                active, following = active & (trip < count), first + direction * jnp.minimum(trip + 1, count)
            fetched = state.fetched
            if self._name != "weight":
                fetched = self._loop.fetch(self._row_or_upcoming(following), weights)
            brought = self._bring_back(span, state, following).brought
            # XLA moves a gradient's last collective into the next trip only if its row is linear in the trip.
            row = self._row(turn.chunk, slot) if active is None else self._nearest_row(turn.chunk, slot)
            held = {name: loops.at(it, row) for name, it in weights.items() if name not in state.fetched}
            visit = {"forward": self._forward, "backward": self._backward, "weight": self._weight}[self._name]
            state, stream = visit(state, _Layer(span, slot, row, held | state.fetched, active, is_static), stream)
            return state._replace(fetched=fetched, brought=brought), stream

        if self._slots.rounds == 1:
            state = self._bring_back(span, state._replace(brought={}), first)
        if self._loop.unrolled:
            assert isinstance(first, int) and isinstance(stop, int)
            return self._unroll(one_layer, span, range(first, first + direction * stop, direction), state, stream)
        trip = self._loop.arrange(functools.partial(one_layer, self._loop.weights))
        if isinstance(stop, int):
            return lax.fori_loop(0, stop, trip, (state, stream))
        return loops.repeat(0, stop, trip, (state, stream), expected=trips[self._entered].mean())

    def _unroll(
        self, one_layer: Callable[..., Any], span: RecomputeSpan, slots: range, state: LoopState, stream: Stream
    ) -> tuple[LoopState, Stream]:
        """Barriers stand where a loop's trips would end, or XLA would keep what backward is to recompute."""
        run, is_forward = jax.jit(self._loop.arrange(one_layer)), self._name == "forward"
        for trip, slot in enumerate(slots):
            place, totals = slot - span.slots.start, ({}, {}) if is_forward else (state.sums, state.reduced)
            weights, saved = narrowed(self._loop.weights, slot), narrowed(state.saved[span.key], place)
            weights, read, stream = lax.optimization_barrier((weights, [] if is_forward else saved, stream))
            sums, reduced = narrowed(totals, slot)
            view = state._replace(sums=sums, reduced=reduced, saved={span.key: read or saved})
            view, stream = run(weights, trip, (view, stream))
            made = view.saved[span.key] if is_forward else (view.sums, view.reduced)
            carried = {field: getattr(view, field) for field in ("deferred", "fetched", "brought", "reports")}
            made, carried, stream = lax.optimization_barrier((made, carried, stream))
            if is_forward:
                carried["saved"] = state.saved | {span.key: with_row(state.saved[span.key], place, made)}
            else:
                carried["sums"], carried["reduced"] = with_row(totals, slot, made)
            state = state._replace(**carried)
        return state, stream

    def _forward(self, state: LoopState, layer: _Layer, x: Stream) -> tuple[LoopState, Stream]:
        span, buffers = layer.span, state.saved[layer.span.key]
        y, reports, saved = span.passes.forward(layer.weights, self._number(layer), self._context, x)
        totals = _with_reports(state.reports, layer, reports)
        buffers = span.saved.store(buffers, span.row(buffers, self._turn.saved, layer.slot, layer.active), saved)
        return state._replace(saved=state.saved | {span.key: buffers}, reports=totals), _select(layer.active, y, x)

    def _backward(self, state: LoopState, layer: _Layer, dy: Stream) -> tuple[LoopState, Stream]:
        span, turn, waiting, left = layer.span, self._turn, state.saved[layer.span.key], state.deferred[layer.span.key]
        saved = span.saved.load(
            waiting, span.row(waiting, turn.saved, layer.slot, layer.active), state.brought[span.key]
        )
        dx, gradients, deferred = span.passes.backward(layer.weights, self._number(layer), self._context, saved, dy)
        left = span.deferred.store(left, span.row(left, turn.deferred, layer.slot, layer.active), deferred)
        totals = _with_reports(state.reports, layer, {PROBE: gradients.pop(PROBE)} if PROBE in gradients else {})
        state = state._replace(deferred=state.deferred | {span.key: left}, reports=totals)
        return self._loop.add_gradients(state, layer, gradients), _select(layer.active, dx, dy)

    def _weight(self, state: LoopState, layer: _Layer, _: None) -> tuple[LoopState, None]:
        span, left = layer.span, state.deferred[layer.span.key]
        deferred = span.deferred.load(left, span.row(left, self._turn.deferred, layer.slot, layer.active), {})
        return self._loop.add_gradients(state, layer, span.passes.weight(deferred)), None

    def _reducing_as_it_goes(self, state: LoopState) -> LoopState:
        """In a step's last backward, each layer's gradient is reduced while the layers below still compute."""
        zero, sums, reduced = self._loop.zero, dict(state.sums), {}
        for name in (name for name in state.sums if not zero.is_small(name)):
            shape = zero.layout.splits[name].shard_shape
            in_place = sums[name].shape == shape and not self._loop.single_pass
            reduced[name] = sums.pop(name) if in_place else zero.buffer(name, loops.unwritten, shape)
        return state._replace(sums=sums, reduced=reduced)

    def _bring_back(self, span: RecomputeSpan, state: LoopState, slot: Index) -> LoopState:
        if self._name != "backward":
            return state
        slot, buffers = _clip(slot, span.slots.start, span.slots.stop - 1), state.saved[span.key]
        row = span.row(buffers, self._turn.saved, slot, self._turn.active)
        return state._replace(brought=state.brought | {span.key: span.saved.bring_back(buffers, row)})

    def _row_or_upcoming(self, slot: Index) -> Index:
        """Past the chunk's end, the first layer of the stage's next turn."""
        turn = self._turn
        upcoming = turn.next_is_backward * (self._own(self._slots.per_round.sum(2), turn.next_chunk) - 1)
        is_inside = (slot >= 0) & (slot < self._count)
        return jnp.where(is_inside, self._nearest_row(turn.chunk, slot), self._nearest_row(turn.next_chunk, upcoming))

    def _row(self, chunk: Index, slot: Index) -> Index:
        return (chunk - self._slots.chunks.start) * self._slots.depth + slot

    def _nearest_row(self, chunk: Index, slot: Index) -> Index:
        """A prefetch, or work that is thrown away, may ask for a slot that is not there."""
        return _clip(self._row(chunk, slot), 0, self._slots.slots_per_stage - 1)

    def _number(self, layer: _Layer) -> Array:
        return _of_this_stage(self._slots.layers.reshape(len(self._slots.layers), -1), layer.row)

    def _own(self, table: np.ndarray, *index: Index) -> Index:
        """This stage's entry. Where all are equal it is a Python int, which lets the compiler know a loop's length."""
        entries = np.unique(table[0][index] if self._loop.unrolled else table[self._entered])
        return int(entries[0]) if len(entries) == 1 else _of_this_stage(table, *index)


def _with_reports(totals: Reports, layer: _Layer, reports: Reports) -> Reports:
    own = {name: _select(layer.active, value) for name, value in reports.items()}
    return totals | {name: loops.add_at(totals[name], layer.row, value) for name, value in own.items()}


def _of_this_stage(table: np.ndarray, *index: Index) -> Array:
    return functools.reduce(loops.at, (collectives.rank(PP), *index), jnp.asarray(table, jnp.int32))


def loop_of(
    group: Group,
    zero: Zero,
    held: Weights,
    methods: Methods,
    tokens: Callable[[Index, Array | None], Any],
    stream: Stream,
    *,
    defer: bool,
    single_pass: bool,
) -> LayerLoop:
    """Traces the group's layer for a stream of those shapes. With `defer`, backward leaves a weight pass to do."""
    layout, config, trained = zero.layout, zero.layout.config, zero.layout.blueprint.trained
    stacked = {name: it for name, it in held.items() if name.removesuffix(SCALE) in group.layer.names}
    slots, borrowed = (
        layout.layer_slots[group.name],
        [it for it in group.layer.names if not layout.splits[it].weight.stacked],
    )
    stacked |= {name: jnp.broadcast_to(held[name], (slots.slots_per_stage, *held[name].shape)) for name in borrowed}
    shapes = {name: layout.splits[name].working_shape[name not in borrowed :] for name in group.layer.names}
    one_layer = {name: jax.ShapeDtypeStruct(shapes.get(name, ()), it.dtype) for name, it in stacked.items()}
    layer, names = functools.partial(run_layer, group, methods), [name for name in stacked if name in trained]
    by_row = jax.eval_shape(lambda: tokens(0, None)), stream
    halved = config.runs_halves(len(jax.tree.leaves(stream)[0]))
    batch, x = half_shapes(by_row) if halved else by_row
    traced = TracedLayer(layer, one_layer, names, batch, x, widen, methods.projections.probe)
    deferred = [name for name in names if defer and defers_gradient(trained[name])]
    offloads, spans = config.train.offloads("activations"), []
    for mode, span in slots.recomputation(config):
        passes = traced.passes(mode, deferred)
        spans.append(RecomputeSpan(span, in_halves(passes) if halved else passes, offloads, config.unrolls))
    arrange = functools.partial(overlapped, config.train.precision) if config.overlaps else interleaved
    return LayerLoop(zero, slots, stacked, spans, tokens, single_pass, arrange, borrowed)


def _clip(index: Index, least: int, most: int) -> Index:
    return min(max(index, least), most) if isinstance(index, int) else jnp.clip(index, least, most)


def _select(active: Array | None, value: Any, otherwise: Any = 0) -> Any:
    """Work that is thrown away may have computed NaN from unwritten memory, so multiplying by zero would not do."""
    return value if active is None else jax.tree.map(functools.partial(jnp.where, active), value, otherwise)
