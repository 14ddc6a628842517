"""Checks of single values in a Hugging Face `config.json`."""

import json
from collections.abc import Mapping
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.settings.section import Settings


def shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def positive(found: Settings, key: str) -> int:
    return at_least(1, found, key)


def at_least(least: int, found: Settings, key: str) -> int:
    value = found.get(key)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        must = "a positive integer" if least == 1 else f"an integer of {least} or more"
        raise InputError(f"{key} is {'missing' if value is None else shown(value)}. It must be {must}.")
    return value


def integers(found: Settings, key: str) -> list[int]:
    values = found.get(key) or []
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        raise InputError(f"{key} is {shown(values)}. It must be a list of integers.")
    return values


def refuse_unimplemented(found: Settings, only: Mapping[str, tuple[Any, ...]]) -> None:
    for key, allowed in only.items():
        if (value := found.get(key)) is not None and value not in allowed:
            works = f"Only {key}={shown(allowed[0])} is." if allowed else "Use a model without it."
            raise InputError(f"{key}={shown(value)} is not implemented. {works}")
