"""Damaged files, rows of the wrong shape and templates that run away: the right records, or a named error."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import random
import threading

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxtrain.data import load_tokenizer, prepare
from jaxtrain.data.raw import messages, readers
from jaxtrain.data.raw.files import find_files
from jaxtrain.data.raw.forms import read_row
from jaxtrain.data.raw.records import Broken, FilePosition, ReadOptions, Text
from jaxtrain.data.tokenising import limited_jinja
from jaxtrain.data.tokenising.chat import ChatTemplate
from jaxtrain.data.tokenising.record_arrays import encode_records, with_chats_rendered
from jaxtrain.errors import InputError
from tests.data.damage import CASES, capped, misshapen, outcomes
from tests.data.helpers import chat, write_rows
from tests.data.test_readers import zstd

TEXTS = [
    f'Row {number} is "naïve" in 東京タワー, and at least as long as the longest stretch that is damaged.'
    for number in range(12)
]
ROWS = [{"text": text} for text in TEXTS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("id", "text"), *enumerate(TEXTS)])
    return out.getvalue()


def arrow(write, **options):
    out = io.BytesIO()
    write(pyarrow.Table.from_pylist(ROWS), out, **options)
    return out.getvalue()


def write_stream(rows, out):
    with pyarrow.ipc.new_stream(out, rows.schema) as stream:
        stream.write_table(rows, max_chunksize=5)


WITH_CHECKSUMS = {
    "a.jsonl.gz": lambda: gzip.compress(JSONL.encode(), mtime=0),
    "a.jsonl.zst": lambda: zstd.compress(JSONL.encode(), options={zstd.CompressionParameter.checksum_flag: 1}),
    "a.csv.bz2": lambda: bz2.compress(table(",").encode()),
    "a.jsonl.xz": lambda: lzma.compress(JSONL.encode(), preset=0),
    "checked.parquet": lambda: arrow(pyarrow.parquet.write_table, write_page_checksum=True),
}
WITHOUT = {
    "a.jsonl": JSONL.encode,
    "wide.jsonl": lambda: JSONL.encode("utf-16"),
    "array.json": json.dumps(ROWS, indent=1).encode,
    "a.csv": table(",").encode,
    "a.tsv": table("\t").encode,
    "a.txt": "\n".join(TEXTS).encode,
    "a.parquet": lambda: arrow(pyarrow.parquet.write_table, compression=None),
    "a.feather": lambda: arrow(pyarrow.feather.write_feather, compression="uncompressed"),
    "a.arrow": lambda: arrow(write_stream),
}


def texts_of(path):
    with path.open("rb") as file:
        records = list(readers.read_records(find_files([str(path)]).files[0], file, ReadOptions("text", "line")))
    for broken in (record for record in records if isinstance(record, Broken)):
        raise InputError(f"{broken.place}: {broken.cause}")
    return [record.text for record in records if isinstance(record, Text)]


@pytest.fixture
def arrow_at_rest(tmp_path):
    """A context that waits for Arrow's reading thread: CPython crashes if that calls it while tracemalloc stops."""
    (whole := tmp_path / "whole.feather").write_bytes(WITHOUT["a.feather"]())

    @contextlib.contextmanager
    def at_rest():
        try:
            yield
        finally:
            with pyarrow.OSFile(str(whole)) as native:
                pyarrow.ipc.open_file(native)  # Queued behind all earlier work of the one thread.

    threads = pyarrow.io_thread_count()
    pyarrow.set_io_thread_count(1)
    yield at_rest
    pyarrow.set_io_thread_count(threads)


@pytest.mark.parametrize("name", WITH_CHECKSUMS | WITHOUT)
def test_a_damaged_container_is_named_or_read_as_well_as_its_format_allows(tmp_path, arrow_at_rest, name):
    (path := tmp_path / name).write_bytes((WITH_CHECKSUMS | WITHOUT)[name]())
    assert texts_of(path) == TEXTS
    for case, found in outcomes(path, arrow_at_rest()(lambda: texts_of(path)), 40, [name]):
        # No rows at all are an error later. A file that is cut between two rows cannot be told from a shorter one.
        if found and name in WITH_CHECKSUMS:
            assert found == TEXTS, case
        elif found and case.startswith("cut"):
            assert found[:-1] == TEXTS[: len(found) - 1], case
        elif found and name in ("a.arrow", "a.feather", "a.parquet"):
            assert len(found) <= len(TEXTS), case  # One wrong length moves every later value, and nothing says so.
        elif found:
            assert len(set(TEXTS) - set(found)) <= 2, case


CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
ASKED, ANSWER = chat("a", "b")
SHAPES = [
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 0], "seq_lengths": [1, 2]},
    {"input_ids": [1, 2, 3], "position_ids": [0, 1, 0], "loss_mask": [0, 1, 1]},
    {"messages": [ASKED, ANSWER | {"tool_calls": [CALL]}, {"role": "tool", "content": "c"}, ANSWER], "tools": [CALL]},
    {"messages": [ASKED, ANSWER | {"weight": 1, "thinking": "t"}], "chat_template_kwargs": {"k": 1}, "documents": [{}]},
    {"messages": [ASKED, {"role": "assistant", "content": [{"type": "thinking", "thinking": "t"}, {"text": "b"}]}]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": CALL["function"]}]},
    {"instruction": "a", "input": "b", "output": "c", "system": "d", "history": [["e", "f"]]},
    {"prompt": "a", "completion": "b", "label": True},
    {"prompt": [ASKED], "chosen": [ANSWER], "rejected": [ASKED, ANSWER]},
    {"prompt": "a", "chosen": "b", "rejected": "c"},
    {"input": {"messages": [ASKED]}, "preferred_output": [ANSWER], "non_preferred_output": [ANSWER]},
    {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3, 4]},
]
PRINTS_ALL = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.thinking }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: " ".join(shape))
def test_a_row_of_the_wrong_shape_is_encoded_or_called_bad(shape):
    tokenizer, draw = load_tokenizer("bytes", PRINTS_ALL), random.Random(0)
    options = ReadOptions(rows="pairs" if "rejected" in str(shape) or "preferred" in str(shape) else "documents")
    for row in [shape] + [misshapen(shape, draw) for _ in range(60 * CASES)]:
        with capped(row):
            records = read_row(row, FilePosition("a.jsonl", 1), options)
            encoded = encode_records(with_chats_rendered(records, tokenizer), tokenizer)
        assert len(encoded.tokens) or encoded.empty or (encoded.broken and row is not shape), row
        assert encoded.labels is None or len(encoded.labels) == len(encoded.tokens), row
        assert encoded.tokens.min(initial=0) >= 0


LOOP = "{% for _ in range(99999) %}"
GROWN = "{% set n = namespace(v=START) %}" + LOOP + "{% set n.v = n.v OP n.v %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (LOOP * 3 + "{% endfor %}" * 3, "seconds"),
        (LOOP + "{% for _ in range(99999) if false %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "seconds"),
        ("{% macro f(text) %}{{ f(text ~ text) }}{% endmacro %}{{ f('a') }}", "characters"),
        (LOOP + "{{ 'a' * 999 }}{% endfor %}", "characters"),
        ("{{ 10**12 * 'a' }}", "characters"),
        (GROWN.replace("START", "'a'").replace("OP", "~"), "characters"),
        (GROWN.replace("START", "[1]").replace("OP", "+"), "characters"),
        (GROWN.replace("START", "3").replace("OP", "*"), "bits"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
    ],
)
def test_a_template_that_runs_away_is_refused_even_when_bad_rows_are_skipped(tmp_path, monkeypatch, template, cause):
    monkeypatch.setattr(limited_jinja, "MOST_SECONDS", 0.1)
    monkeypatch.setattr(limited_jinja, "MOST_CHARACTERS", 10_000)
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"messages": chat("a", "b")}])
    with (
        capped(template),
        pytest.raises(InputError, match=rf"a\.jsonl, line 2: the chat template .* {cause}, the limit"),
    ):
        prepare(path, tmp_path / "out", chat_template=template, bad_rows="skip")


def test_templates_run_on_the_thread_that_ctrl_c_interrupts(tmp_path, monkeypatch):
    threads, render = set(), ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: threads.add(threading.get_ident()) or render(*a, **k))
    prepare(write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}]), tmp_path / "out")
    assert threads == {threading.get_ident()}


def test_messages_and_blank_lines_have_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "MAX_MESSAGES", 3)
    with pytest.raises(InputError, match="line 1: messages has 4 messages, and the limit is 3"):
        prepare(write_rows(tmp_path / "a.jsonl", [{"messages": chat(*"abcd")}]), tmp_path / "out")
    monkeypatch.setattr(readers, "MAX_BLANK_CHARACTERS", 5)
    (tmp_path / "a.txt").write_text("a\n\n\n\nb\n\n\n\nc" + "\n" * 9)
    with pytest.raises(InputError, match=r"a\.txt, line 15: over 5 characters of blank lines"):
        prepare(tmp_path / "a.txt", tmp_path / "text")
