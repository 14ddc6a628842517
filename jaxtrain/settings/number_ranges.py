"""Sets of steps or of token ids, written as `7`, `7,100-120` or `[7, 100-120]`."""

import re
from collections.abc import Iterable
from typing import Any

from jaxtrain.errors import InputError

Ranges = tuple[tuple[int, int], ...]
"""The first and last number of each range, in order, with gaps between them."""


def read_ranges(key: str, value: Any, least: int = 1, noun: str = "a step") -> Ranges:
    entries = value if isinstance(value, list | tuple) else [] if value is None else str(value).split(",")
    return joined(_read_range(key, entry, least, noun) for entry in entries)


def joined(parts: Iterable[tuple[int, int]]) -> Ranges:
    ranges: list[tuple[int, int]] = []
    for first, last in sorted(parts):
        if ranges and first <= ranges[-1][1] + 1:
            first, earlier_last = ranges.pop()
            last = max(last, earlier_last)
        ranges.append((first, last))
    return tuple(ranges)


def ranges_of(numbers: Iterable[int]) -> Ranges:
    return joined((number, number) for number in numbers)


def members(ranges: Ranges) -> list[int]:
    return [number for first, last in ranges for number in range(first, last + 1)]


def _read_range(key: str, entry: Any, least: int, noun: str) -> tuple[int, int]:
    text = "-".join(map(str, entry)) if isinstance(entry, list | tuple) else str(entry)
    match = re.fullmatch(r"\s*([0-9]{1,15})(?:\s*(?:-|\.\.)\s*([0-9]{1,15}))?\s*", text)
    if not match or int(match[1]) < least:
        raise InputError(
            f"{key}: {text[:80]!r} is not {noun}, counted from {least}, or a range. {key}=7,100-120 would work."
        )
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise InputError(f"{key}: {first}-{last} ends before it starts. {max(least, last)}-{first} would work.")
    return first, last


def written(ranges: Iterable[tuple[int, int]]) -> list[int | str]:
    return [first if first == last else f"{first}-{last}" for first, last in ranges]


def spelled(ranges: Iterable[tuple[int, int]]) -> str:
    return ",".join(map(str, written(ranges)))
