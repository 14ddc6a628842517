"""What runs are called on a page, and the order in which they come."""

import re
from collections.abc import Sequence
from typing import Any

from jaxtrain.text import as_number

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d{1,3}(?![\da-z]))?"
_WORD = rf"(?:{_NUMBER}|[^-_/,\s])+"
# What a narrow chart's legend has room for.
LONGEST_LABEL = 22


def in_numeric_order(text: str) -> list[Any]:
    """A sort key, under which lr3e-4 comes before lr0.001."""
    return [
        (1, as_number(it) or 0, "") if at % 2 else (0, 0, it) for at, it in enumerate(re.split(f"({_NUMBER})", text))
    ]


def shortened(names: Sequence[str]) -> list[str]:
    """Long names without the words that all of them have, so that a legend shows where they differ."""
    if len(names) < 2 or max(map(len, names)) <= LONGEST_LABEL:
        return list(names)
    words = [re.findall(_WORD, name) for name in names]
    shared = set(words[0]).intersection(*words)
    short = [" ".join(it for it in own if it not in shared) or name for own, name in zip(words, names, strict=True)]
    return short if len(set(short)) == len(set(names)) else list(names)
