"""A layer's operations in plain JAX, for finding out what the layer does outside them.

Each treats tokens apart: what the real one mixes is jaxtrain's to get right. An `exchange` stands where the real
one communicates. They also refuse the arguments that the real ones would take wrongly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError, suggest
from jaxtrain.kernels.stretches import Summarised
from jaxtrain.model.operations import Operations, Parameter, Projections, SplitAxis, Step
from jaxtrain.parallel.stream import DeviceSizes
from jaxtrain.settings.model import ModelConfig
from jaxtrain.tracing.splits import exchange

EXPERT_OUTPUT = "expert_output"
_SUMS = {"heads": "heads", "mlp": "heads", "shared_mlp": "heads", "kv_heads": "kv_heads", "sequence": "sequence"}


# (step, starts, arrays, weights) → output
RunStep = Callable[[Step, Array, Sequence[Array], Sequence[Array]], Array]


def on_whole_rows(step: Step, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
    result = step(None, starts_bs, *arrays, *weights)
    out = result[1] if isinstance(result, tuple | list) and len(result) == 2 else None
    if not isinstance(out, Array) or out.ndim < 3 or out.shape[:2] != starts_bs.shape:
        raise InputError(
            f"the step of `ops.recur` returns {jax.tree.map(jnp.shape, result)}. It must return its state, and one "
            "array of [rows, tokens, heads, ...]."
        )
    return out


class PlainOperations(Operations):
    """`positions` has the length that `project_in` returns, and `is_token` that of the layer's input."""

    def __init__(
        self,
        model: ModelConfig,
        layer: Array,
        layers: Sequence[int],
        positions: Array,
        is_token: Array,
        sizes: DeviceSizes,
        row_length: int,
        run_step: RunStep = on_whole_rows,
    ) -> None:
        super().__init__(layer, layers, positions)
        self._model, self._is_token, self._sizes = model, is_token, sizes
        self._row_length, self._run_step = row_length, run_step
        self.totals: list[Array] = []
        """What was reported, as the devices sum it."""

    @property
    def is_token(self) -> Array:
        return self._is_token

    def of_this_layer(self, values: Sequence[Any]) -> Any:
        self._check_one_for_each_layer("of_this_layer", values)
        return super().of_this_layer(values)

    def report(self, name: str, total: Array, loss_weight: float = 0.0) -> None:
        super().report(name, total, loss_weight)
        self.totals.append(exchange("report", jnp.asarray(total)))

    def project_in(self, x_bsd: Array, *weights_df: Parameter) -> list[Array]:
        whole_bsd = self.gather(x_bsd)
        return [self.project(whole_bsd, weight) for weight in weights_df]

    def add_bias_in(self, x_bsf: Array, bias_f: Parameter) -> Array:
        return x_bsf + bias_f[...]

    def project_out(self, x_bsf: Array, weight_fd: Parameter, bias: Parameter | None = None) -> Array:
        out_bsd = _with_length("project_out", self.project(x_bsf, weight_fd), self.positions, self._is_token)
        return out_bsd if bias is None else out_bsd + bias[...]

    def project(self, x: Array, weight: Parameter) -> Array:
        return _times(x, weight[...])

    def gather(self, x_bsd: Array) -> Array:
        return _with_length("gather", x_bsd, self._is_token, self.positions)

    def sum_over(self, axis: SplitAxis, partial: Array) -> Array:
        if axis not in _SUMS:
            raise InputError(f"sum_over has no axis {axis}. {suggest(str(axis), _SUMS)}")
        return jax.tree.map(lambda term: exchange(f"sum_over {_SUMS[axis]}", jnp.asarray(term)), partial)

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
        if isinstance(window, Sequence):
            self._check_one_for_each_layer("window", window)
        out_bshk = self._along_the_sequence(q_bshk, k_bshk, v_bshk) * (1.0 if scale is None else scale)
        return out_bshk if sinks is None else out_bshk + sinks[...][:, None]

    def _along_the_sequence(self, *arrays_bshk: Array) -> Array:
        """Any mixer that keeps rows and heads apart. It gives the first array's heads and the last one's width."""
        heads = arrays_bshk[0].shape[2]
        *others, last = (jnp.repeat(it, heads // it.shape[2], axis=2) for it in arrays_bshk)
        out_bshk = jnp.tanh(last + sum(it.mean(-1, keepdims=True) for it in others))
        if out_bshk.shape[:2] != self.positions.shape:  # These are not the micro-batch's rows, so the mixing counts.
            return out_bshk.cumsum(1)
        return jnp.where(self.positions[..., None, None] >= 0, out_bshk, 0)

    def recur(self, step: Step, arrays: Sequence[Array], weights: Sequence[Parameter] = ()) -> Array:
        """The step gets whole rows of a share of the heads, as under `cp`."""
        (rows, length), share = self.positions.shape, self._sizes.recurring_heads
        values, whole = [weight[...] for weight in weights], (rows, self._row_length)
        if (
            not arrays
            or any(it.ndim < 3 or it.shape[:2] != (rows, length) for it in arrays)
            or not all(it.ndim for it in values)
        ):
            raise InputError(
                f"`ops.recur` is given arrays of {[it.shape for it in arrays]} and weights of "
                f"{[it.shape for it in values]}. It takes arrays of [rows, tokens, heads, ...], made from "
                "`project_in`'s results, and weights of [heads, ...]."
            )
        if isinstance(step, Summarised):
            return self._summarised(step, arrays, values)
        inputs = [exchange("recur input", it, (*whole, int(it.shape[2] * share), *it.shape[3:])) for it in arrays]
        own = [exchange("recur weight", it, (int(len(it) * share), *it.shape[1:])) for it in values]
        out = self._run_step(step, exchange("recur starts", self.positions == 0, whole), inputs, own)
        return exchange("recur output", out, (rows, length, int(out.shape[2] / share), *out.shape[3:]))

    def _summarised(self, step: Summarised, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
        """jaxtrain's own steps keep the rule, as `attend` does, so only their arguments are tried."""
        jax.eval_shape(step, None, self.positions == 0, *arrays, *weights)
        *others, last = (it if it.ndim == 4 else it[..., None] for it in arrays)
        out_bshk = self._along_the_sequence(last, *others, last) + sum(it.mean(-1, keepdims=True) for it in weights)
        return exchange("summarised output", out_bshk if arrays[-1].ndim == 4 else out_bshk[..., 0])

    def run_experts(self, experts: nnx.Module, x_bsd: Array, chosen_bsc: Array, gates_bsc: Array) -> Array:
        path, first = nnx.to_flat_state(nnx.state(experts))[0]
        if len(first[...]) != self._model.experts * self._sizes.experts:
            name = ".".join(map(str, path))
            raise InputError(
                f'the experts\' weight {name} needs `expert` as its first axis, as in "expert hidden mlp".'
            )
        rows = jnp.ones((self._sizes.expert_rows, x_bsd.shape[-1]), x_bsd.dtype)
        out_rd = exchange("run_experts", experts(rows, _ExpertProjections()))
        out_d = exchange("expert rows", out_rd, (1, out_rd.shape[1]))[0]
        return jnp.tanh(x_bsd + out_d + (gates_bsc * (chosen_bsc >= 0)).sum(-1, keepdims=True))

    def _check_one_for_each_layer(self, name: str, values: Sequence[Any]) -> None:
        if len(values) != self._model.layers:
            raise InputError(
                f"{name} is given {len(values)} entries, and needs one for each of the model's {self._model.layers} "
                "layers, those of other groups too."
            )


class _ExpertProjections(Projections):
    def project_in(self, x_bsd: Array, *weights_df: Parameter) -> list[Array]:
        return [_times(x_bsd, _of_one_expert(weight)) for weight in weights_df]

    def add_bias_in(self, x_bsf: Array, bias_f: Parameter) -> Array:
        return x_bsf + _of_one_expert(bias_f)

    def project_out(self, x_bsf: Array, weight_fd: Parameter, bias: Parameter | None = None) -> Array:
        """The result stays a term of a sum over `tp` until the experts return. Only one rank adds the bias."""
        with jax.named_scope(EXPERT_OUTPUT):
            out = _times(x_bsf, _of_one_expert(weight_fd))
        return out if bias is None else out * _of_one_expert(bias)


def _times(x: Array, matrix: Array) -> Array:
    return jax.lax.dot_general(x, matrix.astype(x.dtype), (((x.ndim - 1,), (0,)), ((), ())))


def _of_one_expert(parameter: Parameter) -> Array:
    stacked = parameter[...]
    return exchange("experts", stacked, (1, *stacked.shape[1:]))[0]


def _with_length(name: str, x_bsd: Array, before_bs: Array, after_bs: Array) -> Array:
    has_that_length = x_bsd.shape[1:2] == before_bs.shape[1:]
    return exchange(name, x_bsd, (len(x_bsd), after_bs.shape[1], *x_bsd.shape[2:]) if has_that_length else None)
