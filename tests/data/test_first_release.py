"""Stores and runs of release 0.1.0 on chats. The fingerprints here are those that it gave."""

import json

from jaxtrain.data import describe_difference, load_tokenizer, open_training_data, prepare
from tests.data.helpers import chat, config_for, open_data, stored, write_rows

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
