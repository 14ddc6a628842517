"""Reads plain text and files of rows as a stream of records, in constant memory."""

import contextlib
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.raw.arrow_rows import arrow_rows
from jaxtrain.data.raw.csv_rows import csv_rows
from jaxtrain.data.raw.data_file import DataFile
from jaxtrain.data.raw.forms import ON_PAIRS, read_row, unused_fields
from jaxtrain.data.raw.pieces import LONGEST_UNCUT, piece_spans
from jaxtrain.data.raw.records import (
    MAX_ROW_CHARACTERS,
    Broken,
    Completion,
    FilePosition,
    Prompt,
    RawRecord,
    ReadOptions,
    Text,
    Unused,
)
from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import read_lines
from jaxtrain.objectives.objective import RowKind
from jaxtrain.settings.data import TextDocuments

MAX_DEPTH = 64
# Blank lines are held until it is known whether their document goes on.
MAX_BLANK_CHARACTERS = 1 << 22
# Longer documents are tokenised in pieces, so that they need little memory and use every core.
PIECE_CHARACTERS = 1 << 15
_FIRST_RECORDS = 100
# So many sets of field names in a file are searched for unused fields.
_MOST_SHAPES = 1000
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")

Lines = Iterator[tuple[int, str]]


def read_records(source: DataFile, file: io.BufferedReader, options: ReadOptions) -> Iterator[RawRecord]:
    if source.format == "text":
        if options.rows == "unpaired":
            raise InputError(f"{source.path}: plain text, but this objective needs rows with a reply and a label.")
        if options.rows == "pairs":
            raise InputError(f"{source.path}: plain text, but {ON_PAIRS} needs rows with chosen and rejected.")
        if options.rows == "prompts":
            yield from _prompt_lines(read_lines(file, source.path, MAX_ROW_CHARACTERS, options.decoding), source.path)
            return
        lines = read_lines(file, source.path, PIECE_CHARACTERS, options.decoding)
        yield from _read_text(lines, source.path, options.text_documents)
        return
    if source.format == "json":
        rows = _json_rows(read_lines(file, source.path, MAX_ROW_CHARACTERS + 1, options.decoding), source.path)
    elif source.format == "csv":
        rows = csv_rows(file, source.path, options)
    else:
        rows = arrow_rows(source, file, options)
    seen: set[tuple[str, ...]] = set()
    for place, row in rows:
        if type(row) is dict and (names := tuple(row)) not in seen and len(seen) < _MOST_SHAPES:
            seen.add(names)
            yield from unused_fields(row, place, options)
        for record in [row] if isinstance(row, Broken | Unused) else read_row(row, place, options):
            if isinstance(record, Text) and len(record.text) > PIECE_CHARACTERS:
                yield from _pieces(record)
            elif isinstance(record, Completion) and len(record.prompt) + len(record.completion) > LONGEST_UNCUT:
                yield from _completion_pieces(record)
            else:
                yield record


def suited_rows(source: DataFile, options: ReadOptions) -> RowKind:
    """The kind in the options, unless the file's first rows can be read only as the other."""
    other: RowKind = "pairs" if options.rows == "documents" else "documents"
    if source.format == "text":
        return "documents"
    for rows in (options.rows, other):
        with contextlib.suppress(OSError, InputError), source.path.open("rb") as file:
            records = read_records(source, file, dataclasses.replace(options, rows=rows))
            if any(not isinstance(record, Broken | Unused) for record in itertools.islice(records, _FIRST_RECORDS)):
                return rows
    return options.rows


def _prompt_lines(lines: Lines, path: Path) -> Iterator[Prompt]:
    for number, line in lines:
        if (text := line.removesuffix("\n")).strip():
            yield Prompt(FilePosition(path, number), text, {"prompt": text})


def _pieces(whole: Text) -> Iterator[Text]:
    text = whole.text
    for start, stop in piece_spans(text, PIECE_CHARACTERS):
        opens, closes = whole.opens and start == 0, whole.closes and stop == len(text)
        yield Text(whole.place, text[start:stop], opens, closes, weight=whole.weight)


def _completion_pieces(whole: Completion) -> Iterator[Text | Completion]:
    place, prompt, completion = whole.place, whole.prompt, whole.completion
    *before, (joint, _) = piece_spans(prompt, LONGEST_UNCUT)
    (_, end), *after = piece_spans(completion, LONGEST_UNCUT)
    for start, stop in before:
        yield Text(place, prompt[start:stop], opens=start == 0, closes=False, has_loss=False)
    yield Completion(place, prompt[joint:], completion[:end], opens=not before, closes=not after, weight=whole.weight)
    for start, stop in after:
        yield Text(place, completion[start:stop], opens=False, closes=stop == len(completion), weight=whole.weight)


