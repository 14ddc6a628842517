"""Loops a pass over one group's layers in a stage's chunk: fetching weights, saving activations and summing gradients.

Nothing is differentiated through these loops. That would save every gathered weight for backward.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.model.blueprint import Group
from jaxtrain.model.weights import Reports, Weights
from jaxtrain.parallel import collectives
from jaxtrain.parallel.data.zero import SCALE, Zero, widen
from jaxtrain.parallel.executor.interleaving import beside_the_layer, interleaved
from jaxtrain.parallel.executor.passes import Passes, TracedLayer
from jaxtrain.parallel.executor.saved_values import Shelf
from jaxtrain.parallel.executor.ticks import PP, Index, Turn
from jaxtrain.parallel.layout import defers_gradient
from jaxtrain.parallel.operations import Methods, run_layer
from jaxtrain.parallel.pipeline.stacking import Stacking, recomputation
from jaxtrain.tracing import loops

Kind = Literal["forward", "backward", "weight"]


class Part(NamedTuple):
    """Consecutive slots of a chunk, whose layers recompute alike. Each part is a loop with buffers of its own."""

    slots: range
    passes: Passes
    offloads: bool

    @property
    def key(self) -> int:
        return self.slots.start

    @property
    def saved(self) -> Shelf:
        return Shelf(self.passes.saved, self.passes.offloadable if self.offloads else ())

    @property
    def deferred(self) -> Shelf:
        return Shelf(self.passes.deferred)


class Stack(NamedTuple):
    """What a group's layers on one stage carry through a step."""

    sums: Weights
    """The gradients so far."""
    reduced: Weights
    """The gradients that the last pass has already reduced, moved here from `sums`."""
    saved: dict[int, list[Array]]
    """By each part's `key`."""
    deferred: dict[int, list[Array]]
    fetched: Weights
    """ZeRO-3: the next layer to run, gathered while the one before it ran."""
    brought: dict[int, Array]
    """During backward: what the next layer to run has saved on the host, brought back likewise."""
    reports: Reports


# (part, stack, activations, this layer's weights, its row, whether its results count) → stack, activations
Visit = Callable[[Part, Stack, Any, Weights, Index, Array | None], tuple[Stack, Any]]


