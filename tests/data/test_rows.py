import random

import numpy as np
import pytest

from jaxtrain.data import check_files, open_eval_data
from jaxtrain.data.store import shards
from jaxtrain.errors import InputError
from tests.data.helpers import (
    config_for,
    numbered_documents,
    open_data,
    pairs,
    pairs_of,
    read_all,
    read_steps,
    write_ids,
    write_rows,
)


def test_a_packed_batch_in_full(tmp_path):
    # The end id, 256, stands in the middle of a document, and is no boundary.
    path = write_ids(tmp_path / "a.jsonl", [[1, 256, 3], [4], [5, 6, 7, 8, 9], [10, 11]])
    batch, _ = read_steps(open_data(path, seq_len=6, shuffle=False, run={"global_batch": 2}), 1)
    assert {key: value.tolist() for key, value in batch.items()} == {
        "inputs": [[1, 256, 3, 4, 5, 6], [7, 8, 9, 10, 11, 0]],
        "targets": [[256, 3, -100, -100, 6, 7], [8, 9, -100, 11, -100, -100]],
        "positions": [[0, 1, 2, 0, 0, 1], [0, 1, 2, 0, 1, 0]],
        "segments": [[1, 1, 1, 2, 3, 3], [1, 1, 1, 2, 2, 0]],
    }
    assert {value.dtype for value in batch.values()} == {np.dtype(np.int32)}


def test_padded_rows_are_the_batch_that_transformers_is_given(tmp_path):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 3]},
        {"input_ids": [0, 2]},
        {"input_ids": [9]},
        {"input_ids": [4, 4, 4], "labels": [-100, -100, -100]},
    ]
    batch, _ = read_steps(open_data(write_rows(tmp_path / "a.jsonl", rows), seq_len=4, packing=False, shuffle=False), 1)
    assert batch["inputs"].tolist() == [[5, 6, 7, 8], [0, 2, 0, 0], [9, 0, 0, 0], [4, 4, 4, 0]]
    assert batch["targets"].tolist() == [[-100, 7, 3, -100], [2, -100, -100, -100], [-100] * 4, [-100] * 4]
    assert batch["segments"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]]


def check_layout(batch, documents):
    """Within a row, the segments are exactly the runs of one document, and positions count along them."""
    owner = {token: index for index, ids in enumerate(documents) for token in ids}
    for inputs, positions, segments in zip(batch["inputs"], batch["positions"], batch["segments"], strict=True):
        owners = [owner[token] for token in inputs if token]
        padding = [0] * (len(inputs) - len(owners))
        assert segments.tolist() == [each - owners[0] + 1 for each in owners] + padding
        assert positions.tolist() == [at - owners.index(each) for at, each in enumerate(owners)] + padding


@pytest.mark.parametrize("seed", range(40))
def test_every_target_is_trained_or_held_out_exactly_once(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(shards, "SCAN_DOCUMENTS", draw.choice([3, 1000]))
    seq_len = draw.choice([1, 2, 7, 16, 200])
    sizes = [1, 2, 3] if seq_len == 200 else [1, 2, seq_len, seq_len + 1, seq_len + 2, 3 * seq_len + 1, 5]
    documents = numbered_documents([4, *(draw.choice(sizes) for _ in range(draw.randint(1, seq_len + 9))), 4])
    labelled = draw.random() < 0.5
    path = write_rows(
        tmp_path / "a.jsonl", [{"input_ids": ids, "labels": ids if labelled else None} for ids in documents]
    )
    settings = {"seq_len": seq_len, "packing": draw.random() < 0.6, "long_documents": "split", "eval": path}
    settings |= {"holdout": draw.choice([0, 0.2, 0.5]), "run": {"global_batch": 1, "epochs": 1, "seed": seed}}
    data, held_out = open_data(path, **settings), open_eval_data(config_for(path, **settings))

    trained, position = read_steps(data, data.total_steps())
    kept = pairs(read_all(held_out["holdout"])) if settings["holdout"] else []
    assert sorted(pairs(trained) + kept) == pairs_of(documents)
    assert bool(kept) == bool(settings["holdout"])
    assert pairs(read_steps(data, 2 * data.total_steps(), position)[0]) == sorted(pairs(trained) * 2)
    evaluated = read_all(held_out["eval"], draw.randint(1, 9))
    assert pairs(evaluated) == pairs_of(documents)
    check_layout(trained, documents)
    check_layout(evaluated, documents)
    # What fits in a row sees all of its own beginning: always when measured, and when trained if it has labels.
    for batch in (evaluated, trained) if labelled or not settings["packing"] else (evaluated,):
        seen = dict(zip(batch["inputs"].ravel().tolist(), batch["positions"].ravel().tolist(), strict=True))
        assert all(seen.get(ids[at], at % seq_len) == at % seq_len for ids in documents for at in range(len(ids) - 1))


def test_a_long_document_is_refused_or_split_but_never_cut_short(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", documents := numbered_documents([3, 10, 9]))
    for settings in ({"packing": False}, {"long_documents": "error"}):
        with pytest.raises(
            InputError, match=r"a\.jsonl, line 2: a document of 10 tokens .* data\.seq_len=64 would work"
        ):
            open_data(path, **settings)
    data = open_data(path, packing=False, long_documents="split")
    assert pairs(read_steps(data, 1)[0]) == pairs_of(documents)
    assert "a.jsonl: 1 document too long for data.seq_len=8, split over several rows" in data.summary(1)


def test_data_with_nothing_to_learn_is_an_error(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "labels": [1, -100]}, {"input_ids": [3]}])
    with pytest.raises(InputError, match=r"a\.jsonl: no token carries a loss"):
        open_data(path)


