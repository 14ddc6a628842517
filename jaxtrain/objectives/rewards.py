"""The reward functions that `grpo.reward` can name: two built in, and those that the user's code adds."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from jaxtrain.errors import InputError, suggest

Reward = Callable[[Mapping[str, Any], str], float]
"""From a row's fields and a reply's text."""
Registered = TypeVar("Registered", bound=Reward)
ANSWERS = ("answer", "solution", "ground_truth", "completion")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII)
_known: dict[str, Reward] = {}


def reward(function: Registered) -> Registered:
    """Makes `function(row, reply)` known under its name. It takes the place of any other of that name."""
    if not callable(function) or not getattr(function, "__name__", "").isidentifier():
        raise InputError(f"reward takes a function with a name, not {function!r}. Write @reward above its def.")
    _known[function.__name__] = function
    return function


def find_reward(name: str) -> Reward:
    if name not in _known:
        advice = "If it is your own, add --import with its file."
        raise InputError(f"grpo.reward={name} is not a known reward. {suggest(name, _known)} {advice}")
    return _known[name]


def is_built_in(function: Reward) -> bool:
    return function.__module__ == __name__


@reward
def exact_match(row: Mapping[str, Any], reply: str) -> float:
    """1 if the reply is the answer, white space at the ends aside."""
    return float(reply.strip() == _answer(row).strip())


@reward
def last_number(row: Mapping[str, Any], reply: str) -> float:
    """1 if the reply's last number equals the answer's."""
    if (wanted := _last_number(_answer(row))) is None:
        raise InputError("grpo.reward=last_number finds no number in the row's answer. Add one, or take the row out.")
    return float(_last_number(reply) == wanted)


def _answer(row: Mapping[str, Any]) -> str:
    answer = next((row[name] for name in ANSWERS if row.get(name) not in (None, "")), None)
    if not isinstance(answer, str | int | float):
        raise InputError(f"the built-in rewards need a text or a number under one of {', '.join(ANSWERS)}.")
    return (
        format(answer, "f").rstrip("0").rstrip(".") if isinstance(answer, float) and "e" in str(answer) else str(answer)
    )


def _last_number(text: str) -> Fraction | None:
    # Python refuses to read a number of thousands of digits.
    return next((Fraction(it.replace(",", "")[:1000]) for it in _NUMBER.findall(text)[-1:]), None)