@dataclasses.dataclass(frozen=True)
class LayerStack:
    zero: Zero
    stacking: Stacking
    weights: Weights
    """This stage's stacked layers, from `Zero.for_step`."""
    parts: list[Part]
    tokens: Callable[[Index, Array | None], Any]
    """What the layers need to know about a micro-batch. In a turn that is not active, all of it is padding."""
    single_pass: bool
    """Whether the step has one micro-batch, so that its gradients need no adding up."""

    @property
    def depth(self) -> int:
        return self.stacking.depth

    def start(self, sums: Weights, saved_slots: int, deferred_slots: int) -> Stack:
        rows = self.stacking.slots_per_stage
        return Stack(
            sums=sums,
            reduced={},
            saved={part.key: part.saved.buffers(saved_slots * len(part.slots)) for part in self.parts},
            deferred={part.key: part.deferred.buffers(deferred_slots * len(part.slots)) for part in self.parts},
            fetched=self._fetch(0) if self.stacking.in_every_chunk else {},
            brought={},
            reports=jax.tree.map(
                lambda value: jnp.zeros((rows, *value.shape), value.dtype), self.parts[0].passes.reports
            ),
        )

    def forward(self, stack: Stack, turn: Turn, x: Array) -> tuple[Stack, Array]:
        def visit(
            part: Part, stack: Stack, x: Array, weights: Weights, row: Index, active: Array | None
        ) -> tuple[Stack, Array]:
            y, reports, saved = part.passes.forward(weights, self._layer_in(row), context, x)
            totals = jax.tree.map(
                lambda total, value: loops.add_at(total, row, _select(active, value, 0)), stack.reports, reports
            )
            stored = part.saved.store(stack.saved[part.key], self._index(part, turn.saved, row), saved)
            return stack._replace(saved=stack.saved | {part.key: stored}, reports=totals), _select(active, y, x)

        context = self.parts[0].passes.prepare(self.tokens(turn.micro_batch, turn.active))
        return self._each_layer(stack, turn, x, visit, "forward")

    def backward(self, stack: Stack, turn: Turn, dy: Array) -> tuple[Stack, Array]:
        def visit(
            part: Part, stack: Stack, dy: Array, weights: Weights, row: Index, active: Array | None
        ) -> tuple[Stack, Array]:
            saved = part.saved.load(stack.saved[part.key], self._index(part, turn.saved, row), stack.brought)
            dx, gradients, deferred = part.passes.backward(weights, self._layer_in(row), context, saved, dy)
            stored = part.deferred.store(stack.deferred[part.key], self._index(part, turn.deferred, row), deferred)
            stack = stack._replace(deferred=stack.deferred | {part.key: stored})
            return self._add(stack, row, gradients, active), _select(active, dx, dy)

        context = self.parts[0].passes.prepare(self.tokens(turn.micro_batch, turn.active))
        if not turn.last:
            return self._each_layer(stack, turn, dy, visit, "backward")
        # Each layer's gradient is reduced as soon as it is complete, while the layers below still compute.
        large = [name for name in stack.sums if not self.zero.is_small(name)]
        shards = {name: self.zero.layout.splits[name].shard_shape for name in large}
        sums, reduced = dict(stack.sums), {}
        for name, shape in shards.items():
            in_place = sums[name].shape == shape and not self.single_pass
            reduced[name] = sums.pop(name) if in_place else loops.unwritten(shape, jnp.float32)
        stack, dx = self._each_layer(stack._replace(sums=sums, reduced=reduced), turn, dy, visit, "backward")
        return stack._replace(sums={name: total for name, total in stack.sums.items() if name not in shards}), dx

    def weight(self, stack: Stack, turn: Turn) -> Stack:
        def visit(
            part: Part, stack: Stack, _: None, __: Weights, row: Index, active: Array | None
        ) -> tuple[Stack, None]:
            deferred = part.deferred.load(stack.deferred[part.key], self._index(part, turn.deferred, row), {})
            return self._add(stack, row, part.passes.weight(deferred), active), None

        return self._each_layer(stack, turn, None, visit, "weight")[0]

    def _each_layer(self, stack: Stack, turn: Turn, value: Any, visit: Visit, kind: Kind) -> tuple[Stack, Any]:
        reverse, fetch = kind != "forward", kind != "weight"

        def loop(turn: Turn, carry: tuple[Stack, Any]) -> tuple[Stack, Any]:
            for part in reversed(self.parts) if reverse else self.parts:
                carry = self._loop(part, turn, carry, visit, kind)
            return carry

        if self.stacking.in_every_chunk:
            return loop(turn, (stack, value))
        # Some chunks hold no layer of this group, so the next turn may not need a layer fetched ahead for it.
        chunks = self.stacking.chunks
        chunk = jnp.clip(turn.chunk - chunks.start, 0, len(chunks) - 1)
        holds_any = (chunk == turn.chunk - chunks.start) & (self._layer_in(chunk * self.depth) >= 0)

        def fetch_and_loop(carry: tuple[Stack, Any], active: Array | None = None) -> tuple[Stack, Any]:
            first = self._fetch(chunk * self.depth + reverse * (self.depth - 1)) if fetch else {}
            own_turn = turn._replace(chunk=chunk, next_chunk=chunk, active=active)
            stack, value = loop(own_turn, (carry[0]._replace(fetched=first), carry[1]))
            return stack._replace(fetched={}), value

        if turn.active is not None:
            return fetch_and_loop((stack, value), turn.active & holds_any)
        return loops.when(holds_any, fetch_and_loop, (stack, value), chance=self._share_of_chunks)

    def _loop(self, part: Part, turn: Turn, carry: tuple[Stack, Any], visit: Visit, kind: Kind) -> tuple[Stack, Any]:
        depth, filled, reverse = self.depth, self._layers >= 0, kind != "forward"
        upcoming = turn.next_chunk * depth + turn.next_is_backward * (depth - 1)
        first = depth - part.slots.stop if reverse else part.slots.start
        stop = first + len(part.slots)

        def row_at(step: Index) -> Index:
            return turn.chunk * depth + (depth - 1 - step if reverse else step)

        def bring_back(stack: Stack, step: Index) -> dict[int, Array]:
            if kind != "backward":
                return {}
            row = row_at(jnp.minimum(step, stop - 1))
            return part.saved.bring_back(stack.saved[part.key], self._index(part, turn.saved, row))

        def one_layer(step: Array, carry: tuple[Stack, Any]) -> tuple[Stack, Any]:
            row, current = row_at(step), carry[0].fetched
            fetched = (
                current if kind == "weight" else self._fetch(jnp.where(step + 1 < depth, row_at(step + 1), upcoming))
            )
            brought = bring_back(carry[0], step + 1)

            def run(carry: tuple[Stack, Any], active: Array | None = None) -> tuple[Stack, Any]:
                held = {name: loops.at(weight, row) for name, weight in self.weights.items() if name not in current}
                return visit(part, *carry, held | current, row, active)

            if filled.all():
                stack, value = run(carry, turn.active)
            elif turn.active is not None:
                stack, value = run(carry, turn.active & (self._layer_in(row) >= 0))
            else:
                stack, value = loops.when(
                    self._layer_in(row) >= 0, interleaved(run), carry, chance=self._share_of_slots
                )
            return stack._replace(fetched=fetched, brought=brought), value

        start = carry[0]._replace(brought=bring_back(carry[0], first)), carry[1]
        stack, value = lax.fori_loop(first, stop, interleaved(one_layer), start)
        return stack._replace(brought={}), value

    @functools.cached_property
    def _layers(self) -> np.ndarray:
        """[stage, row]: the layer's number in the model, or -1 in a spare slot."""
        numbers = [-1 if layer is None else layer for layer in self.stacking.slot_layers]
        return np.array(numbers, np.int32).reshape(-1, self.stacking.slots_per_stage)

    @property
    def _share_of_slots(self) -> float:
        """That hold a layer, in the chunks that run."""
        filled = self._layers >= 0
        slots = filled.size if self.stacking.in_every_chunk else filled[:, :: self.depth].sum() * self.depth
        return float(filled.sum() / slots)

    @property
    def _share_of_chunks(self) -> float:
        return float((self._layers[:, :: self.depth] >= 0).sum() / len(self._layers) / self.zero.layout.config.chunks)

    def _layer_in(self, row: Index) -> Array:
        return loops.at(loops.at(jnp.asarray(self._layers), collectives.rank(PP)), row)

    @beside_the_layer
    def _fetch(self, row: Index) -> Weights:
        names = filter(self.zero.gathers_at_use, self.weights)
        return {name: self.zero.for_use(name, loops.at(self.weights[name], row)) for name in names}

    def _index(self, part: Part, slot: Index, row: Index) -> Index:
        return slot * len(part.slots) + row % self.depth - part.slots.start

    @beside_the_layer
    def _add(self, stack: Stack, row: Index, gradients: Weights, active: Array | None) -> Stack:
        sums, reduced = dict(stack.sums), dict(stack.reduced)
        for name, gradient in gradients.items():
            total = self.zero.for_sum(name, _select(active, gradient, 0))
            if name not in reduced:
                sums[name] = loops.add_at(sums[name], row, total)
                continue
            if not self.single_pass:
                total += loops.at(sums.get(name, reduced[name]), row)
            reduced[name] = loops.put_at(reduced[name], row, self.zero.reduce(name, total))
        return stack._replace(sums=sums, reduced=reduced)


