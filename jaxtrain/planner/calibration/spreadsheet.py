"""Reads a CSV as spreadsheets and people save it, and writes one that no spreadsheet takes for formulas."""

import csv
import dataclasses
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.errors import InputError
from jaxtrain.files.reading.csv_header import TOP_LINES, clean, find_header
from jaxtrain.files.reading.opening import UTF8, Encoding, read_text

MAX_BYTES = 64 << 20
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
EMPTY = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"})
TOTALS = ("total", "totals", "grand total", "sum", "average")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{groups} '’]\d{{3}})+") for mark, groups in (".,", ",.")}


class SheetRow(NamedTuple):
    line: int
    cells: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Column names are lower case with underscores, and numbers have a decimal point and no grouping."""

    path: str
    columns: tuple[str, ...]
    rows: tuple[SheetRow, ...]

    def number(self, row: SheetRow, column: str) -> float | None:
        """None for an empty cell or a missing column."""
        text = row.cells.get(column, "")
        if text.lower() in EMPTY:
            return None
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise self.error(row, f"{column} is {text[:40]!r}, which is not a number such as 4096 or 18.5.")
        return float(text)

    def error(self, row: SheetRow, problem: str) -> InputError:
        return InputError(f"{self.path}, line {row.line}: {problem}")


def read_sheet(
    path: str | Path, expected: Collection[str], text_columns: Collection[str] = (), encoding: str = UTF8
) -> Sheet:
    """The header is the first row with the most `expected` names. `text_columns` are never read as numbers."""
    text = read_text(path, "a CSV file", MAX_BYTES, Encoding(encoding, "--encoding {}"))
    lines = io.StringIO(text.rstrip("\x1a"), newline=None).readlines()
    header = find_header(
        lines[:TOP_LINES], path, lambda cells: len(set(map(_column_name, cells)).intersection(expected)), len(expected)
    )
    if not header:
        example = ",".join(itertools.islice(expected, 8))
        raise InputError(f"{path}: no header row. Save it as CSV, under a line of column names such as {example}.")
    delimiter, names = header.delimiter, list(map(_column_name, header.cells))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {header.line}: the column {twice[0]} appears twice. Remove or rename one.")
    rows = []
    for line, cells in _records(lines, header.last_line, delimiter, path):
        filled = [cell for cell in cells if cell]
        if not filled or [_column_name(cell) for cell in cells] == names:
            continue
        is_comment = len(filled) == 1 and filled[0].startswith(("#", "```"))
        if is_comment or (filled[0].lower().rstrip(":") in TOTALS and not any(map(str.isalpha, "".join(filled[1:])))):
            continue
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        pairs = itertools.zip_longest(names, cells, fillvalue="")
        rows.append(SheetRow(line, {name: _unguard(cell) for name, cell in pairs if name}))
    sheet = Sheet(str(path), tuple(name for name in names if name), tuple(rows))
    _normalise_numbers(sheet, [name for name in sheet.columns if name not in text_columns], expected, delimiter)
    return sheet


def write_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_sheet` takes off."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_guard, columns))
    writer.writerows([_guard(row.get(column)) for column in columns] for row in rows)
    return out.getvalue()


def _guard(value: Any) -> str:
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{text}" if text.lstrip("' \n").startswith(FORMULA_STARTS) and not _NUMBER.fullmatch(text) else text


def _unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and text.lstrip("' \n").startswith(FORMULA_STARTS) else text


def _records(lines: list[str], above: int, delimiter: str, path: str | Path) -> Iterator[tuple[int, list[str]]]:
    """Each record after the first `above` lines, with the line on which it starts."""
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True)
    line = above + 1
    try:
        for cells in reader:
            yield line, list(map(clean, cells))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check for a quote that is never closed.") from None


def _column_name(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", _unguard(text).lstrip("# ").casefold())


def _readings(text: str) -> dict[str, str]:
    """The plain form of a number under each decimal mark that it could have been written with."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").removeprefix("'")
    readings = {}
    for mark, grouped in _GROUPED.items():
        whole, point, fraction = text.partition(mark)
        if grouped.fullmatch(whole):
            whole = re.sub(r"[^-+\d]", "", whole)
        plain = whole + "." * len(point) + fraction
        if "." not in whole and _NUMBER.fullmatch(plain):
            readings[mark] = plain
    return readings


def _normalise_numbers(sheet: Sheet, columns: list[str], expected: Collection[str], delimiter: str) -> None:
    """Numbers that can be read only one way, such as 18,38, settle how those such as 4,096 are read."""
    readings = {text: _readings(text) for text in {row.cells[column] for row in sheet.rows for column in columns}}

    def marks_in(among: Iterable[str]) -> set[str]:
        texts = {row.cells[column] for column in among for row in sheet.rows}
        return {mark for text in texts if len(readings[text]) == 1 for mark in readings[text]}

    def is_numeric(column: str) -> bool:
        return all(readings[row.cells[column]] or row.cells[column].lower() in EMPTY for row in sheet.rows)

    columns = [column for column in columns if column in expected or is_numeric(column)]
    file_marks = marks_in(columns) or ({"."} if delimiter == "," else set())
    for column in columns:
        marks = marks_in([column]) or file_marks
        for row in sheet.rows:
            text = row.cells[column]
            options = set(readings[text].values())
            if len(options) > 1 and len(marks) == 1:
                options = {readings[text][mark] for mark in marks}
            if len(options) == 1:
                row.cells[column] = options.pop()
            elif options and column in expected:
                first, second = sorted(options)
                raise sheet.error(
                    row, f"{column} is {text}, which could be {first} or {second}. Save it without digit grouping."
                )
