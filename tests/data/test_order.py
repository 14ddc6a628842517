import json
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grain
import numpy as np
import pytest

from jaxtrain.data import DataPosition, describe_difference, prepare
from jaxtrain.data.loader import order
from jaxtrain.data.loader.order import PREFETCHED, prefetching
from jaxtrain.errors import InputError
from tests.data.helpers import joined, open_data, read_steps, write_ids


@pytest.fixture
def sources(tmp_path):
    """Each row is one document, and its first id says which: 100 to 109 in `a`, 200 to 229 in `b`."""
    firsts = {"a": range(100, 110), "b": range(200, 230)}
    return [str(write_ids(tmp_path / f"{name}.jsonl", [[first] * 8 for first in firsts[name]])) for name in "ab"]


def firsts(batch):
    return batch["inputs"][:, 0].tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 17, 255, 257, 1025, 65_537])
def test_each_epoch_is_a_permutation(size):
    epochs = order.endless(range(size), "key")
    assert sorted(epochs[index] for index in range(size, 2 * size)) == list(range(size))


def test_orders_are_even_and_unrelated():
    orders = [tuple(order.endless(range(4), str(seed))[4 * e : 4 * e + 4]) for seed in range(40) for e in range(30)]
    assert len(counts := Counter(orders)) == 24 and 25 < min(counts.values()) <= max(counts.values()) < 80
    drawn = np.array(list(order.endless(range(10**12), "key")[:2000]))
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.08
    assert np.histogram(drawn, 10, (0, 10**12))[0].min() > 150


def test_the_order_never_changes_between_releases(sources):
    """A saved cursor means nothing under another order. To change it, raise `training.VERSION`."""
    assert firsts(read_steps(open_data(sources[0]), 3)[0]) == [
        103,
        105,
        108,
        101,
        109,
        104,
        102,
        106,
        107,
        100,
        109,
        104,
    ]
    assert read_steps(open_data("synthetic", vocab=257), 1)[0]["inputs"][0, :4].tolist() == [23, 168, 45, 34]


@pytest.mark.parametrize("seed", range(20))
def test_a_mixture_keeps_its_shares_and_skips_no_row_when_they_change(seed):
    draw = random.Random(seed)
    count = draw.randint(1, 9)
    cursors = [draw.randrange(2**40) for _ in range(count)]
    for _ in range(5):
        weights = [draw.choice([0, 1, 3, 997]) for _ in range(count - 1)] + [2]
        draw.shuffle(weights)
        mixture = order.Mixture(cursors, weights, rows := draw.randint(1, 200))
        chosen = [mixture[index] for index in range(rows)]
        for source, (start, stop) in enumerate(zip(cursors, mixture.next_cursors, strict=True)):
            assert [row for which, row in chosen if which == source] == list(range(start, stop))
            assert abs(stop - start - rows * weights[source] / sum(weights)) <= (4 if weights[source] else 0)
        cursors = mixture.next_cursors


def test_sources_with_no_weights_give_each_row_once_an_epoch(sources):
    data = open_data(sources, run={"epochs": 3})
    assert data.total_steps() == 30
    epochs = np.reshape(firsts(read_steps(data, 30)[0]), (3, 40)).tolist()
    assert all(sorted(epoch) == [*range(100, 110), *range(200, 230)] for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def phased(sources, **run):
    phases = [{"step": 6, "global_batch": 8}, {"step": 8, "weights": {"a.jsonl": 0, "b.jsonl": 2}}]
    return open_data([{sources[0]: 0.75}, {sources[1]: 0.25}], phases=phases, run=run)


def test_batch_size_and_weights_change_at_their_steps(sources):
    data = phased(sources)
    batch, position = read_steps(data, 10)
    from_a = np.array(firsts(batch)) < 200
    assert [part.sum() for part in np.split(from_a, [20, 36])] == [15, 12, 0] and len(from_a) == 60
    assert position.cursors == {"a.jsonl": 27, "b.jsonl": 33}
    assert len({first for first in firsts(batch)[:57] if first >= 200}) == 30
    assert data.summary(10) == [
        "a.jsonl: 80 tokens in 10 documents, 10 rows; 2.7 epochs, 45.0% of the rows",
        "b.jsonl: 240 tokens in 30 documents, 30 rows; 1.1 epochs, 55.0% of the rows",
        "from step 6: 8 rows a step",
        "from step 8: a.jsonl at weight 0, b.jsonl at weight 2",
    ]


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({}, 150),
        ({"steps": 7}, 7),
        ({"tokens": 160}, 5),
        ({"tokens": 161}, 6),
        ({"epochs": 0.1}, 1),
        ({"epochs": 2}, 13),
    ],
)
def test_the_length_of_a_run_counts_the_ramp(sources, length, steps):
    assert phased(sources, **length).total_steps() == steps