def layers_of(
    group: Group,
    zero: Zero,
    held: Weights,
    methods: Methods,
    tokens: Callable[[Index, Array | None], Any],
    x: Any,
    *,
    defer: bool,
    single_pass: bool,
) -> LayerStack:
    """Traces the group's layer for activations shaped like `x`. With `defer`, backward leaves a weight pass to do."""
    layout, config, trained = zero.layout, zero.layout.config, zero.layout.blueprint.trained
    stacked = {name: it for name, it in held.items() if name.removesuffix(SCALE) in group.layer.names}
    shapes = {name: layout.splits[name].working_shape[1:] for name in group.layer.names}
    one_layer = {name: jax.ShapeDtypeStruct(shapes.get(name, ()), it.dtype) for name, it in stacked.items()}
    layer, names = functools.partial(run_layer, group, methods), [name for name in stacked if name in trained]
    traced = TracedLayer(layer, one_layer, names, jax.eval_shape(lambda: tokens(0, None)), x, widen)
    deferred = [name for name in names if defer and defers_gradient(trained[name])]
    stacking, offloads = layout.stackings[group.name], config.train.offloads("activations")
    modes = recomputation(config, stacking.depth)
    parts = [Part(slots, traced.passes(mode, deferred), offloads) for mode, slots in modes]
    return LayerStack(zero, stacking, stacked, parts, tokens, single_pass)


def _select(active: Array | None, value: Array, otherwise: Array | int) -> Array:
    """A turn that is not active may have computed NaN from unwritten memory, so multiplying by zero would not do."""
    return value if active is None else jnp.where(active, value, otherwise)
