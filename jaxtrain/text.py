"""Numbers, tables and messages as plain text."""

import sys
from collections.abc import Callable, Sequence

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


def table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in (header, ["-" * width for width in widths], *rows)
    )


def to_stderr(message: str) -> None:
    print(message, file=sys.stderr)