def _read_text(lines: Lines, path: Path, documents: TextDocuments) -> Iterator[Text]:
    """Blank lines around a document are dropped, and a file or a paragraph ends in one newline."""
    held: list[str] = []
    blanks: list[str] = []
    place, size, blank_size, opens, at_start = FilePosition(path, 1), 0, 0, True, True

    def finish() -> Iterator[Text]:
        ending = "" if documents == "line" else "\n"
        return _pieces(Text(place, "".join(held).removesuffix("\n") + ending, opens))

    for number, line in lines:
        is_blank = at_start and not line.strip()
        at_start = line.endswith("\n")
        if is_blank:
            blanks += [line] if held else []
            blank_size = len(line) + (blank_size if len(blanks) > 1 else 0)
            if blank_size > MAX_BLANK_CHARACTERS and held:
                raise InputError(
                    f"{path}, line {number}: over {MAX_BLANK_CHARACTERS:,} characters of blank lines in a row, which "
                    "is the limit. Remove them."
                )
        else:
            if not held:
                place = FilePosition(path, number)
            if blanks:
                line, blanks = "".join(blanks) + line, []
            held.append(line)
            size += len(line)
        if held and (at_start if documents == "line" else documents == "paragraph" and is_blank):
            yield from finish()
            held, blanks, size, opens = [], [], 0, True
        elif size > 2 * PIECE_CHARACTERS:
            *ready, rest = _pieces(Text(place, "".join(held), opens))
            yield from ready
            held, size, opens = [rest.text], len(rest.text), False
    if held:
        yield from finish()


def _json_rows(lines: Lines, path: Path) -> Iterator[tuple[FilePosition, Any]]:
    first = True
    for number, line in lines:
        place = FilePosition(path, number)
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield place, Broken(place, f"longer than {MAX_ROW_CHARACTERS:,} characters, the limit for a row. Split it.")
            next((rest for _, rest in lines if rest.endswith("\n")), None)
            continue
        if not (text := line.strip()):
            continue
        if first and (text == "{" or re.match(r"\[\s*(\{|\]|$)", text)):
            yield from _whole_json_rows(line, lines, place)
            return
        first = False
        row, end = _parse(text, 0, place)
        if end < len(text):
            row = Broken(place, f"more follows the row, at column {end + 1}. Write one JSON object a line.")
        yield place, row


def _whole_json_rows(first_line: str, lines: Lines, place: FilePosition) -> Iterator[tuple[FilePosition, Any]]:
    """Rows that span lines, as `json.dump` and `jq` write them: in one array, or one after another."""
    parts, size = [], 0
    for _, line in itertools.chain([(0, first_line)], lines):
        parts.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{place.path}: over {MAX_ROW_CHARACTERS:,} characters, the limit for JSON whose rows span lines. "
                "Save it as JSON Lines, with one object a line."
            )
    text, index = "".join(parts).strip(), 0

    def advance(to: int) -> None:
        nonlocal index, place
        to = _SPACE.match(text, to).end()  # type: ignore[union-attr]
        index, place = to, FilePosition(place.path, place.number + text.count("\n", index, to))

    in_array = text.startswith("[")
    advance(int(in_array))
    while index < len(text) and not (in_array and index == len(text) - 1 and text[index] == "]"):
        row, end = _parse(text, index, place)
        if isinstance(row, Broken):  # There is no telling where the next row begins.
            raise InputError(f"{row.place}: {row.cause}")
        yield place, row
        advance(end)
        if in_array and text.startswith(",", index):
            advance(index + 1)
    if in_array and index == len(text):
        raise InputError(f"{place}: the array never closes, so the file may be cut off. End it with ].")


def _parse(text: str, start: int, place: FilePosition) -> tuple[Any, int]:
    try:
        row, end = _DECODER.raw_decode(text, start)
        too_deep = isinstance(row, dict | list) and _is_too_deep(row)
    except json.JSONDecodeError as error:
        where = FilePosition(place.path, place.number + text.count("\n", start, error.pos))
        cause = f"not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
        return Broken(where, f'{cause}. Write one object a line, as in {{"text": "..."}}.'), len(text)
    except ValueError:
        return Broken(place, "holds a number with thousands of digits. Put it in quotes."), len(text)
    except RecursionError:
        too_deep = True
    if too_deep:
        return Broken(place, f"nested deeper than {MAX_DEPTH} levels, the limit for a row. Flatten it."), len(text)
    return row, end


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for children in containers for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
