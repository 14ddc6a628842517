"""The interface that every attention kernel has.

Arrays are [batch, sequence, heads, width]. Keys and values may have fewer heads than queries, and values a width of
their own. A kernel has an explicit backward that takes the output and log-sum-exp of the *whole* softmax, so ring
attention can call it once per hop, and attention sinks can be added outside it.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax
from jax import Array

# The score of a masked pair. It is finite, so that a query with no key to see yields no NaN.
MASKED = -1e30
NO_WINDOW = 2**30


class Documents(NamedTuple):
    """The document id of each query and key, [batch, sequence]. A query sees only the keys with its id.

    The ids rise along a row, so padding takes the largest.
    """

    queries: Array
    keys: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A query sees only the keys that stand fewer than `size` places before it."""

    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """The window of every layer in the loop, for a kernel that needs them at compile time."""
    size: Array | int


class Mask(NamedTuple):
    causal: bool
    """If so, the queries are the last of the keys, in rising order. Any keys before them are a window's halo."""
    documents: Documents | None = None
    """None where each row is one document."""
    window: Window | None = None
    """Only with `causal`, and only for tokens that follow each other in their row."""


class Options(NamedTuple):
    scale: float | None = None
    soft_cap: float | None = None
    """Scores become `soft_cap · tanh(score / soft_cap)`."""
    chunk: int | None = None
    """Kernels need not read it, since the documents' ids then tell the chunks apart."""

    def scale_for(self, q: Array) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale


@dataclasses.dataclass(frozen=True)
class Use:
    """One way in which a run calls its kernel, on one device."""

    dtype: str
    head_dim: int
    value_dim: int
    many_documents: bool = False
    windows: tuple[int, ...] = (NO_WINDOW,)
    """The window of each layer that makes this call."""
    options: Options = Options()  # noqa: RUF009
    halo: int = 0
    """How many more keys there are than queries."""
    rows: int = 1
    length: int = 1024
    heads: int = 4
    kv_heads: int = 2

    def window(self, size: Array | int) -> Window | None:
        """The `Window` that a layer with this `size` passes to the kernel."""
        return None if set(self.windows) == {NO_WINDOW} else Window(self.windows, size)


class AttentionKernel(Protocol):
    @property
    def name(self) -> str: ...

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        """The output, and the fp32 log-sum-exp as [batch, heads, sequence].

        A query that sees no key gets a finite output and a log-sum-exp of at most `MASKED / 2`.
        """

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients of q, k and v. If these are only some of the keys, q's is a partial sum."""
