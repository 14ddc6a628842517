import gzip
import os
import tracemalloc

import pytest

from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import CHUNK_BYTES, Encoding, read_lines, read_text
from jaxtrain.files.reading.yaml_file import dump_yaml, parse_yaml, read_yaml
from jaxtrain.planner.calibration.spreadsheet import read_sheet

TEXTS = {
    "empty": "",
    "two letters": "hi",
    "punctuation": "```\n",
    "colour codes": "\x1b[31mred\x1b[0m\n\n",
    "a quoted declaration": "# coding: latin-1\né\n",
    "joiners and box drawing": "👨\u200d🔧\n├── a\n│   └── b\n",
    "a late accent": "plain\n" * CHUNK_BYTES + "é\n",
    **{f"one long line, shifted by {shift}": "a" * shift + "世🙂界" * CHUNK_BYTES for shift in range(4)},
}


def streamed(path):
    with path.open("rb") as file:
        text = "".join(line for _, line in read_lines(file, path, 1000))
        assert not file.closed
    return text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", TEXTS)
def test_unicode_text_reads_as_it_was_written(tmp_path, name, encoding):
    (path := tmp_path / "a.txt").write_bytes(TEXTS[name].encode(encoding))
    assert [streamed(path), read_text(path, "a text", 1 << 22)] == [TEXTS[name]] * 2


@pytest.mark.parametrize("lines_before", [1, CHUNK_BYTES])
@pytest.mark.parametrize("fault", ["café \n".encode("cp1252"), "Привет".encode("cp1251"), "hi".encode("utf-16-le")])
def test_another_encoding_is_named_by_line_and_never_misread(tmp_path, fault, lines_before):
    (path := tmp_path / "a.txt").write_bytes(b"a\n" * lines_before + fault)
    for read in (streamed, lambda path: read_text(path, "a text", 1 << 22)):
        with pytest.raises(InputError, match=rf"a\.txt, line {lines_before + 1}: .*Save it as UTF-8"):
            read(path)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_and_faults_are_numbered_across_chunks(tmp_path, encoding, line_end):
    for shift in range(3):
        text = "a" * shift + f"b{line_end}" * CHUNK_BYTES
        (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
        with path.open("rb") as file:
            *_, last = read_lines(file, path, 1000, keep_line_ends=True)
        assert (streamed(path), last) == (text.replace(line_end, "\n"), (CHUNK_BYTES, f"b{line_end}"))
        path.write_bytes(text.encode(encoding) + b"\xdc\xdc..")
        with pytest.raises(InputError, match=f"line {CHUNK_BYTES + 1}: not {encoding.upper()}"):
            streamed(path)


def test_a_byte_order_mark_wins_over_the_named_encoding_and_utf_32_is_refused(tmp_path):
    path = tmp_path / "a.txt"
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        path.write_bytes("café".encode(encoding))
        assert read_text(path, "a text", 100, Encoding("windows-1252")) == "café"
    path.write_bytes("café".encode("utf-32"))
    with pytest.raises(InputError, match="line 1: holds a NUL"):
        streamed(path)


def test_a_huge_compressed_line_needs_little_memory(tmp_path):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"word " * (4 << 20), 1))
    with path.open("rb") as file:
        tracemalloc.start()
        characters = sum(len(line) for _, line in read_lines(file, path, 1 << 15))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert characters == 20 << 20
    assert peak < 4 << 20
    with pytest.raises(InputError, match="larger than 100 bytes"):
        read_text(path, "a text", 100)


def test_settings_may_come_from_a_pipe():
    out, into = os.pipe()
    os.write(into, b"a: 1\n")
    os.close(into)
    assert read_yaml(f"/dev/fd/{out}") == {"a": 1}
    os.close(out)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("€5", "utf-8"), ("−1", "utf-8"), ("Läufe", "cp1252"), ("São João", "cp1252"), ("базовый прогон", "cp1251")],
)
def test_a_table_keeps_its_names(tmp_path, name, encoding):
    text = f"name,model,micro_batch,micro_batches,status\n{name},tiny,1,4,ok\nother,tiny,2,2,ok\n"
    (path := tmp_path / "runs.csv").write_bytes(text.encode(encoding))
    assert read_sheet(path, ["model"], ["name"], encoding).rows[0].cells["name"] == name
    if encoding != "utf-8":
        with pytest.raises(InputError, match=r"runs\.csv, line 2: not UTF-8 text.*--encoding windows-1252"):
            read_sheet(path, ["model"], ["name"])


def test_yaml_reads_numbers_as_people_do_and_writes_what_it_reads():
    found = parse_yaml("z: [1e-4, 1_000, 007, 10:12, 2025-01-31]\na: {null: é}", "test")
    assert found == {"z": [1e-4, 1000, "007", "10:12", "2025-01-31"], "a": {None: "é"}}
    value = {"z": ["1e-4", 1e-8, "no", "a  b " * 50, None, "é\n"], "a": {"b": True}}
    assert list(parse_yaml(dump_yaml(value), "test").items()) == list(value.items())


@pytest.mark.parametrize("text", ["a: !!int x", "a: !!python/name:os.system", "<<: {a: 1}\nb: 1\nb: 2", "a: \x01"])
def test_bad_yaml_is_an_input_error(text):
    with pytest.raises(InputError, match=r"^test"):
        parse_yaml(text, "test")
