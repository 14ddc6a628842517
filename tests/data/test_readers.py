import bz2
import gzip
import json
import lzma
import re
import sys

import pyarrow
import pyarrow.parquet
import pytest

from jaxtrain.data import prepare
from jaxtrain.data.raw import readers
from jaxtrain.errors import InputError
from tests.data.helpers import as_bytes, documents_of, prose, stored, write_rows, write_tokenizer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd  # xopen brings it.

TEXTS = ["Héllo, 世界 🙂", "a\u2028b\x85c\r\nd", "  spaces stay  "]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PLAIN = "    Première ligne\nsecond line\n\nnext paragraph 🙂\n"

SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n\n".encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "joined files": lambda text: b"".join((line + "\n").encode("utf-8-sig") for line in text.split("\n")[:-1]),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd frames": lambda text: zstd.compress(text[:9].encode()) + zstd.compress(text[9:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_give_the_clean_tokens(tmp_path, way):
    for name, content, expected in (("my [1] rows.JSONL", JSONL, TEXTS), ("my notes.TXT", PLAIN, [PLAIN])):
        (tmp_path / name).write_bytes(SAVED[way](content))
        assert documents_of(tmp_path / name, tmp_path) == as_bytes(*expected)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([{"text": text} for text in TEXTS]),
        json.dumps([{"text": text} for text in TEXTS], indent=2),
        "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS),
        "\n\n".join(json.dumps({"id": 1, "text": text, "labels": "spam", "messages": None}) for text in TEXTS),
    ],
    ids=["array", "indented array", "indented rows", "extra fields and blank lines"],
)
def test_other_layouts_of_json(tmp_path, content):
    (tmp_path / "rows.json").write_text(content)
    assert documents_of(tmp_path / "rows.json", tmp_path) == as_bytes(*TEXTS)


