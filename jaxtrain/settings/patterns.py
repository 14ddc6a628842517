"""Settings that name weights by patterns."""

from collections.abc import Iterator
from typing import Any

from jaxtrain.errors import InputError


def as_patterns(value: Any) -> Any:
    """One pattern, or several with commas between them, need no brackets."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def as_factors(key: str, value: Any) -> Any:
    """Pairs of a pattern and its factor, in one order however they were given."""
    if not isinstance(value, dict | tuple):
        raise InputError(f"{key} takes a factor for each pattern of weights. {key}.embed=0.5 would work.")
    return tuple(sorted(dict(_opened(value)).items())) if isinstance(value, dict) else value


def _opened(factors: dict[Any, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    """On the command line, the dots of a pattern such as `attention.q` nest it. A null takes a pattern out."""
    for pattern, factor in factors.items():
        if isinstance(factor, dict):
            yield from _opened(factor, f"{start}{pattern}.")
        elif factor is not None:
            yield f"{start}{pattern}", factor