def test_counters_past_2_to_the_31_are_exact():
    assert open_data("synthetic", run={"tokens": 2**60 + 1}).total_steps() == 2**55 + 1
    with pytest.raises(InputError, match=r"train\.epochs has no meaning for synthetic data"):
        open_data("synthetic", run={"epochs": 1})


def test_resuming_at_any_step_gives_the_rows_of_an_unbroken_run(sources):
    whole, _ = read_steps(phased(sources), 12)
    for done in range(1, 12):
        before, position = read_steps(phased(sources), done)
        saved = DataPosition.from_json(json.loads(json.dumps(position.to_json())))
        np.testing.assert_equal(joined([before, read_steps(phased(sources), 12 - done, saved, done + 1)[0]]), whole)


def test_the_steps_as_a_data_set_are_those_planned_one_by_one(sources):
    data = phased(sources)
    steps = data.steps(3, read_steps(data, 2)[1])
    with prefetching(steps[:10]) as plans:
        found = list(plans)
    expected, position = read_steps(data, 10, read_steps(data, 2)[1], 3)
    np.testing.assert_equal(joined([plan.read(0, plan.rows) for plan in found]), expected)
    assert (found[-1].next_position, steps[-1].step) == (position, data.total_steps())


def test_an_error_waits_for_its_batch_and_leaving_stops_the_prefetch():
    made, threads = [], set(threading.enumerate())

    def make(step):
        made.append(step)
        if step == 3:
            raise InputError("a bad row")
        return step

    with prefetching(grain.MapDataset.range(1, 100).map(make)) as batches:
        assert [next(batches), next(batches)] == [1, 2]
        with pytest.raises(InputError) as raised:
            next(batches)
        assert str(raised.value) == "a bad row"
    with prefetching(grain.MapDataset.range(10, 100).map(make)) as batches:
        next(batches)
    assert set(threading.enumerate()) <= threads and made[-1] <= 11 + PREFETCHED


def test_hosts_and_batch_sizes_cut_the_same_sequence_of_rows(sources):
    data = open_data(sources, run={"global_batch": 24})
    plan = data.plan(1, data.start())
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda start: plan.read(start, start + 3), range(0, 24, 3)))
    np.testing.assert_equal(joined(parts), read_steps(open_data(sources), 6)[0])


def test_a_resume_names_what_differs(sources, tmp_path):
    def difference(train, step=None, **settings):
        return describe_difference(saved, open_data(train, **settings).fingerprint, step)

    saved = json.loads(json.dumps(open_data(sources[0]).fingerprint))
    prepare(sources[0], tmp_path / "store")
    assert difference(shutil.copy(sources[0], tmp_path / "moved.jsonl")) is difference(tmp_path / "store") is None
    assert difference(sources[0], seq_len=4) == "data.seq_len was 8 and is now 4"
    assert difference(sources[0], run={"seed": 1}) == "train.seed was 0 and is now 1"
    assert "other content or another tokenizer (80 tokens then, 240 tokens now)" in difference(sources[1])
    assert difference(sources) == "data.train had one source and now has a.jsonl, b.jsonl"

    saved = json.loads(json.dumps(open_data([[sources[0], 1], [sources[1], 1]]).fingerprint))
    assert difference([[sources[0], 0.5], [sources[1], 0.5]]) is None
    assert "weights of data.train at step 1 were" in difference([[sources[0], 1], [sources[1], 2]], step=5)
    later = {"phases": [{"step": 6, "weights": {"a.jsonl": 1, "b.jsonl": 2}}]}
    assert difference([[sources[0], 1], [sources[1], 1]], step=5, **later) is None
    assert "at step 6" in difference([[sources[0], 1], [sources[1], 1]], step=6, **later)
