"""Finds the header and the delimiter of a table, as programs and spreadsheets save it."""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# A title, or a spreadsheet's `sep=;`, may stand above the header.
TOP_LINES = 50
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 1 << 15
# Of a header whose names are wrapped.
_MOST_HEADER_LINES = 8


class Header(NamedTuple):
    line: int
    last_line: int
    delimiter: str
    cells: list[str]


def find_header(top: Sequence[str], path: str | Path, rate: Callable[[list[str]], int], best: int) -> Header | None:
    """The first record among a file's `top` lines that rates highest, or None if all rate 0. None rates over `best`."""
    found, highest = None, 0
    for header in candidates(top, path):
        if (rating := rate(header.cells)) > highest:
            found, highest = header, rating
        if highest >= best:
            break
    return found


def candidates(top: Sequence[str], path: str | Path) -> Iterator[Header]:
    """The record that begins at each line under each delimiter, the one with the most cells first."""
    delimiters = (
        sorted(_DELIMITERS, key=lambda each: each != "\t") if ".tsv" in Path(path).name.lower() else _DELIMITERS
    )
    for index in range(len(top)):
        lines = [line[: _LONGEST_HEADER // _MOST_HEADER_LINES] for line in top[index + 1 : index + _MOST_HEADER_LINES]]
        headers = []
        for delimiter in delimiters:
            text = itertools.chain([top[index][:_LONGEST_HEADER]], lines)
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
            cells = [clean(cell) for cell in next(reader, [])]
            headers.append(Header(index + 1, index + reader.line_num, delimiter, cells))
        yield from sorted(headers, key=lambda header: -len(header.cells))


def clean(cell: str) -> str:
    """Without the space and the invisible marks around it."""
    return cell.strip().strip("\ufeff\u200b")
