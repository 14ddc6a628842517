"""Settings that name weights by patterns."""

from typing import Any

from jaxtrain.errors import InputError

LR_SCALES = "optimizer.lr_scales"


def as_patterns(value: Any) -> Any:
    """One pattern, or several with commas between them, need no brackets."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def as_factors(value: Any) -> Any:
    """Pairs of a pattern and its factor, in one order however they were given. A null takes a pattern out."""
    if not isinstance(value, dict | tuple):
        raise InputError(f"{LR_SCALES} takes a factor for each pattern of weights. {LR_SCALES}.embed=0.5 would work.")
    factors = {str(pattern): factor for pattern, factor in dict(value).items() if factor is not None}
    return tuple(sorted(factors.items()))


def parts_of_key(key: str) -> list[str]:
    """The names that lead to a setting. A pattern such as `attention.q` is one name."""
    return key.split(".", 2 if key.startswith(f"{LR_SCALES}.") else -1)
