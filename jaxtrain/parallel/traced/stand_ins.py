"""What `layer_costs` traces in place of attention and of the exchange of experts' rows."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from jaxtrain.kernels.attention import NO_WINDOW, Mask, Options
from jaxtrain.kernels.blocks import Blocks
from jaxtrain.kernels.grouped_matmul import BlockLoop
from jaxtrain.kernels.matmul import Matmul
from jaxtrain.kernels.recurrence_uses import LinearUse
from jaxtrain.kernels.stretches import Summarised
from jaxtrain.model.operations import Step
from jaxtrain.parallel.context import recurrence
from jaxtrain.parallel.expert import dispatch
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.tracing.saving import keep

# Primes, so that a size shows whether it grows with the tokens or with the experts' rows.
TOKENS, ROWS = 10_007, 10_009


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    windows: tuple[int, ...]
    """Of each layer of the group; `NO_WINDOW` where it has none."""
    options: Options


class RecurrenceCall(NamedTuple):
    """Bytes a token, but for `summaries`."""

    exchanged: list[float]
    """The inputs and then the output, where `cp` trades them for whole rows."""
    residuals: float
    summaries: list[tuple[int, int]]
    """Otherwise the heads of a summary and of a state, and the bytes of each."""
    fused: tuple[float, float] = 0, 0
    """What a fused kernel moves in forward and in backward."""


stand_in = Primitive("stand_in")
stand_in.multiple_results = True
stand_in.def_abstract_eval(lambda like, *_, kind, results: [like.update(shape=s, dtype=d) for s, d in results])


def _opaque(kind: str, operands: Iterable[Array], *results: Any) -> list[Array]:
    return stand_in.bind(*operands, kind=kind, results=tuple((x.shape, x.dtype) for x in results))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 2, 3))
def _move(kind: str, x: Array, rows_before: int, rows_after: int) -> Array:
    return _opaque(kind, [x], jax.ShapeDtypeStruct((rows_after, x.shape[1]), x.dtype))[0]


_move.defvjp(
    lambda kind, x, before, after: (_move(kind, x, before, after), None),
    lambda kind, before, after, _, d_out: (_move(kind, d_out, after, before),),
)


@jax.custom_vjp
def _fused_recurrence(*arrays: Array) -> Array:
    return _opaque("recurrence", arrays, arrays[-1])[0]


_fused_recurrence.defvjp(
    lambda *arrays: (_fused_recurrence(*arrays), arrays),
    lambda arrays, d_out: tuple(_opaque("recurrence", [*arrays, d_out], *arrays)),
)


class _WithOneExpert(BlockLoop):
    def __call__(self, matmul: Matmul, x: Array, stacks: list[Array], blocks: Blocks, hidden_axis: int) -> list[Array]:
        return [matmul(x, stack[0]) for stack in stacks]


def _summary_sizes(step: Summarised, *operands: Array) -> list[tuple[int, int]]:
    def summary_and_state(*operands: Array) -> tuple[Array, Array]:
        tokens = step.stretch(*operands)
        return tokens.summary(), tokens.blank()

    sent = jax.eval_shape(summary_and_state, *operands)
    return [(it.shape[1], math.prod(it.shape[2:]) * it.dtype.itemsize) for it in sent]


class StandIns:
    """An attention kernel and an exchange of rows that only take notes, and `ops.recur` with notes."""

    name = "stand-in"

    def __init__(self, layers: int, fuses_recurrences: bool) -> None:
        self.linear_uses: list[LinearUse] = []
        self.calls: list[AttentionCall] = []
        self.recurrences: list[RecurrenceCall] = []
        self.assignments, self._layers, self._fuses = 0, layers, fuses_recurrences

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        batch, length, heads, _ = q.shape
        shapes = ((batch, length, heads, v.shape[3]), q.dtype), ((batch, heads, length), jnp.dtype("float32"))
        out, lse = _opaque("attention_forward", [q, k, v], *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        return out, lse

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        # JAX traces a forward rule more than once, but a backward rule once for each call.
        windows = mask.window.sizes if mask.window else (NO_WINDOW,) * self._layers
        self.calls.insert(0, AttentionCall(q.shape[2], k.shape[2], q.shape[3], v.shape[3], windows, options))
        d_q, d_k, d_v = _opaque("attention_backward", [q, k, v, out, lse, d_out], q, k, v)
        return d_q, d_k, d_v

    def recur(self, step: Step, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
        def bytes_a_token(values: Any) -> float:
            return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(values)) / starts_bs.size

        def residuals(starts: Array, *operands: Array) -> list[Array]:
            return jax.tree.leaves(jax.vjp(lambda *given: step(None, starts, *given)[1], *operands)[1])

        operands, use = (starts_bs, *arrays, *weights), LinearUse.of(step, arrays)
        self.linear_uses += [use] if use else []
        sizes = _summary_sizes(step, *operands) if isinstance(step, Summarised) else []
        if use and self._fuses and not use.limit:
            forward, backward, held = use.fused_bytes()
            self.recurrences.append(RecurrenceCall([], held, sizes, (forward, backward)))
            return keep(_fused_recurrence(*keep(arrays, "cheap")), "costly")
        out, is_cheap = recurrence.recur(step, starts_bs, arrays, weights), getattr(step, "is_element_wise", False)
        held = 0 if is_cheap else bytes_a_token(jax.eval_shape(residuals, *operands))
        self.recurrences.append(RecurrenceCall([] if sizes else list(map(bytes_a_token, [*arrays, out])), held, sizes))
        return out

    @property
    def experts(self) -> ExpertMethods:
        return ExpertMethods(_WithOneExpert(), apply_experts=self.apply_experts)

    def apply_experts(self, experts: dispatch.Experts, inputs: dispatch.Inputs, chosen_tc: Array) -> Array:
        tokens, choices = len(chosen_tc), chosen_tc.size
        self.assignments += choices
        rows = _move("row_move", inputs.x_td, tokens, ROWS)
        gates = keep(_move("gate_move", inputs.gates_tc.reshape(-1, 1), choices, ROWS), "costly")
        one_block = Blocks(jnp.zeros(1, jnp.int32), jnp.arange(2), 1)
        return _move("row_move", experts.compute(inputs.weights, rows, gates, one_block), ROWS, tokens)
