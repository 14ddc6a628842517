"""Rows from CSV and TSV files, as programs and spreadsheets save them."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxtrain.data.raw.forms import STRUCTURED, known_fields, makes_a_row, no_form
from jaxtrain.data.raw.records import MAX_ROW_CHARACTERS, Broken, FilePosition, ReadOptions
from jaxtrain.errors import InputError
from jaxtrain.files.reading.csv_header import TOP_LINES, Header, candidates, find_header
from jaxtrain.files.reading.opening import read_lines
from jaxtrain.text import counted

_FENCE = "```"
_TEXT_OR_MESSAGES = ("prompt", "completion", "chosen", "rejected", "context", "input", "rejected_response")
_PYTHON_MESSAGES = re.compile(r"\[?\{'(role|content|from|value)': ")


def csv_rows(file: IO[bytes], path: Path, options: ReadOptions) -> Iterator[tuple[FilePosition, Any]]:
    text_field, lines = options.text_field, _lines(file, path, options)
    top = list(itertools.islice(lines, TOP_LINES))
    if not any(line.strip() for line in top):
        return
    if not (header := _find_header(top, path, options)):
        seen = [cell for cell in next((each.cells for each in candidates(top, path) if any(each.cells)), []) if cell]
        raise InputError(f"{path}: {no_form(seen, text_field)} The first line must name the columns.")
    _, above, delimiter, names = header
    for name in (name for name in names if name in known_fields(text_field) and names.count(name) > 1):
        raise InputError(f"{path}, line {header.line}: two columns are named {name}. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    is_spaced = f"{delimiter} " in top[above - 1].strip()  # As in `id, text`.
    reader = csv.reader(
        itertools.chain(top[above:], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced
    )
    lower_names = [name.lower() for name in names]
    if len(names) > 1 and not any(names[1:]):  # A spreadsheet pads a title to the width of the table under it.
        names = names[:1]
    is_one_column = len(header.cells) == 1 and not _has_more_columns(top[above:], delimiter)
    is_fenced = top[0].startswith(_FENCE)
    while True:
        place = FilePosition(path, above + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:  # After a stray quote there is no telling where the next row begins.
            raise InputError(f'{place}: not valid CSV ({error}). Inside a quoted cell, write " as "".') from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) or [cell.strip().lower() for cell in cells] == lower_names:
            continue
        if is_fenced and cells == [_FENCE]:
            continue
        if is_one_column and any(cells[1:]):  # No header says what the delimiter is, so a comma need not be one.
            cells = [delimiter.join(cells)]
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            cause = f"{counted(len(cells), 'cell')} where the header has {len(names)}"
            yield place, Broken(place, f"{cause}. Give one for each column, in quotes if it holds {delimiter!r}.")
            continue
        row = {name: _value(name, cell) for name, cell in zip(names, cells, strict=False) if name}
        if printed := [name for name, value in row.items() if _is_printed_array(name, value)]:
            cause = f"{printed[0]} is neither JSON nor a Python list. An array as NumPy prints it may be cut short"
            yield place, Broken(place, f"{cause}, so save the data set with to_json or to_parquet.")
            continue
        # An empty cell is how a table spells a field that the row lacks, unless the row needs it.
        filled = {name: value for name, value in row.items() if value != ""}
        if not makes_a_row(filled, options):
            filled = {name: value for name, value in row.items() if name in filled or name not in STRUCTURED}
        yield place, filled


def is_other_table(path: Path, options: ReadOptions) -> bool:
    """Whether the table's top can be read, and names no form of row."""
    with path.open("rb") as file:
        top = list(itertools.islice(_lines(file, path, options), TOP_LINES))
    return not _find_header(top, path, options)


def _has_more_columns(lines: list[str], delimiter: str) -> bool:
    """Whether these lines under a lone name look like a table under its title, and not like prose with commas."""
    rows = [cells for cells in csv.reader(lines, delimiter=delimiter) if any(cells)]
    has_prose = any(cell.startswith(" ") for cells in rows for cell in cells[1:])
    return len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and not has_prose


def _lines(file: IO[bytes], path: Path, options: ReadOptions) -> Iterator[str]:
    return (line for _, line in read_lines(file, path, MAX_ROW_CHARACTERS, options.decoding, keep_line_ends=True))


def _find_header(top: list[str], path: Path, options: ReadOptions) -> Header | None:
    """With the known columns' names in their usual spelling."""
    text_field = options.text_field
    spellings = {name.lower(): name for name in known_fields(text_field)} | {text_field.lower(): text_field}

    def names(cells: list[str]) -> list[str]:
        return [spellings.get(cell.lower(), cell) for cell in cells]

    def rate(cells: list[str]) -> int:
        """A lone `Text` is a title, if a wider header follows."""
        return makes_a_row(names(cells), options) * min(2, sum(map(bool, cells)))

    header = find_header(top, path, rate, best=2)
    return header and header._replace(cells=names(header.cells))


def _value(name: str, cell: str) -> Any:
    return parsed_cell(cell) if cell and (name in STRUCTURED or _has_python_messages(name, cell)) else cell


def parsed_cell(cell: str) -> Any:
    """What it spells, or else the text itself. pandas writes lists and objects as Python does, not as JSON."""
    for parse in (json.loads, _python_literal):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell


def _is_printed_array(name: str, value: Any) -> bool:
    """What `to_csv` in `datasets` makes of a list, and `_value` could not read."""
    if not isinstance(value, str):
        return False
    return value.startswith("[") if name in STRUCTURED else _has_python_messages(name, value)


def _has_python_messages(name: str, cell: str) -> bool:
    return name in _TEXT_OR_MESSAGES and bool(_PYTHON_MESSAGES.match(cell))


def _python_literal(cell: str) -> Any:
    return json.loads(json.dumps(ast.literal_eval(cell)))
