"""One device's pass of some tokens through the model, with its share of the cache. Stages take their turns."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxtrain.families.registry import blueprint_of
from jaxtrain.kernels.attention import NO_WINDOW, Options, Window
from jaxtrain.kernels.cached_attention import CachedAttention
from jaxtrain.model.blueprint import Group
from jaxtrain.model.decoder import Stream
from jaxtrain.model.operations import Step
from jaxtrain.model.token_rows import ROWS
from jaxtrain.model.weights import Weights
from jaxtrain.parallel import collectives, stream
from jaxtrain.parallel.context.recurrence import blank_state
from jaxtrain.parallel.executor.ticks import PP
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.parallel.operations import Methods, Tokens, run_layer
from jaxtrain.parallel.placement import Placement
from jaxtrain.parallel.tensor import sequence, vocabulary
from jaxtrain.sampling.caches import AttentionCall, Decode, Prefill
from jaxtrain.sampling.working_weights import Working, WorkingWeights
from jaxtrain.tracing import loops

Cache = dict[str, list[Any]]
"""For each layer, an entry for each of its calls of `attend` and `recur`. Stages' layers in one place share a name."""


class _Call(NamedTuple):
    windows: Sequence[int]
    """For each of the group's layers. A recurrence has none."""
    shapes: Any
    """Of one token's key and value, or of one row's state."""


