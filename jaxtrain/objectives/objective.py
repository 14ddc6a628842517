"""The base of every objective. Each method's default is that of next-token prediction. No JAX is imported here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import Section

if TYPE_CHECKING:
    from jax import Array

RowKind = Literal["documents", "pairs", "unpaired", "prompts"]
# For each kind of rows, the built-in objective that advice names. A token store records its kind under this name.
USUAL: dict[RowKind, str] = {"documents": "next_token", "pairs": "dpo", "unpaired": "apo_unpaired", "prompts": "grpo"}
# The int32 columns that every batch has.
BATCH_KEYS = ("inputs", "targets", "positions", "segments")
# The float32 column that the data may add. It is aligned with the targets.
TOKEN_WEIGHTS = "token_weights"

ReadRows = Callable[[int, int], Mapping[str, np.ndarray]]
"""Gives the columns of the rows [start, stop)."""
Arrays = Mapping[str, "Array"]
Weighed = tuple["Array", Arrays]
"""A weight for each token of a row, and the step's figures to log."""
Score = Callable[[], "Array"]
Total = Callable[[Any], Any]
PerRow = Callable[[Arrays, "Array"], Any]
"""From one row's columns and the log-probabilities of its targets to any arrays, in JAX."""


class Column(NamedTuple):
    """A value for each token, which `prepare` adds to the rows. It is 0 in rows of padding."""

    dtype: Any = np.float32
    shape: tuple[int, ...] = ()
    """Of one token's value. A column with a shape reaches only `token_loss`."""
    scored: bool = False
    """It holds token ids, and `token_loss` is given the model's log-probabilities of them in their place."""


class Reply(NamedTuple):
    ids: list[int]
    """With the token that stopped it, if one did."""
    log_probs: np.ndarray
    """Of each, at the temperature."""
    finished: bool
    text: str = ""


class Teacher(NamedTuple):
    """Another model, whose likeliest tokens are found before step 1 and kept on disk."""

    source: str
    """A run's folder, or a Hugging Face folder or name."""
    top_k: int
    mesh: str | None = None
    cache: str | None = None


class LiveModel(Protocol):
    """The model that is being trained, as `begin` and `prepare` see it. Every process must make the same calls."""

    rows: int
    """How many rows the `read` of this call has."""
    step: int
    """How many steps are done."""

    def score(self, read: ReadRows, per_row: PerRow | None = None, reference: bool = False) -> Iterator[Any]:
        """Yields, a batch of rows at a time, their targets' log-probabilities, or what `per_row` makes of them.

        With `reference`, they are those under the run's first weights, which `keeps_reference` must keep.
        """

    def sample(self, prompts: Sequence[Sequence[int]], count: int, temperature: float) -> list[list[Reply]]:
        """So many replies to each, of up to `reply_tokens`. The run's seed and the step decide them."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def share_out(self, name: str, work: Callable[[int], Any], count: int, seconds: float) -> list[Any]:
        """`work` of each number below `count`, as JSON, with the processes taking a share each.

        If a call fails or takes longer than `seconds`, all stop with an error that has `name`.
        """

    def taught(self, rows: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For each labelled token of these rows, the `teacher`'s likeliest ids and their log-probabilities."""

    def log(self, **figures: Any) -> None:
        """Adds to this step's row of `metrics.jsonl`."""

    def keep(self, names: Sequence[str], make: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        """Arrays that are made before step 1 and stored with the run, from which a resume reads them."""


class Objective:
    """The gradient is that of the sum of weight × `token_loss` over a step's labelled tokens, over their number."""

    name: ClassVar[str]
    """What `train.objective` calls it."""
    settings: ClassVar[type[Section] | None] = None
    """Its keys, as a section of the config under its name. Their values are in `options`."""
    train_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of the `train` section that only it reads."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """The dotted keys that decide what it keeps with the run, so that a resume cannot change them."""
    rows: ClassVar[RowKind] = "documents"
    """With `pairs`, documents 1 and 2 of a row are its first pair, the chosen one first, and so on. With `unpaired`,
    `token_weights` is negative in a reply to unlearn. With `prompts`, a row is one prompt, and has its `fields`."""
    columns: Mapping[str, Column] = {}
    forwards: int = 1
    """Forward passes over a step's rows, counting the one that trains."""
    forwards_before: int = 0
    """Forward passes over all the data in `begin`, before step 1."""
    imitates: bool = False
    """Whether every labelled token is one to learn. Only then does multi-token prediction train beside it."""
    on_policy: bool = False
    """Whether `prepare` uses the live weights. Then no batch is prefetched."""
    repeats: int = 1
    """How many consecutive rows of a step each row of the data fills."""
    reply_tokens: int = 0
    """The most that it samples after a prompt."""
    temperature: float = 1.0
    """Divides the logits, in training and in `score`."""
    keeps_reference: bool = False
    """Whether the run's state holds its first weights too."""
    teacher: Teacher | None = None

    def __init__(self, config: Config, options: Any = None) -> None:
        """It is called whenever a config is checked, so it must be quick. Raise `InputError` to refuse a setting."""
        self.config, self.options = config, options

    def check_fields(self, fields: Mapping[str, Any]) -> None:
        """For each row of prompts, as the data is opened. Raise `InputError` to refuse it."""

    def evaluate(self, read: ReadRows, model: LiveModel) -> dict[str, float]:
        """For held-out prompts, which have no loss: the figures to log."""
        raise InputError(f"train.objective={self.name} has no `evaluate`, so it takes no held-out prompts.")

    def begin(self, read: ReadRows, model: LiveModel) -> None:
        """On the host, at each start of a run. `read` gives all training rows, in the order of their `row_ids`."""

    def prepare(self, read: ReadRows, model: LiveModel) -> ReadRows:
        """On the host, for each step: a function that gives the rows of `read` with `columns` added."""
        return read

    def weigh(self, row: Arrays, score: Score, total: Total) -> Weighed | None:
        """On the device, for one whole row. None weighs every token by 1.

        `score()` is the log-probability of each target, and `total(x)` the sum of `x` over all rows of the step.
        """
        return None

    def token_loss(self, log_prob: Array, log_z: Array, token: Arrays) -> Array:
        """On the device, for one token: from its target's log-probability, its log-partition and its columns."""
        return -log_prob
