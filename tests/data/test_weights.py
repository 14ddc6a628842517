"""`loss_weight`, `token_weights` and the labels of unpaired rows, from a file to a batch."""

import numpy as np
import pytest

from jaxtrain.config import load_config
from jaxtrain.data import open_eval_data, open_training_data, prepare
from jaxtrain.data.tokenising import job
from jaxtrain.errors import InputError
from tests.data.helpers import write_rows
from tests.data.test_forms import write_csv

SETTINGS = "data.seq_len=8", "data.shuffle=false", "data.packing=false", "train.global_batch=4"


def weights_of_labels(path, *settings):
    data = open_training_data(load_config(*SETTINGS, f"data.train={path}", *settings))
    count, read = data.all_rows()
    rows = read(0, count)
    return [
        weights[targets >= 0].tolist() for weights, targets in zip(rows["token_weights"], rows["targets"], strict=True)
    ]


@pytest.mark.parametrize("write", [write_rows, write_csv])
def test_weights_go_with_their_targets_and_a_zero_is_still_a_label(tmp_path, monkeypatch, write):
    monkeypatch.setattr(job, "BATCH_CHARACTERS", 1)  # The store has rows before its first weight.
    rows = [
        {"text": "ab"},
        {"input_ids": [5, 6, 7, 8], "token_weights": [9, -1.5, 0, 2], "loss_weight": 2},
        {"prompt": "a", "completion": "b", "loss_weight": -0.5},
        {"input_ids": [*range(12)], "token_weights": [*range(12)]},
    ]
    prepare(write(tmp_path / ("a.csv" if write is write_csv else "a.jsonl"), rows), store := tmp_path / "store")
    assert weights_of_labels(store, "data.long_documents=truncate") == [[1, 1], [-3, 0, 4], [-0.5] * 2, [*range(1, 9)]]
    held_out = open_eval_data(load_config(*SETTINGS, f"data.eval={store}", "data.long_documents=truncate"))["eval"]
    assert (held_out.read(0, 4)["targets"] >= 0).sum(1).tolist() == [2, 1, 0, 8]
    np.full(len(np.fromfile(store / "weights.float32", np.float32)), 1, np.float32).tofile(store / "weights.float32")
    with pytest.raises(InputError, match=r"weights\.float32: damaged"):
        weights_of_labels(store)


def test_a_pairs_weight_is_on_both_sides_and_an_unpaired_label_is_a_sign(tmp_path):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c", "loss_weight": 3}
    assert weights_of_labels(write_rows(tmp_path / "a.jsonl", [pair]), "train.objective=dpo") == [[3] * 4]
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in (True, False)]
    path = write_rows(tmp_path / "b.jsonl", rows)
    assert weights_of_labels(path, "train.objective=apo_unpaired") == [[1, 1], [-1, -1]]
    prepare(path, tmp_path / "store", objective="apo_unpaired")
    with pytest.raises(InputError, match="was not prepared for"):
        weights_of_labels(tmp_path / "store")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "loss_weight": "heavy"}, "must be a number"),
        ({"text": "a", "loss_weight": float("nan")}, "must be a number"),
        ({"text": "a", "token_weights": [1, 2]}, "has no input_ids"),
        ({"input_ids": [1, 2], "token_weights": [1]}, "2 input_ids but 1 token_weights"),
        ({"text": "a", "advantage": 2}, "rename it to loss_weight"),
    ],
)
def test_a_weight_that_cannot_be_used_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        prepare(write_rows(tmp_path / "a.jsonl", [row]), tmp_path / "store")