class _Layer(NamedTuple):
    group: Group
    number: int
    stage: int
    row: int
    """Among the stage's slots for the group."""
    windows: tuple[int | None, ...]
    """For each call."""

    @property
    def cache_name(self) -> str:
        return f"{self.group.name} {self.row} {self.windows}"


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    placement: Placement
    working: WorkingWeights
    length: int
    """The most tokens of a prompt and its reply."""
    experts: ExpertMethods
    attention: CachedAttention

    @functools.cached_property
    def blueprint(self) -> Any:
        config = self.placement.layout.config
        return blueprint_of(config.model.without_predictors, config.tuning)

    @property
    def recurs(self) -> bool:
        return any(not call.windows for calls in self._calls.values() for call in calls)

    def blank_cache(self, slots: int) -> Cache:
        def entry(call: _Call, window: int | None) -> Any:
            if not call.windows:
                return jax.tree.map(lambda it: jnp.zeros((slots, *it.shape), it.dtype), call.shapes)
            return [jnp.zeros((slots, it.shape[0], window or self.length, it.shape[1]), it.dtype) for it in call.shapes]

        return {it.cache_name: list(map(entry, self._calls[it.group.name], it.windows)) for it in self._layers}

    def __call__(self, weights: Working, cache: Cache, tokens: Prefill | Decode) -> tuple[Array, Cache]:
        """What the head's table multiplies, [tokens, hidden]."""
        blueprint, cache, stage = self.blueprint, dict(cache), 0
        shares = {name: vocabulary.embed(self._table(weights, name), tokens.ids[None]) for name in blueprint.tables}
        outer = {name: self.working.for_use(name, weights[name]) for name in blueprint.dense_names(*blueprint.outer)}
        looked_up, positions = collectives.all_reduce(shares, PP), sequence.own_piece(tokens.positions[None])
        x = stream.enter(blueprint, self._sizes(len(tokens.ids)), outer, looked_up, positions)
        for layer in self._layers:
            x, stage = x if layer.stage == stage else _from_stage(stage, x), layer.stage
            own = {name: weights[name][layer.row] for name in layer.group.layer.names}
            run = functools.partial(self._run_layer, layer.group, layer.windows, own, jnp.int32(layer.number), tokens)
            is_here = collectives.rank(PP) == stage
            x, cache[layer.cache_name] = loops.when(is_here, run, (x, cache[layer.cache_name]), chance=1)
        return sequence.gather_sequence(stream.leave(blueprint, outer, _from_stage(stage, x))[0])[0], cache

    def head(self, weights: Working) -> vocabulary.SplitHead:
        blueprint = self.blueprint
        return vocabulary.SplitHead(self._table(weights, blueprint.head), blueprint.model.vocab, blueprint.logit_cap)

    def _table(self, weights: Working, name: str) -> vocabulary.TableSlice:
        """All stages take part, with the rows that they store."""
        axes, rows = self.placement.layout.splits[name].spec[0], self.working.for_use(name, weights[name])
        return vocabulary.TableSlice(rows, axes, self.blueprint.trained_tokens, weights.get(name + ROWS))

    def _sizes(self, tokens: int) -> stream.DeviceSizes:
        return stream.DeviceSizes.under_tp(self.blueprint, 1, tokens, self.placement.layout.config.mesh.tp)

    @functools.cached_property
    def _layers(self) -> list[_Layer]:
        return sorted(self._each_layer(), key=lambda layer: layer.number)

    def _each_layer(self) -> Iterator[_Layer]:
        for group in self.blueprint.groups:
            for stage, held in enumerate(self.placement.layout.layer_slots[group.name].layers):
                for row, number in enumerate(held.ravel().tolist()):
                    if number >= 0:
                        calls, index = self._calls[group.name], group.layers.index(number)
                        sizes = (call.windows[index] if call.windows else NO_WINDOW for call in calls)
                        yield _Layer(group, number, stage, row, tuple(None if it == NO_WINDOW else it for it in sizes))

    @functools.cached_property
    def _run_layer(self) -> Any:
        """Jitted, so that like layers are traced once."""

        def run(
            group: Group, windows: Any, weights: Weights, number: Array, tokens: Prefill | Decode, carry: Any
        ) -> tuple[Stream, list[Any]]:
            (x, before), after = carry, list[Any]()

            def attend(q: Array, k: Array, v: Array, _: Any, __: Any, options: Options, sinks: Array | None) -> Array:
                call = AttentionCall(q, k, v, windows[len(after)], options, sinks)
                rings, out = tokens.attend(before[len(after)], call, self.attention)
                after.append(rings)
                return out

            def recur(step: Step, _: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
                states, out = tokens.recur(before[len(after)], step, arrays, weights)
                after.append(states)
                return out

            return self._through(group, attend, recur, weights, number, tokens, x), after

        return jax.jit(run, static_argnums=(0, 1))

    def _through(
        self, group: Group, attend: Any, recur: Any, weights: Weights, number: Array, tokens: Any, x: Stream
    ) -> Stream:
        methods = Methods(attend, self.length, experts=self.experts, recur=recur)
        weights = {name: self.working.for_use(name, it[0]) for name, it in weights.items()}
        row = Tokens(tokens.positions[None], None, tokens.is_token[None], jnp.zeros(()))
        return run_layer(group, methods, weights, number, row, x)[0][0]

    @functools.cached_property
    def _calls(self) -> dict[str, list[_Call]]:
        """By group, found by tracing its layer."""
        found: dict[str, list[_Call]] = {}
        count = 2 * self.placement.layout.config.mesh.tp

        def trace(group: Group, weights: Working) -> None:
            calls = found[group.name] = []

            def attend(q: Array, k: Array, v: Array, _: Any, window: Window | None, *__: Any) -> Array:
                shapes = [jax.ShapeDtypeStruct(it.shape[2:], it.dtype) for it in (k, v)]
                calls.append(_Call(window.sizes if window else [NO_WINDOW] * len(group.layers), shapes))
                return jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype)

            def recur(step: Step, starts: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
                calls.append(_Call((), jax.eval_shape(lambda: blank_state(step, starts, arrays, weights))))
                return step(None, starts, *arrays, *weights)[1]

            shapes = stream.stream_shapes(self.blueprint, self._sizes(count), jnp.dtype(self.working.dtype))
            tokens = Decode(jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.int32), jnp.ones(count, bool))
            own = {name: weights[name][0] for name in group.layer.names}
            self._through(group, attend, recur, own, jnp.int32(0), tokens, jax.tree.map(jnp.zeros_like, shapes))

        specs: Any = {"in_specs": (self.working.specs,), "out_specs": PartitionSpec()}
        for group in self.blueprint.groups:
            traced = jax.shard_map(functools.partial(trace, group), mesh=self.placement.mesh, check_vma=False, **specs)
            jax.eval_shape(traced, self.working.structs)
        return found


def _from_stage(stage: int, x: Stream) -> Stream:
    """On every stage."""
    if collectives.ranks(PP) == 1:
        return x
    return collectives.all_reduce(jax.tree.map(lambda it: jnp.where(collectives.rank(PP) == stage, it, 0), x), PP)
