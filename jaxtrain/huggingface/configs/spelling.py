"""The table in which a model type names the tensors of a family's weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_OUTSIDE_LAYERS = ("embed", "final_norm", "head")


class InputFirst(str):
    """The name of a tensor that holds its matrices as [input, output], unlike most in transformers."""


class SideBySide(InputFirst):
    """The same for a tensor that weights may share, with their outputs one after the other. PEFT cannot adapt it."""


@dataclasses.dataclass(frozen=True)
class Reshaped:
    """One or more tensors that are made from one or more weights of a layer, by NumPy functions."""

    tensors: str | Sequence[str]
    write: Callable[..., Any]
    """From `(model, *weights)` to the tensor, or to a tuple of them."""
    read: Callable[..., Any] | None = None
    """From `(model, *tensors)` back. It is needed only if `write` does more than move each entry to a new place."""


Spelling = Mapping[Any, str | Reshaped]
"""A key is a weight's name, with or without its group; or, for a `Reshaped`, a tuple of such names."""


def find_entry(spelling: Spelling, name: str, group: str | None) -> tuple[tuple[str, ...], str | Reshaped] | None:
    """The entry that has this weight, with the whole names of all its weights. A key with the group wins."""
    short = name.removeprefix(f"{group}.")
    for wanted in (name,) if short.partition(".")[0] in _OUTSIDE_LAYERS else (name, short):
        for key, value in spelling.items():
            if wanted in (names := as_tuple(key)):
                return tuple(f"{group}.{it.removeprefix(f'{group}.')}" if group else it for it in names), value
    return None


def tensors_of(value: str | Reshaped) -> tuple[str, ...]:
    return as_tuple(value.tensors if isinstance(value, Reshaped) else value)


def as_tuple(one_or_more: Any) -> tuple[Any, ...]:
    return tuple(one_or_more) if isinstance(one_or_more, tuple | list) else (one_or_more,)
