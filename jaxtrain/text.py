"""Numbers, tables and messages as plain text."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

Notify = Callable[[str], None]


def amount(value: float, units: Sequence[str] = ("", "k", "M", "B", "T"), base: int = 1000) -> str:
    """Three significant figures and a unit: 8.03B."""
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            break
        value /= base
    return f"{value:.3g}{unit}" if abs(value) < 999.5 else f"{value:,.0f}{unit}"


def size(count: float) -> str:
    return amount(count, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"), 1024)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in (header, ["-" * width for width in widths], *rows)
    )


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def to_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def without_controls(text: str) -> str:
    """With control characters escaped, so that data or a model's output cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become None."""
    if isinstance(value, dict):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(finite(value), indent=indent, allow_nan=False)


def as_number(value: Any) -> float | None:
    """YAML and CSV both leave 1e-3 as text."""
    try:
        return float(value) if not isinstance(value, bool) and math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None
