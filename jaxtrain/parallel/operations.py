"""A layer's operations as one device of a mesh runs them. With one device, every collective drops out."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.kernels.attention import NO_WINDOW, Options, Window
from jaxtrain.model.adapted import Adapted, take_apart
from jaxtrain.model.blueprint import Group
from jaxtrain.model.decoder import Stream
from jaxtrain.model.operations import Operations, Parameter, SplitAxis, Step
from jaxtrain.model.weights import PROBE, Reports, Weights
from jaxtrain.parallel import collectives
from jaxtrain.parallel.context import recurrence
from jaxtrain.parallel.context.attention import zigzag_order
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.parallel.layout import CP, RULES, TENSOR
from jaxtrain.parallel.tensor import sequence
from jaxtrain.parallel.tensor.projections import TensorParallel
from jaxtrain.tracing.loops import at
from jaxtrain.tracing.saving import keep, within

# Padding comes last, so the largest id keeps the ids in order, which lets kernels skip blocks.
PADDING_ID = 2**30


class Tokens(NamedTuple):
    """What every layer may need to know about a micro-batch. The arrays are [batch, this `cp` rank's sequence]."""

    positions: Array
    document_ids: Array | None
    """None where each row is one document."""
    is_token: Array
    """False on padding."""
    loss_per_token: Array
    """The weight of one token in the step's loss."""
    has_ahead: Array | None = None
    """For the predictors: [b, s, predictor], whether a document goes on for as far as each looks."""

    @classmethod
    def of(cls, positions: Array, segments: Array, many_documents: bool, loss_per_token: Array) -> "Tokens":
        ids = jnp.where(segments > 0, segments, PADDING_ID) if many_documents else None
        return cls(positions, ids, segments > 0, loss_per_token)


# (q, k, v, document ids, window, options, sinks) → output
Attend = Callable[[Array, Array, Array, Array | None, Window | None, Options, Array | None], Array]


@dataclasses.dataclass(frozen=True)
class Methods:
    """How the heavy operations run."""

    attend: Attend
    longest_row: int
    """A window of at least this many keys hides nothing, and is left out."""
    projections: TensorParallel = dataclasses.field(default_factory=TensorParallel)
    experts: ExpertMethods = dataclasses.field(default_factory=ExpertMethods)
    recur: Callable[[Step, Array, Sequence[Array], Sequence[Array]], Array] = recurrence.recur
    load: Array | None = None
    """[layer, expert]: the whole step's, if it has been counted."""


def run_layer(
    group: Group, methods: Methods, weights: Weights, number: Array, tokens: Tokens, x: Stream
) -> tuple[tuple[Stream, Array], Reports]:
    """One layer of a group, as `passes` takes it."""
    weights = dict(weights)
    projections = methods.projections.of_layer(number, weights.pop(PROBE, None), tokens.loss_per_token)
    if tokens.has_ahead is not None:
        tokens = tokens._replace(is_token=tokens.is_token & at(tokens.has_ahead, number - group.layers[0], axis=2))
    operations = DeviceOperations(dataclasses.replace(methods, projections=projections), tokens, number, group.layers)
    y = like_its_input(group.name, group.run(weights, x, operations), x)
    return (y, operations.extra_loss * tokens.loss_per_token), operations.reports


def like_its_input(group: str, y: Stream, x: Stream) -> Stream:
    """A layer's result, in the types of its input."""
    if (made := jax.tree.map(jnp.shape, y)) != (given := jax.tree.map(jnp.shape, x)):
        raise InputError(
            f"a layer of `{group}` turns an input of shape {given} into {made}. It must return all of the stream as "
            "it got it, with its own piece of the sequence, so each `project_in` needs a `project_out`."
        )
    return jax.tree.map(lambda new, old: new.astype(old.dtype), y, x)


def _value(parameter: Parameter) -> Array:
    return parameter[...]


def _plus_adapter(out: Array, x: Array, adapter: Adapted | None, exchange: Callable[[Array], Array]) -> Array:
    """The narrow values in the middle make the same exchange over `tp` as the matrix's input or output does."""
    if adapter is None:
        return out
    narrow = keep(exchange(x @ adapter.a.astype(x.dtype)), "costly")
    return keep(out + (narrow * adapter.scale) @ adapter.b.astype(x.dtype), "costly")


class DeviceOperations(Operations):
    def __init__(self, methods: Methods, tokens: Tokens, layer: Array, layers: Sequence[int]) -> None:
        super().__init__(layer, layers, tokens.positions)
        self._methods, self._tokens = methods, tokens

    @property
    def is_token(self) -> Array:
        return sequence.own_piece(self._tokens.is_token)

    def project_in(self, x_bsd: Array, *weights_df: Parameter) -> list[Array]:
        matrices, adapters = zip(*map(take_apart, weights_df), strict=True)
        width = collectives.ranks(TENSOR) * max(matrix.shape[-1] for matrix in matrices)
        with within("widening_projection", width > x_bsd.shape[-1]):
            outs = zip(self._methods.projections.gather_and_project(x_bsd, *matrices), adapters, strict=True)
            return [_plus_adapter(out, x_bsd, adapter, sequence.gather_sequence) for out, adapter in outs]

    def add_bias_in(self, x_bsf: Array, bias_f: Parameter) -> Array:
        return (x_bsf + _value(bias_f)).astype(x_bsf.dtype)

    def project_out(self, x_bsf: Array, weight_fd: Parameter, bias: Parameter | None = None) -> Array:
        matrix, adapter = take_apart(weight_fd)
        out_bsd = keep(self._methods.projections.project_and_scatter(x_bsf, matrix), "costly")
        out_bsd = _plus_adapter(out_bsd, x_bsf, adapter, sequence.reduce_scatter_sequence)
        return out_bsd if bias is None else (out_bsd + _value(bias)).astype(out_bsd.dtype)

    def project(self, x: Array, weight: Parameter) -> Array:
        matrix, adapter = take_apart(weight)
        return _plus_adapter(self._methods.projections.matmul(x, matrix), x, adapter, lambda narrow: narrow)

    def gather(self, x_bsd: Array) -> Array:
        return sequence.gather_sequence(x_bsd)

    def sum_over(self, axis: SplitAxis, partial: Array) -> Array:
        return keep(collectives.all_reduce(partial, ("cp", *TENSOR) if axis == "sequence" else RULES[axis]), "costly")

    def load_of_the_step(self, experts: int) -> Array:
        load = self._methods.load
        return super().load_of_the_step(experts) if load is None else at(load, self._layer)

    def attend(
        self,
        q_bshk: Array,
        k_bshk: Array,
        v_bshk: Array,
        *,
        window: int | Sequence[int | None] | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Parameter | None = None,
        chunk: int | None = None,
    ) -> Array:
        ids, sinks = self._tokens.document_ids, None if sinks is None else _value(sinks)
        chunk = chunk if chunk and chunk < self._methods.longest_row else None
        if chunk:
            # As a window too, it spares `cp` the keys that no query of a piece can see.
            ids, window = self._chunk_ids(chunk), [min(size or chunk, chunk) for size in self._by_layer(window)]
        return self._methods.attend(
            q_bshk, k_bshk, v_bshk, ids, self._window(window), Options(scale, soft_cap, chunk), sinks
        )

    def _chunk_ids(self, chunk: int) -> Array:
        """Each chunk is a document, whose id is where it starts in the row."""
        cp, length = collectives.ranks(CP), self.positions.shape[1]
        places = at(jnp.asarray(zigzag_order(cp * length, cp).reshape(cp, -1), jnp.int32), collectives.rank(CP))
        return jnp.where(self._tokens.is_token, places - self.positions % chunk, PADDING_ID)

    def _by_layer(self, window: int | Sequence[int | None] | None) -> Sequence[int | None]:
        return window if isinstance(window, Sequence) else [window] * (self._layers[-1] + 1)

    def _window(self, window: int | Sequence[int | None] | None) -> Window | None:
        sizes = [size if size and size < self._methods.longest_row else NO_WINDOW for size in self._by_layer(window)]
        own = self._of_the_group(sizes)
        return None if set(own) == {NO_WINDOW} else Window(own, self.of_this_layer(sizes))

    def recur(self, step: Step, arrays: Sequence[Array], weights: Sequence[Parameter] = ()) -> Array:
        return self._methods.recur(step, self.positions == 0, list(arrays), [_value(it) for it in weights])

    def run_experts(self, experts: nnx.Module, x_bsd: Array, chosen_bsc: Array, gates_bsc: Array) -> Array:
        return self._methods.experts.run(self._methods.projections.matmul, experts, x_bsd, chosen_bsc, gates_bsc)
