"""Everything that a layer may do across tokens, heads or devices. The layout and the kernels stay behind this class.

A layer is given some of each row's tokens at the full hidden width, and returns the same. `project_in` trades that for
all the tokens of its `tp` group and a share of the heads or of the MLP's width; `project_out` trades back. Anything
else that a layer computes must treat each row, token, head and MLP column by itself, or use `sum_over`.
`parallel/one_rule/mixing.py` checks that, with a plain twin of each method in `parallel/one_rule/plain_operations.py`.
In the names, b is batch, s sequence, d hidden, f a split width, h heads, k a head's width and c a token's choices.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.tracing.loops import at

Parameter = nnx.Variable | Array
SplitAxis = Literal["heads", "kv_heads", "mlp", "sequence"]
# (state, starts, *arrays, *weights) → state, output. See `Operations.recur`.
Step = Callable[..., tuple[Any, Array]]


class Lookup:
    """What an embedding may do."""

    def __init__(self, positions: Array) -> None:
        self.positions = positions
        """[b, s] of each token within its document."""

    def look_up(self, table: nnx.Variable) -> Array:
        """[b, s, width]: each token's row of one of the embedding's tables."""
        if not isinstance(value := table.get_value(), SplitTable):
            raise InputError('`look_up` takes a table, which is declared as weight(sizes, "vocab X", "embedding").')
        return value.looked_up


class SplitTable:
    """What a module holds in place of a table, since the devices each have only a part of the vocabulary."""

    def __init__(self, name: str, looked_up: Any = None) -> None:
        self._name, self.looked_up = name, looked_up

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputError(
            f"the table `{self._name}` is split over the devices, so a module cannot compute with it. An embedding "
            "gets its rows from `ops.look_up(table)`. A head returns what jaxtrain is to multiply by the table."
        )

    __getitem__ = __jax_array__ = __matmul__ = __rmatmul__ = __mul__ = __rmul__ = astype = _refuse
    T = mT = property(_refuse)


class Projections(abc.ABC):
    """The two ends of a block. An expert is given only these."""

    @abc.abstractmethod
    def project_in(self, x_bsd: Array, *weights_df: Parameter) -> list[Array]:
        """Multiplies by matrices whose output axis is `heads`, `kv_heads` or `mlp`."""

    @abc.abstractmethod
    def add_bias_in(self, x_bsf: Array, bias_f: Parameter) -> Array:
        """Adds a bias to a result of `project_in`. Among experts, each row gets that of its own expert."""

    @abc.abstractmethod
    def project_out(self, x_bsf: Array, weight_fd: Parameter, bias: Parameter | None = None) -> Array:
        """Multiplies by a matrix whose input axis is `heads` or `mlp`, and adds a bias whose axis is `hidden`."""


class Operations(Projections):
    """Made anew for each call of a layer."""

    def __init__(self, layer: Array, layers: Sequence[int], positions: Array) -> None:
        self._layer, self._layers = layer, layers
        self.positions = positions
        """[b, s] of each token within its document, for the sequence as `project_in` returns it."""
        self.reports: dict[str, Array] = {}
        self.extra_loss = jnp.float32(0)

    def of_this_layer(self, values: Sequence[Any]) -> Any:
        """This layer's entry of a list that has one for each layer of the model.

        A group's layers are one loop, so the result is a traced array, unless they all have the same entry.
        """
        first, *others = self._of_the_group(values)
        return first if all(other == first for other in others) else at(jnp.asarray(values), self._layer)

    def _of_the_group(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The layers of multi-token prediction take the last layer's entry."""
        return tuple(values[min(layer, len(values) - 1)] for layer in self._layers)

    @property
    def place_in_group(self) -> Array:
        """How many layers on from its group's first this one is."""
        return self._layer - self._layers[0]

    def report(self, name: str, total: Array, loss_weight: float = 0.0) -> None:
        """Logs a sum over the tokens of the layer's input: a scalar as its mean per token, summed over layers.

        With `loss_weight`, that much of the mean is added to the loss. Leave out the tokens that are not `is_token`.
        A layer's reports of one name add up.
        """
        self.reports[name] = self.reports[name] + total if name in self.reports else total
        if loss_weight:
            self.extra_loss += loss_weight * total

    def load_of_the_step(self, experts: int) -> Array:
        """Under `model.balance_over=batch`: this layer's `expert_load` over the whole step. 0 where nothing trains."""
        return jnp.zeros(experts, jnp.int32)

    @property
    @abc.abstractmethod
    def is_token(self) -> Array:
        """[b, s] like the layer's input; False on padding."""

    @abc.abstractmethod
    def project(self, x: Array, weight: Parameter) -> Array:
        """Multiplies by a matrix that is not split, in the run's precision and with no communication."""

    @abc.abstractmethod
    def gather(self, x_bsd: Array) -> Array:
        """From this device's piece of the sequence to the sequence that `project_in` returns."""

    @abc.abstractmethod
    def sum_over(self, axis: SplitAxis, partial: Array) -> Array:
        """Completes a sum that this device has taken over its share of an axis."""

    @abc.abstractmethod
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
        """Causal attention within each document. Keys and values may have fewer heads, and values another width.

        `window` is how many of the latest keys a query sees, its own included: one number, or one for each layer of
        the model. `scale` multiplies the scores (by default k^-½), and `soft_cap` bounds them with a tanh. `sinks` is
        one more score for each head, which takes a share of the softmax but has no value. `chunk` cuts each document
        into stretches of that many tokens, and a query sees only its own.
        """

    @abc.abstractmethod
    def recur(self, step: Step, arrays: Sequence[Array], weights: Sequence[Parameter] = ()) -> Array:
        """A recurrence or a causal convolution along the sequence, and its output, [b, s, h, ...].

        `step(state, starts, *arrays, *weights)` takes a stretch of tokens, and returns its state after them and its
        output. `state` is None before a row's first token. It must start afresh wherever `starts`, [b, s], is True.
        The arrays are [b, s, h, ...] and the weights [h, ...], where h may be any share of the heads or channels.
        """

    @abc.abstractmethod
    def run_experts(self, experts: nnx.Module, x_bsd: Array, chosen_bsc: Array, gates_bsc: Array) -> Array:
        """Sends each token through its chosen experts, and sums their outputs times its gates.

        Every weight of `experts` has `expert` as its first axis. It is called as `experts(rows, projections)`.
        A choice of `model.experts` means none.
        """
