"""The user's functions that see each logged row. They may sample from the model, add figures, and stop the run."""

import contextlib
import inspect
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxtrain.errors import InputError
from jaxtrain.job.team import Team
from jaxtrain.monitoring.logged_rows import RUNS_OWN_KEYS, LoggedRow
from jaxtrain.text import to_json

if TYPE_CHECKING:
    from jaxtrain.data import Tokenizer

Callback = Callable[..., Any]
"""Takes a row, or a row and a `CallbackModel`."""
Continue = Callable[[list[list[int]], int, float, int, bool], list[str]]
"""From prompts, `max_tokens`, a temperature, a seed and whether they are chats to the texts after them."""
MOST_TOKENS = 1 << 20


def checked(callbacks: Iterable[Callback] | None) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else None
    if listed is None or not all(map(callable, listed)):
        raise InputError("callbacks must be a list of functions that each take a row. callbacks=[print] would work.")
    return listed


class CallbackModel:
    """The weights after the row's step. It serves only during the call that it is given to."""

    def __init__(self, row: LoggedRow, tokenizer: "Tokenizer", vocab: int, continue_: Continue) -> None:
        self._row, self._tokenizer, self._vocab, self._continue = row, tokenizer, vocab, continue_
        self.logged: LoggedRow = {}
        self.is_open = True

    def generate(
        self, prompts: Sequence[str | list[dict[str, Any]]], max_tokens: int = 64, temperature: float = 0, seed: int = 0
    ) -> list[str]:
        """The text after each prompt, which is a text or a list of messages. At 0 it takes the likeliest tokens."""
        self._check_is_open()
        if isinstance(prompts, str) or not all(isinstance(it, str | list) for it in prompts):
            raise InputError('model.generate takes a list of texts or of chats. ["Once upon"] would work.')
        if not (0 < max_tokens <= MOST_TOKENS and 0 <= temperature < math.inf):
            raise InputError(f"model.generate needs max_tokens from 1 to {MOST_TOKENS:,}, and a temperature from 0.")
        tokenizer, chats = self._tokenizer, any(isinstance(it, list) for it in prompts)
        ids = [tokenizer.encode(it) if isinstance(it, str) else tokenizer.chat_prompt(it) for it in prompts]
        if not all(each and max(each) < self._vocab for each in ids):
            raise InputError(f"model.generate needs prompts of a token or more, within model.vocab={self._vocab}.")
        return self._continue(ids, int(max_tokens), float(temperature), int(seed), chats) if ids else []

    def log(self, **figures: Any) -> None:
        """Adds numbers, or anything else that JSON holds, to the row."""
        self._check_is_open()
        for name in figures.keys() & (self._row.keys() | RUNS_OWN_KEYS):
            raise InputError(f"model.log: the run logs {name} itself. my_{name} would work.")
        self.logged |= json.loads(json.dumps(figures, default=_as_plain))

    def _check_is_open(self) -> None:
        if not self.is_open:
            raise InputError("a callback's model serves only during that call, since the next step changes it.")


def _as_plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise InputError(f"model.log cannot write a {type(value).__name__}. Give a number, a text or a list.")
    return value.tolist()


class Callbacks:
    """Only rank 0 calls them, and tells the others when to sample and the outcome. All must make the same calls."""

    def __init__(self, functions: list[Callback], team: Team, tokenizer: "Tokenizer", vocab: int) -> None:
        self._functions, self._team, self._tokenizer, self._vocab = functions, team, tokenizer, vocab
        self._error: BaseException | None = None
        self.exist = team.on_first(lambda: bool(functions))
        self.stop = False
        """Whether one has asked to stop, or has failed."""

    def call(self, row: LoggedRow, continue_: Continue) -> LoggedRow:
        """Returns what they logged."""
        if not self.exist:
            return {}

        def with_all_ranks(*request: Any) -> list[str]:
            return continue_(*self._team.on_first(lambda: {"request": request})["request"])

        model = CallbackModel(row, self._tokenizer, self._vocab, with_all_ranks)
        outcome = None if self._team.rank else self._call_each(row, model)
        model.is_open = False
        while "request" in (message := self._team.on_first(lambda: {"outcome": outcome})):
            # Rank 0 meets the same refusal, inside the callback.
            with contextlib.suppress(InputError):
                continue_(*message["request"])
        self.stop, failure = message["outcome"]
        if failure and not self._error:
            self._error = RuntimeError(f"a callback failed on rank 0: {failure}")
        return model.logged

    def stop_with(self, error: Exception) -> None:
        """For other code of the user's, when it has failed on all processes."""
        self.stop, self._error = True, error

    def raise_failure(self) -> None:
        """A callback's exception is held until the run has saved."""
        if self._error:
            raise self._error

    def _call_each(self, row: LoggedRow, model: CallbackModel) -> tuple[bool, str | None]:
        stops = False
        try:
            for function in self._functions:
                copy = json.loads(to_json(row | model.logged))
                stops |= _is_true(function(copy, model) if _takes_model(function) else function(copy))
        except (Exception, SystemExit) as error:
            self._error = error
            return True, repr(error)
        return stops, None


def _takes_model(function: Callback) -> bool:
    """Whether a row alone is too few arguments. Some built-in functions have no signature."""
    try:
        inspect.signature(function).bind({})
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)
    return False


def _is_true(answer: Any) -> bool:
    """NumPy's and JAX's booleans count. What `file.write` and the like happen to return does not."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == "bool"
    return is_boolean and bool(answer)
