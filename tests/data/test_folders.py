"""Which files of a folder are read."""

import gzip

import pytest

from jaxtrain.errors import InputError
from tests.data.helpers import as_bytes, documents_of, write_rows
from tests.data.test_forms import write_saved_data_set

TABLE = b"id,text\n" + b"".join(b"%d,row %d\n" % (number, number) for number in range(300))


def folder_of(tmp_path, files):
    for name, content in files.items():
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.csv", TABLE.replace(b"row 0", b"r\xf6w"), "line 2: not UTF-8"),
        ("b.csv.gz", gzip.compress(TABLE)[:-30], "damaged"),
        ("b.csv", TABLE.replace(b"row 0", b'"row 0'), "line 2: not valid CSV"),
        ("b.tsv", TABLE.replace(b",", b"\t").replace(b"row 0", b"\0"), "line 2: holds a NUL"),
        ("b.csv", b"text,text\na,b\n", "two columns"),
        ("b.jsonl.gz.part", b"", "unfinished download"),
    ],
    ids=["bad byte", "cut gzip", "stray quote", "NUL", "doubled column", "unfinished download"],
)
def test_a_damaged_data_file_stops_the_run(tmp_path, name, content, cause):
    folder = folder_of(tmp_path, {"a.csv": TABLE, name: content})
    for source in (folder, folder / "*"):
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            documents_of(source, tmp_path, bad_rows="skip")


def test_an_archive_beside_what_it_held_is_left_out(tmp_path):
    assert documents_of(folder_of(tmp_path, {"a.csv": "text\nab", "a.csv.zip": "PK"}), tmp_path) == as_bytes("ab")


def test_a_saved_data_set_that_lacks_a_file_is_refused(tmp_path):
    folder = write_saved_data_set(tmp_path / "set", [{"text": "a"}])
    (folder / "data-00000-of-00001.arrow").unlink()
    write_rows(folder / "more.jsonl", [{"text": "b"}])
    with pytest.raises(InputError, match=r"data-00000-of-00001\.arrow: missing"):
        documents_of(folder, tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["blood-test.txt", "dev-diary.txt", "train.txt"],
        ["a dev's notes/day.md", "night-train.txt", "test drive.md"],
        ["contest.jsonl", "protest(val).jsonl", "train.jsonl"],
        ["blood-test.jsonl", "x-rays.jsonl"],
    ],
)
def test_titles_are_no_splits(tmp_path, names):
    files = {name: f'{{"text": "{name}\\n"}}' if name.endswith(".jsonl") else name for name in names}
    assert documents_of(folder_of(tmp_path, files), tmp_path) == as_bytes(*(f"{name}\n" for name in names))


@pytest.mark.parametrize("layout", ["{}.txt", "wiki.{}.txt", "Stories-{}.txt", "{}/a.txt"])
def test_plain_text_whose_names_differ_only_in_the_split_is_split(tmp_path, layout):
    folder = folder_of(tmp_path, {layout.format(split): split for split in ("train", "valid", "test")})
    assert documents_of(folder, tmp_path) == as_bytes("train\n")


@pytest.mark.parametrize(
    "content",
    ["Text\nid,text\n1,a\n2,b\n", "Text;\n;\nId;Text\n1;a\n2;b\n", "Text\n\ntext\na\nb\n", 'A "title\ntext\na\nb\n'],
)
def test_a_title_is_not_taken_for_the_header(tmp_path, content):
    assert documents_of(folder_of(tmp_path, {"a.csv": content}), tmp_path) == as_bytes("a", "b")


def test_one_column_may_hold_commas_and_stand_in_a_fence(tmp_path):
    folder = folder_of(tmp_path, {"a.csv": "```csv\ntext\nYes, please\n1,5 km\n```\n"})
    assert documents_of(folder, tmp_path) == as_bytes("Yes, please", "1,5 km")


@pytest.mark.parametrize("title", ["Text", "Text,"])
def test_a_title_over_unknown_columns_is_refused(tmp_path, title):
    with pytest.raises(InputError, match="line 2: 2 cells where the header has 1"):
        documents_of(folder_of(tmp_path, {"a.csv": f"{title}\nid,body\n1,a\n"}), tmp_path)
