"""Rows from Parquet and Arrow files, as they were before they had to share one schema."""

import io
import json
from collections.abc import Callable, Container, Iterator
from typing import Any

from jaxtrain.data.raw.data_file import DataFile
from jaxtrain.data.raw.forms import known_fields, makes_a_row, no_form
from jaxtrain.data.raw.records import MAX_ROW_CHARACTERS, Broken, FilePosition, ReadOptions, Unused
from jaxtrain.errors import InputError

_BATCH_ROWS = 256


def arrow_rows(source: DataFile, file: io.BufferedReader, options: ReadOptions) -> Iterator[tuple[FilePosition, Any]]:
    path, kind = source.path, source.format.capitalize()
    try:
        import pyarrow
    except ImportError:
        raise InputError(f"{path}: reading {kind} needs pyarrow. Run: pip install pyarrow") from None
    text_field, whole = options.text_field, options.rows == "prompts"
    number, wanted = 0, _EveryName() if whole else known_fields(text_field)
    try:
        schema, batches = (_open_parquet if source.format == "parquet" else _open_arrow)(file, wanted)
        if not makes_a_row(schema.names, options):
            raise InputError(f"{path}: {no_form(schema.names, text_field)}")
        first = FilePosition(path, 1, "row")
        yield from ((first, Unused(first, name)) for name in schema.names if name not in wanted)
        decoders = {field.name: _decoder(field.type) for field in schema if field.name in wanted}
        for batch in batches:
            for row in batch.to_pylist():
                number += 1
                place = FilePosition(path, number, "row")
                try:
                    row = {name: decoders[name](value) for name, value in row.items()}
                except (ValueError, RecursionError):
                    row = Broken(place, "a column of type JSON holds something else. Write it as JSON.")
                else:
                    if any(isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS for value in row.values()):
                        row = Broken(
                            place, f"longer than {MAX_ROW_CHARACTERS:,} characters, the limit for a row. Split it."
                        )
                yield place, row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        where = f"{path}, after row {number}" if number else path
        raise InputError(f"{where}: not readable as {kind} ({str(error)[:200]}). Copy or export it again.") from None


class _EveryName(Container[str]):
    def __contains__(self, name: object) -> bool:
        return True


def _open_parquet(file: io.BufferedReader, wanted: Container[str]) -> tuple[Any, Iterator[Any]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    columns = [name for name in table.schema_arrow.names if name in wanted]
    return table.schema_arrow, table.iter_batches(batch_size=_BATCH_ROWS, columns=columns, use_threads=False)


def _open_arrow(file: io.BufferedReader, wanted: Container[str]) -> tuple[Any, Iterator[Any]]:
    """`datasets` writes Arrow's stream format, and most other programs its file format."""
    import pyarrow.ipc

    if file.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(_NoLargerReads(file))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(_NoLargerReads(file))
    columns = [name for name in reader.schema.names if name in wanted]
    return reader.schema, (part for batch in batches for part in _in_parts(batch, columns))


class _NoLargerReads:
    """Python reserves all that a read asks for, and a damaged length can ask for any amount."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        file.seek(0)

    def read(self, count: int = -1) -> bytes:
        return self._file.read(min(count, self._size))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _in_parts(batch: Any, columns: list[str]) -> Iterator[Any]:
    batch = batch.select(columns)
    batch.validate(full=True)  # Arrow trusts a file's offsets, and a damaged one would crash the process.
    return (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _unchanged(value: Any) -> Any:
    return value


def _decoder(kind: Any) -> Callable[[Any], Any]:
    """From a value of this Arrow type to what JSON Lines would hold."""
    decode = _decoder_of_values(kind)
    return decode if decode is _unchanged else lambda value: None if value is None else decode(value)


def _decoder_of_values(kind: Any) -> Callable[[Any], Any]:
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_struct(kind):  # A struct has the keys of every other row too, as nulls.
        fields = {field.name: _decoder(field.type) for field in kind}
        return lambda value: {name: fields[name](each) for name, each in value.items() if each is not None}
    if types.is_map(kind):
        item = _decoder(kind.item_type)
        return lambda value: {name: item(each) for name, each in value}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        element = _decoder(kind.value_type)
        return _unchanged if element is _unchanged else lambda value: list(map(element, value))
    if types.is_binary(kind) or types.is_large_binary(kind):  # Older writers do not mark a column as text.
        return lambda value: value.decode(errors="surrogateescape")
    return _unchanged
