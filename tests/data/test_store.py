import errno
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxtrain.data import prepare
from jaxtrain.data.raw import files
from jaxtrain.data.store.writer import StoreWriter
from jaxtrain.data.tokenising import job, preparation
from jaxtrain.errors import InputError
from jaxtrain.files.locks import locked
from jaxtrain.prepare import main
from tests.data.helpers import as_bytes, open_data, prose, read_steps, stored, write_ids, write_rows, write_tokenizer


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Many batches, in which a long text, labels and wide ids each arrive part of the way through."""
    monkeypatch.setattr(job, "BATCH_CHARACTERS", 300)
    monkeypatch.setattr(job, "SECONDS_BETWEEN_COMMITS", 0)
    folder = tmp_path / "in"
    write_rows(folder / "a.jsonl", [{"text": prose(20, seed)} for seed in range(6)])
    (folder / "b.txt").write_text(prose(16_000), encoding="utf-8")
    rows = [{"input_ids": [1, 2] * 150, "labels": [-100, 3] * 150}, {"input_ids": [65_536, 2**31 - 1] * 150}]
    write_rows(folder / "c.jsonl", [*rows, {"text": "last"}])
    return folder


def arrays(folder):
    contents = json.loads((folder / "store.json").read_text())["contents"]
    return contents, {path.name: path.read_bytes() for path in folder.glob("*int*")}


def count_appends(monkeypatch, fail_at=None, error=KeyboardInterrupt):
    calls, append = [], StoreWriter.append

    def counting(self, batch, *where):
        calls.append(batch)
        if len(calls) == fail_at:
            self._write(self.manifest.contents.tokens_file, batch.tokens[:3])
            raise error
        append(self, batch, *where)

    monkeypatch.setattr(StoreWriter, "append", counting)
    return calls


def test_wide_ids_and_labels_that_arrive_late_survive(tmp_path, inputs):
    prepare(inputs, tmp_path / "out")
    tokens, labels = stored(tmp_path / "out"), stored(tmp_path / "out", "labels")
    assert tokens[:6] == labels[:6] == as_bytes(*(prose(20, seed) for seed in range(6)))
    assert labels[7:] == [[-100, 3] * 150, [65_536, 2**31 - 1] * 150, *as_bytes("last")]
    assert tokens[8] == labels[8]
    assert sorted(arrays(tmp_path / "out")[1]) == ["ends.int64", "labels.int32", "tokens.uint32"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_stopped_at_any_batch_it_goes_on_to_the_same_store(tmp_path, inputs, monkeypatch, error):
    with monkeypatch.context() as patch:
        batches = count_appends(patch)
        prepare(inputs, tmp_path / "whole")
    assert len(batches) > 7
    for stop in range(1, len(batches) + 1):
        out = tmp_path / f"stopped at {stop}"
        with monkeypatch.context() as patch:
            calls = count_appends(patch, stop, error)
            assert main([str(inputs), "--out", str(out)]) == (2 if isinstance(error, OSError) else 130)
            with pytest.raises(InputError, match=f"{out}: this token store is half-finished"):
                open_data([{"synthetic": 1}, {str(out): 1}])
            prepare(inputs, out)
        assert len(calls) == len(batches) + 1
        assert arrays(out) == arrays(tmp_path / "whole")


@pytest.mark.slow
def test_killed_it_goes_on_and_never_imports_jax(tmp_path, inputs):
    script = """
import os, sys
from jaxtrain.data.store import writer as store_writer
from jaxtrain.data.tokenising import job, preparation
job.BATCH_CHARACTERS, job.SECONDS_BETWEEN_COMMITS = 300, 0
commit = store_writer.StoreWriter.commit
def killing(self, **facts):
    assert "jax" not in sys.modules and "transformers" not in sys.modules
    os.kill(os.getpid(), 9) if self.manifest.contents.has_labels else commit(self, **facts)
