"""`prepare` loses neither a finished store nor a file of someone else's, and the cache is its user's alone."""

import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from jaxtrain.data import prepare
from jaxtrain.data.raw.files import find_files
from jaxtrain.errors import InputError
from jaxtrain.files.paths import cache_folder
from tests.data.helpers import as_bytes, chat, open_data, stored, write_ids, write_rows
from tests.engine.saved_runs import contents

RELEASED_STORE = Path(__file__).parents[1] / "released" / "stored" / "store"


def visible(folder):
    return {name: digest for name, digest in contents(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("content", [b'{"text": "b"}\n{"text":', b"", b'{"text": "\xe9"}'])
def test_an_input_that_has_gone_bad_leaves_the_store_as_it_was(tmp_path, content, overwrite):
    prepare(path := write_rows(tmp_path / "a.jsonl", [{"text": "a"}]), out := tmp_path / "out")
    before = visible(out)
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.jsonl"):
        prepare(path, out, overwrite=overwrite)
    assert visible(out) == before and open_data(out).fingerprint["sources"]["train"]["tokens"] == 2
    prepare(write_rows(path, [{"text": "c"}]), out)
    assert stored(out) == as_bytes("c") and sorted(set(contents(out)) - set(visible(out))) == [".lock"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("links", [True, False])
def test_stopped_at_any_change_of_a_name_one_of_the_two_stores_is_whole(tmp_path, monkeypatch, links):
    old, new = (
        write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}]),
        write_ids(tmp_path / "b.jsonl", [[1, 2]]),
    )
    prepare(old, tmp_path / "old")
    prepare(new, tmp_path / "new")
    if not links:
        monkeypatch.setattr(Path, "hardlink_to", lambda *_: os.close(-1))
    seen = []
    for fatal in itertools.count():
        out, calls = shutil.copytree(tmp_path / "old", tmp_path / str(fatal)), itertools.count()
        with monkeypatch.context() as patch:
            for function in (os.rename, os.replace, os.unlink):

                def dying(*arguments, call=function, calls=calls, fatal=fatal, **options):
                    if next(calls) >= fatal:
                        raise Killed
                    return call(*arguments, **options)

                patch.setattr(os, function.__name__, dying)
            try:
                prepare(new, out, overwrite=True)
                break
            except Killed:
                pass
        seen.append(stored(find_files([str(out)]).files[0].path))
        prepare(new, out, overwrite=True)
        assert visible(out) == visible(tmp_path / "new")
    assert [documents for documents, _ in itertools.groupby(seen)] == [stored(tmp_path / "old"), [[1, 2]]]


def test_another_programs_store_json_is_not_replaced(tmp_path):
    (theirs := tmp_path / "out" / "store.json").parent.mkdir()
    theirs.write_text('{"version": 1}')
    with pytest.raises(InputError, match=r"store\.json was not written by jaxtrain"):
        prepare(write_ids(tmp_path / "a.jsonl", [[1, 2]]), tmp_path / "out", overwrite=True)
    assert [path.name for path in theirs.parent.iterdir()] == ["store.json"] and json.loads(theirs.read_text())


@pytest.mark.parametrize("is_released", [False, True])
def test_a_users_files_inside_a_store_outlive_it(tmp_path, is_released):
    path, out = write_rows(tmp_path / "a.jsonl", [{"text": "a"}]), tmp_path / "out"
    shutil.copytree(RELEASED_STORE, out) if is_released else prepare(path, out)
    theirs = [out / name for name in ("NOTES.md", "tokenizer/tokenizer.model", "skipped.txt")]
    for file in theirs:
        file.write_text("mine")
    prepare(write_ids(path, [[1, 2]]), out, overwrite=True)
    assert not (out / "tokenizer" / "tokenizer.json").exists()
    with pytest.raises(InputError, match=r"skipped\.txt was not written by jaxtrain"):
        prepare(write_rows(path, [{"text": "a"}, {}]), out, overwrite=True, bad_rows="skip")
    assert [file.read_text() for file in theirs] == ["mine"] * 3 and stored(out) == [[1, 2]]


def test_a_tokenizer_that_the_user_put_in_an_unfinished_store_is_not_replaced(tmp_path):
    path, out = write_rows(tmp_path / "a.jsonl", [{}]), tmp_path / "out"
    with pytest.raises(InputError, match="line 1"):
        prepare(path, out)
    (theirs := out / "tokenizer" / "tokenizer.json").parent.mkdir()
    theirs.write_text("mine")
    with pytest.raises(InputError, match="was not written by jaxtrain"):
        prepare(write_rows(path, [{"text": "a"}]), out)
    assert theirs.read_text() == "mine"


@pytest.mark.parametrize("is_old", [False, True])
def test_the_tokens_of_a_private_file_are_cached_privately(tmp_path, is_old):
    (path := write_rows(tmp_path / "a.jsonl", [{"text": "secret"}])).chmod(0o600)
    if is_old:
        (cache_folder() / "tokens").mkdir(0o755)
    open_data(path)
    modes = {stat.S_IMODE(each.stat().st_mode) for each in cache_folder().rglob("*")}
    assert modes == {0o600, 0o700}