def test_parquet_gives_what_json_lines_gives(tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    empty = dict.fromkeys(("text", "messages", "input_ids", "labels"))
    rows = [empty | row for row in ({"text": "é"}, {"messages": chat}, {"input_ids": [7, 70000], "labels": [-100, 9]})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.PARQUET", row_group_size=2)
    prepare(tmp_path / "rows.PARQUET", tmp_path / "a")
    prepare(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "b")
    assert stored(tmp_path / "a") == stored(tmp_path / "b")
    assert stored(tmp_path / "a", "labels") == stored(tmp_path / "b", "labels")
    assert stored(tmp_path / "a")[2] == [7, 70000]


def test_bad_parquet_is_named(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"content": ["a", None]}), path)
    with pytest.raises(InputError, match=r'rows\.parquet: no text.*"content".*data\.text_field'):
        documents_of(path, tmp_path)
    with pytest.raises(InputError, match=r"rows\.parquet, row 2: content is null"):
        documents_of(path, tmp_path, text_field="content")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"rows\.parquet: not readable as Parquet"):
        documents_of(path, tmp_path)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"text": "cut', "not valid JSON at column 10"),
        (b'{"text": "a"} {"text": "b"}', "more follows the row"),
        (b'"just text"', "must be an object"),
        (b'{"body": "a"}', r'no text, messages or input_ids among the fields \["body"\]'),
        (b'{"text": null}', "text is null"),
        (b'{"text": 5}', "must be a string"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"input_ids": [1, 2.5]}', "holds 2.5"),
        (b'{"input_ids": [1, true]}', "holds true"),
        (b'{"input_ids": [[1, 2]]}', "flat list"),
        (b'{"input_ids": [1, -100]}', "-100, outside any vocabulary"),
        (b'{"input_ids": [1, 4294967297]}', "outside any vocabulary"),
        (b'{"input_ids": [1, 2], "labels": [1, -1]}', "labels holds -1"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        (b'{"messages": [{"who": "human", "value": "a"}]}', "a message must look like"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "content must be text"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', r"no assistant's token .*roles: user"),
        (b'{"text": "a", "n": ' + b"9" * 5000 + b"}", "thousands of digits"),
        (b'{"text": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "deeper than 64 levels"),
        (b'{"text": "a", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "deeper than 64 levels"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, row, cause):
    (tmp_path / "rows.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' + row + b'\r\n{"text": "fine"}')
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3: .*{cause}"):
        documents_of(tmp_path / "rows.jsonl", tmp_path)


def test_brackets_in_a_text_are_no_nesting(tmp_path):
    assert documents_of(write_rows(tmp_path / "a.jsonl", [{"text": "[" * 99}]), tmp_path) == as_bytes("[" * 99)


def test_a_broken_json_array_is_named_by_line(tmp_path):
    (tmp_path / "a.json").write_text('\n[\n{"text": "a"},\n{"text":\n oops}]')
    with pytest.raises(InputError, match=r"a\.json, line 5: not valid JSON"):
        documents_of(tmp_path / "a.json", tmp_path)
    (tmp_path / "a.json").write_text('[\n{"text": "a"},\n{"text": "b"}')
    with pytest.raises(InputError, match="line 3: the array never closes"):
        documents_of(tmp_path / "a.json", tmp_path)


def test_a_row_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 112)
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a" * 100}, {"text": "a" * 101}])
    with pytest.raises(InputError, match="line 2: longer than 112 characters"):
        documents_of(path, tmp_path)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, bz2.compress, lzma.compress])
def test_a_cut_off_download_is_an_error(tmp_path, compress):
    (tmp_path / "a.txt").write_bytes(compress(prose(2000).encode())[:-20])
    with pytest.raises(InputError, match=r"a\.txt, line \d+: the file is damaged"):
        documents_of(tmp_path / "a.txt", tmp_path)


@pytest.mark.parametrize("content", ["", "\n\n", "\ufeff", "[]", '{"text": ""}\n{"input_ids": []}'])
def test_an_empty_data_set_is_an_error(tmp_path, content):
    (tmp_path / "a.jsonl").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=r"a\.jsonl: the data set is empty"):
        documents_of(tmp_path / "a.jsonl", tmp_path)


def test_empty_rows_are_counted_and_padding_is_removed(tmp_path):
    rows = [{"text": ""}, {"input_ids": [0, 5, 6.0, 0], "attention_mask": [0, 1, 1, 0]}]
    assert prepare(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out")["notes"] == ["1 empty row left out"]
    assert stored(tmp_path / "out") == [[5, 6]]


def test_plain_text_by_paragraph_or_line(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n b\n \n\nc")
    assert documents_of(path, tmp_path, text_documents="paragraph") == as_bytes("a\n b\n", "c\n")
    assert documents_of(path, tmp_path, text_documents="line") == as_bytes("a", " b", "c")


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_cutting_a_long_document_into_pieces_changes_no_token(tmp_path, monkeypatch, style):
    tokenizer, text = write_tokenizer(tmp_path / "t", style=style), prose(3000) + "\n"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    files = [tmp_path / "a.txt", write_rows(tmp_path / "a.jsonl", [{"text": text}])]
    whole = documents_of(files, tmp_path, tokenizer)
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 200)
    assert documents_of(files, tmp_path, tokenizer) == whole == [whole[0]] * 2


@pytest.mark.parametrize("documents", ["file", "paragraph", "line"])
def test_a_long_line_with_no_space_loses_nothing(tmp_path, monkeypatch, documents):
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 16)
    for length in range(28, 52):
        (tmp_path / "a.txt").write_text("東" * length + "\n", encoding="utf-8")
        expected = "東" * length + "\n" * (documents != "line")
        assert documents_of(tmp_path / "a.txt", tmp_path, text_documents=documents) == as_bytes(expected)


def test_folders_and_globs(tmp_path, monkeypatch):
    folder = tmp_path / "data [v2]"
    for name in ("b.jsonl", "a/c.JSONL", ".hidden.jsonl", "__MACOSX/b.jsonl", "dataset_info.json", "z.jsonl.txt"):
        write_rows(folder / name, [{"text": name}])
    (folder / "README.md").write_text("About")
    (folder / "photo.png").write_bytes(b"\x89PNG\0")
    (folder / "a" / "loop").symlink_to(folder)
    for _ in range(2):  # The second time, the store lies among its own input.
        made = prepare(folder, folder / "store")
    assert stored(folder / "store") == as_bytes("a/c.JSONL", "b.jsonl", "z.jsonl.txt")
    assert made["notes"] == ["3 files left out as not data: photo.png, README.md, dataset_info.json"]
    monkeypatch.chdir(folder)
    assert documents_of(["*.jsonl", "b.jsonl", "a/*.JSONL"], tmp_path) == as_bytes("b.jsonl", "a/c.JSONL")
    with pytest.raises(InputError, match="store is already tokenised and"):
        documents_of(folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trian.jsonl", "Did you mean"),
        ("*.parquet", "no file matches"),
        ("empty", "holds no data files"),
        ("table.xlsx", ".xlsx files are not read"),
        ("binary.dat", "line 1: holds a NUL byte"),
    ],
)
def test_paths_that_hold_no_data(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    for existing in ("train.jsonl", "table.xlsx", "binary.dat"):
        (tmp_path / existing).write_bytes(b"\0\0\1\2")
    with pytest.raises(InputError, match=f"{re.escape(name)}.*{re.escape(message)}"):
        documents_of(tmp_path / name, tmp_path)