store_writer.StoreWriter.commit = killing
preparation.prepare(*sys.argv[1:])
"""
    killed = subprocess.run([sys.executable, "-c", script, inputs, tmp_path / "out"], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert arrays(tmp_path / "out")[0]["tokens"] > 0
    prepare(inputs, tmp_path / "out")
    prepare(inputs, tmp_path / "whole")
    assert arrays(tmp_path / "out") == arrays(tmp_path / "whole")


def test_mending_a_broken_row_keeps_the_work_on_earlier_files(tmp_path, inputs, capsys):
    rows = [{"text": "old " * 99}] * 9
    with pytest.raises(InputError, match=r"d\.jsonl, line 10"):
        prepare(write_rows(inputs / "d.jsonl", [*rows, {}]).parent, tmp_path / "out")
    write_rows(inputs / "d.jsonl", [{"text": "new"}, *rows])
    prepare(inputs, tmp_path / "out")
    assert "going on after" in capsys.readouterr().err
    prepare(inputs, tmp_path / "whole")
    assert arrays(tmp_path / "out") == arrays(tmp_path / "whole")


@pytest.mark.parametrize("large", [False, True])
def test_a_changed_file_is_never_served_from_the_cache(tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr(files, "HASHED_BYTES", 1)
    padding = {"text": "", "padding": "." * 9000}
    path = write_rows(tmp_path / "a.jsonl", [padding, {"text": "aaaa"}, padding])
    calls, before = count_appends(monkeypatch), path.stat()
    for _ in range(2):
        assert read_steps(open_data(path), 1)[0]["inputs"][0, 0] == ord("a")
    assert len(calls) == 1
    prepare(path, tmp_path / "out")
    write_rows(path, [padding, {"text": "bbbb"}, padding])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # The same size, and the same time.
    assert read_steps(open_data(path), 1)[0]["inputs"][0, 0] == ord("b")
    prepare(path, tmp_path / "out")
    assert stored(tmp_path / "out") == as_bytes("bbbb")


def test_a_changed_tokenizer_or_a_new_file_is_never_served_from_the_cache(tmp_path):
    def content():
        return open_data(tmp_path / "in", tokenizer=tmp_path / "t").fingerprint["sources"]["train"]["digest"]

    write_rows(tmp_path / "in" / "a.jsonl", [{"text": prose(50)}])
    write_tokenizer(tmp_path / "t")
    first = content()
    write_tokenizer(tmp_path / "t", seed=1)
    second = content()
    write_rows(tmp_path / "in" / "b.jsonl", [{"text": "more"}])
    assert len({first, second, content()}) == 3


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path, monkeypatch):
    path, append = write_ids(tmp_path / "a.jsonl", [[1, 2]]), StoreWriter.append
    monkeypatch.setattr(StoreWriter, "append", lambda *args: (append(*args), write_ids(path, [[3, 4]])))
    with pytest.raises(InputError, match="changed while it was read"):
        open_data(path)


def test_of_several_that_open_raw_files_at_once_one_tokenises(tmp_path, monkeypatch):
    path, calls = write_rows(tmp_path / "a.jsonl", [{"text": prose(500)}]), count_appends(monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        fingerprints = list(pool.map(lambda _: open_data(path).fingerprint, range(4)))
    assert len(calls) == 1
    assert fingerprints == fingerprints[:1] * 4


def test_a_damaged_store_is_named_and_a_damaged_cache_is_made_again(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", [[1, 2, 3]])
    prepare(path, out := tmp_path / "out")
    expected = open_data(path).fingerprint
    for tokens in (out / "tokens.uint16", *preparation.cache_folder().glob("tokens/*/tokens.uint16")):
        os.truncate(tokens, 4)
    assert open_data(path).fingerprint == expected
    with pytest.raises(InputError, match=r"out/tokens\.uint16: 4 bytes where the store recorded 6"):
        open_data(out)
    prepare(path, out)
    assert open_data(out).fingerprint == expected
    for manifest, message in (('{"version": 5}', "version 5, but this release reads up to 4"), ("[", "damaged")):
        (out / "store.json").write_text(manifest)
        with pytest.raises(InputError, match=message):
            open_data(out)


def test_prepare_replaces_nothing_unasked(tmp_path):
    first, second = write_ids(tmp_path / "a.jsonl", [[1, 2]]), write_ids(tmp_path / "b.jsonl", [[3, 4]])
    for occupied in (tmp_path, second):
        with pytest.raises(InputError, match="exists and is not a token store"):
            prepare(first, occupied, overwrite=True)
    prepare(first, out := tmp_path / "out")
    with pytest.raises(InputError, match=r"made with other files.*--overwrite"):
        prepare(second, out)
    with pytest.raises(InputError, match="made with another tokenizer"):
        prepare(first, out, write_tokenizer(tmp_path / "t"))
    with locked(out / ".lock"), pytest.raises(InputError, match="another process is writing"):
        prepare(second, out, overwrite=True)
    assert stored(out) == [[1, 2]]
    prepare(second, out, overwrite=True)
    assert stored(out) == [[3, 4]]


def test_a_large_store_is_not_made_again_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "REMADE_UNASKED_TOKENS", 1)
    for _ in range(2):
        prepare(path := write_ids(tmp_path / "a.jsonl", [[1, 2]]), tmp_path / "out")
    with pytest.raises(InputError, match=r"its input has changed since.*--overwrite"):
        prepare(write_ids(path, [[3, 4]]), tmp_path / "out")
    assert stored(tmp_path / "out") == [[1, 2]]


def test_an_id_outside_the_vocabulary_is_named_by_line(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1, 257]}])
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: the id 257 .* model\.vocab=258 or more would work"):
        open_data(path, vocab=257)
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: the id 257 is outside the vocabulary of bytes"):
        prepare(path, tmp_path / "out", "bytes")
    with pytest.raises(InputError, match=r"model\.vocab=256\. model\.vocab=257 would work"):
        open_data(write_rows(path, [{"text": "a"}]), vocab=256)


def test_the_command(tmp_path, capsys):
    path, out = write_rows(tmp_path / "a.jsonl", [{"body": "abc"}, {"body": "d"}]), tmp_path / "my store"
    arguments = [str(path), "--tokenizer", "bytes", "--out", str(out)]
    assert main(arguments) == 2
    assert "--text-field" in capsys.readouterr().err
    assert main([*arguments, "--text-field", "body", "--json"]) == 0
    made = json.loads(capsys.readouterr().out)
    assert (made["tokens"], made["documents"], made["longest_document"], made["vocab"]) == (6, 2, 4, 257)
    assert main([*arguments, "--text-field", "body"]) == 0
    assert f"'data.train={out}' model.vocab=257" in capsys.readouterr().out


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_goes_to_standard_error(tmp_path, inputs, monkeypatch, capsys, terminal):
    monkeypatch.setattr("jaxtrain.data.tokenising.progress_bar.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    prepare(inputs, tmp_path / "out")
    printed = capsys.readouterr()
    assert (printed.out, "tokenising: " in printed.err, "\x1b[" in printed.err) == ("", True, terminal)
