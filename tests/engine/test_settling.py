"""A run under way keeps its rows and its folder, whatever a new run would be given or refused."""

import json
import zlib
from pathlib import Path

import pytest

from jaxtrain.checkpoints import resuming
from jaxtrain.checkpoints.run import open_run
from jaxtrain.config import load_config, resolve
from jaxtrain.data import open_training_data
from jaxtrain.engine.running.settling import settle
from jaxtrain.errors import InputError
from jaxtrain.monitoring.summary import elastic_folder
from jaxtrain.step.program import StepProgram
from tests.engine.saved_runs import Bench

TINY = ["model.layers=1", "model.hidden=8", "model.heads=2", "model.kv_heads=2", "model.mlp=8", "train.global_batch=4"]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def chats(*sizes, **more):
    turns = ([("user", "q" * size), ("assistant", "a" * size)] for size in sizes)
    return lines(*({"messages": [{"role": role, "content": text} for role, text in each], **more} for each in turns))


def rows_sum(data):
    """Of the fingerprint, which names the folder, and of every row."""
    count, read = data.all_rows()
    rows = {name: values.tolist() for name, values in read(0, count).items()}
    return zlib.crc32(json.dumps([data.fingerprint, rows], sort_keys=True).encode())


PAIRS = lines(*({"prompt": f"Q{n}:", "chosen": " a", "rejected": " ab"[: 2 + n % 2]} for n in range(6)))
RUNS = {
    "long chats": ({"a.jsonl": chats(5, 200), "b.jsonl": chats(90)}, "data.train=[a.jsonl,b.jsonl] data.eval=b.jsonl"),
    "equal pairs": ({"a.jsonl": PAIRS}, "data.train=a.jsonl train.objective=dpo"),
    "dropped tools": ({"a.jsonl": chats(5, tools=[{"name": "f"}])}, "data.train=a.jsonl"),
    "bytes by default": ({"a.txt": b"Some text."}, "data.train=a.txt model.vocab=1000"),
    "Windows-1252": ({"a.csv": "text\nUn café très serré s’il vous plaît\n".encode("cp1252")}, "data.train=a.csv"),
}
# What the release at commit 443e65a gives.
RELEASED_SUMS = {
    "long chats": 2001720782,
    "equal pairs": 3261234663,
    "dropped tools": 1686411538,
    "bytes by default": 2612617564,
    "Windows-1252": 1154878674,
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))


def settled(*settings, out=None):
    given = load_config(*TINY, *settings, mesh="dp=1")
    return settle(given, resolve(given), out, elastic_folder, print)


def save(folder, config, data):
    bench = Bench(*TINY, shape=())
    bench.config, bench.program, bench.data = config, StepProgram(config), data
    bench.save(folder, 1)


def begin_as_released(*settings, key=()):
    """It had no refusals, no growth and no `data.encoding`."""
    config = resolve(load_config(*TINY, *settings, mesh="dp=1"))
    data = open_training_data(load_config(*TINY, *settings, *key, mesh="dp=1"), rows_version=1)
    save(folder := elastic_folder(config, config, data.fingerprint), config, data)
    return folder


def resumed_step(run):
    with open_run(run.folder, StepProgram(run.config), run.data) as opened:
        return opened.saved_step


@pytest.mark.parametrize("name", RUNS)
def test_the_releases_run_is_found_and_keeps_its_rows(name):
    files, settings = RUNS[name][0], RUNS[name][1].split()
    for file, content in files.items():
        Path(file).write_bytes(content)
    key = ["data.encoding=windows-1252"] * (name == "Windows-1252")
    folder = begin_as_released(*settings, key=key)
    for out in (None, folder):
        run = settled(*settings, *key, out=out)
        assert (run.folder, rows_sum(run.data)) == (folder, RELEASED_SUMS[name])
    assert resumed_step(run) == 1
    if name == "equal pairs":
        assert "3 equal" in str(settled(*settings, out="new").data.fingerprint)
    else:
        with pytest.raises(InputError, match=r"holds out|would never see|no tokenizer is named|not UTF-8"):
            settled(*settings, out="new")


def test_the_releases_run_on_misread_rows_is_refused_and_not_passed_over():
    """The file first holds what the release made of the row: two bare answers."""
    pair, settings = {"chosen": "Nile.", "rejected": "Alps."}, ("data.train=a.jsonl", "train.objective=dpo")
    Path("a.jsonl").write_bytes(lines(pair))
    folder = begin_as_released(*settings)
    Path("a.jsonl").write_bytes(lines(pair | {"query": "Which river?"}))
    run = settled(*settings)
    assert run.folder == folder
    with pytest.raises(InputError, match=r"has trained on wrong tokens.*a new --out folder"):
        resumed_step(run)


def test_a_new_run_is_found_again_with_the_length_that_it_grew_to():
    Path("a.jsonl").write_bytes(chats(100))
    first = settled("data.train=a.jsonl")
    save(first.folder, first.config, first.data)
    again = settled("data.train=a.jsonl")
    assert (again.folder, again.config.data.seq_len, resumed_step(again)) == (first.folder, 256, 1)
    Path("b.jsonl").write_bytes(chats(200))
    with pytest.raises(InputError, match=r"b\.jsonl, line 1: .*does not fit in a row of data\.seq_len=256"):
        settled("data.train=a.jsonl", "data.eval=b.jsonl", out=first.folder)
    with pytest.raises(InputError, match="holds out"):
        settled("data.train=a.jsonl", "data.eval=a.jsonl", out=first.folder)


def test_any_kept_key_takes_the_saved_value_only_if_it_is_unset(monkeypatch):
    monkeypatch.setattr(resuming, "KEPT_KEYS", ("data.seq_len", "train.precision"))
    first = settled("data.train=synthetic", "data.seq_len=16", "train.precision=bf16", "optimizer.lr=1", out="run")
    save("run", first.config, first.data)
    kept = settled("data.train=synthetic", out="run").config
    assert (kept.data.seq_len, kept.train.precision, kept.optimizer.lr) == (16, "bf16", 3e-3)
    assert settled("data.train=synthetic", "train.precision=fp32", out="run").config.train.precision == "fp32"


def test_a_branch_names_its_data_if_its_parent_did():
    first = settled("data.train=synthetic", out="run")
    save("run", first.config, first.data)
    with pytest.raises(InputError, match=r"data\.train is not set, and run has no default data"):
        settled("checkpoint.load=run", out="branch")