def test_a_lone_document_is_cut_for_the_holdout_and_nothing_crosses_the_cut(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", [range(1, 101)])
    batch, _ = read_steps(data := open_data(path, holdout=0.1), 20)
    assert data.summary(3) == ["a.jsonl: 90 tokens in 1 document, 12 rows; 1 epoch", "a.jsonl: 10 more tokens held out"]
    assert max(batch["inputs"].max(), batch["targets"].max()) == 90
    assert pairs(read_all(open_eval_data(config_for(path, holdout=0.1))["holdout"])) == pairs_of([range(91, 101)])


def test_held_out_sources_by_name_read_in_any_parts(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", numbered_documents([8] * 5))
    assert open_eval_data(config_for(path)) == {}
    held_out = open_eval_data(config_for(path, eval={"web": path, "noise": "synthetic"}))
    assert list(held_out) == ["web", "noise"]
    _, last = held_out["web"].batches(4)
    assert last(0, 4)["segments"].sum(axis=1).tolist() == [8, 0, 0, 0]
    np.testing.assert_equal(last(2, 4), {key: value[2:] for key, value in last(0, 4).items()})
    trained = read_steps(open_data("synthetic"), 16)[0]["inputs"].tolist()
    assert not any(row in trained for row in read_all(held_out["noise"], 4)["inputs"].tolist())


def test_a_missing_file_is_named_before_anything_is_read(tmp_path):
    write_ids(tmp_path / "train.jsonl", [[1, 2]])
    with pytest.raises(InputError, match=r"data\.eval: .*gone\.txt: no such file"):
        check_files(config_for(tmp_path, eval=tmp_path / "gone.txt"))


def test_synthetic_rows_are_full_and_follow_the_seed():
    batch, _ = read_steps(open_data("synthetic", vocab=11), 20)
    assert set(batch["targets"].ravel()) == set(range(11))
    np.testing.assert_equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    assert (batch["segments"] == 1).all() and (batch["positions"] == np.arange(8)).all()
    np.testing.assert_equal(read_steps(open_data("synthetic", vocab=11), 20)[0], batch)
    assert (read_steps(open_data("synthetic", vocab=11, run={"seed": 1}), 20)[0]["inputs"] != batch["inputs"]).any()


def test_the_built_in_text_and_its_entropy(tmp_path):
    data = open_data(None, vocab=257, seq_len=128)
    assert data.fingerprint["sources"]["train"]["tokens"] > 3_000_000
    targets = read_steps(data, 200)[0]["targets"]
    shares = np.unique(targets[targets >= 0], return_counts=True)[1] / (targets >= 0).sum()
    assert data.unigram_entropy() == pytest.approx(-(shares * np.log(shares)).sum(), abs=0.08)
    assert open_data(write_ids(tmp_path / "a.jsonl", [[1, 1, 2, 3]])).unigram_entropy() == pytest.approx(
        1.5 * np.log(2)
    )
