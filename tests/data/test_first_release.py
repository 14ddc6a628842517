"""Stores and runs of release 0.1.0 on chats. The fingerprints here are those that it gave."""

import json

import pytest

from jaxtrain.data import describe_difference, load_tokenizer, open_training_data, prepare
from jaxtrain.data.raw.files import find_files, stamps
from jaxtrain.data.store.token_store import read_manifest, write_manifest
from jaxtrain.errors import InputError
from tests.data.helpers import chat, config_for, open_data, stored, write_rows
from tests.data.test_new_runs import DPO, settled

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
)
ASKED, ANSWER = chat("a", "b")
WEIGHTED = [{"messages": [ASKED, ANSWER | {"weight": 0}, ASKED, ANSWER]}]
FINGERPRINT = {
    "version": 1,
    "settings": {"data.seq_len": 128, "data.packing": True, "data.shuffle": True, "data.holdout": 0.0, "train.seed": 0},
    "mixtures": [[1, {"train": 1}]],
}


def difference_from_release(folder, rows, digest, tokens):
    load_tokenizer("bytes", TEMPLATE).save(folder / "t")
    config = config_for(write_rows(folder / "a.jsonl", rows), tokenizer=folder / "t", seq_len=128)
    now = open_training_data(config, rows_version=1).fingerprint
    released = FINGERPRINT | {"sources": {"train": {"digest": digest, "tokens": tokens}}}
    # A run's default folder is named after the whole fingerprint.
    return None if now == released else describe_difference(released, now) or "another folder"


def test_a_run_whose_tokens_were_right_resumes(tmp_path):
    rows = [
        {"text": "a", "prompt": "b", "completion": "c"},
        {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
        {"messages": [ASKED, ANSWER, ASKED, ANSWER]},
        {"messages": [ASKED, ANSWER | {"tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "c"}, ANSWER]},
    ]
    assert difference_from_release(tmp_path, rows, "937d28dffd120bdad877cf1c6646ebdc", 94) is None


def test_a_run_whose_tokens_were_wrong_is_told_so(tmp_path):
    said = difference_from_release(tmp_path, WEIGHTED, "3839f3c99b21b3e3ddfd7938bce04d87", 38)
    assert "has trained on wrong tokens" in said and "a new --out folder" in said


def test_a_store_of_chats_opens_with_a_warning_and_prepare_makes_it_again(tmp_path):
    path, store = write_rows(tmp_path / "a.jsonl", WEIGHTED), tmp_path / "store"
    prepare(path, store)
    labels, manifest = stored(store, "labels"), json.loads((store / "store.json").read_text())
    for part in ("contents", "before_this_file", "recipe"):
        for key in ("remarks", "skipped_rows", "skipped_bytes", "first_skipped", "bad_rows", "objective"):
            manifest[part].pop(key, None)
    (store / "store.json").write_text(json.dumps(manifest | {"version": 1}))
    assert stored(store, "labels") == labels
    assert any("run jaxtrain prepare on them again" in line for line in open_data(store).summary(1))
    assert not any("warning" in note for note in prepare(path, store)["notes"])


def as_version_3(store, **changes):
    manifest = read_manifest(store)
    parts = {name: getattr(manifest, name).model_copy(update=update) for name, update in changes.items()}
    write_manifest(store, manifest.model_copy(update={"version": 3, **parts}))
    return f"data.train={store}"


def test_a_new_run_refuses_an_earlier_store_that_is_known_to_be_wrong(tmp_path):
    pair, path, store = {"chosen": "Nile.", "rejected": "Alps."}, tmp_path / "a.jsonl", tmp_path / "store"
    prepare(write_rows(path, [pair]), store)
    settled(as_version_3(store), DPO)
    # As if the file had held its prompt all along.
    write_rows(path, [pair | {"query": "Which river?"}])
    with pytest.raises(InputError, match=r"misread some of its rows\. Prepare it again"):
        settled(as_version_3(store, recipe={"stamps": stamps(find_files([str(path)]).files)}), DPO)
    prepare(path, store)
    settled(f"data.train={store}", DPO)


@pytest.mark.parametrize(
    ("remark", "refusal"),
    [
        ("ends the reply with no special token of this tokenizer, so nothing will stop it", "Prepare it again"),
        ("does not print the arguments of tool calls", "accept_dropped=tool_calls would"),
        ("does not print parts of system messages", "accept_dropped=system would"),
    ],
)
def test_an_earlier_stores_warnings_are_refusals_now(tmp_path, remark, refusal):
    prepare(write_rows(tmp_path / "a.jsonl", WEIGHTED), tmp_path / "store")
    remarks = {f"warning: the chat template {remark}": (1, "a.jsonl, line 1")}
    with pytest.raises(InputError, match=refusal):
        settled(as_version_3(tmp_path / "store", contents={"remarks": remarks}))
