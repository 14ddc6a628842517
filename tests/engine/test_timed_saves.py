from types import SimpleNamespace

import pytest

from jaxtrain.checkpoints import saver
from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from tests.engine.saved_runs import SMALL, Bench, saved_steps


@pytest.mark.slow
@pytest.mark.parametrize(("every", "expected"), [(0, [4, 8, 9]), (6, [4, 6, 9])])
def test_a_save_is_due_some_minutes_after_the_last_of_either_kind(tmp_path, monkeypatch, every, expected):
    rows = []
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: 60.0 * len(rows)))  # A step takes a minute.
    settings = ("data.train=synthetic", "train.steps=9", f"checkpoint.every={every}", "checkpoint.every_minutes=2.5")
    train(load_config(*SMALL, *settings, mesh="dp=1"), tmp_path, quiet=True, callbacks=[rows.append])
    assert saved_steps(tmp_path) == expected


@pytest.mark.parametrize(
    ("setting", "is_due"),
    [("checkpoint.every=1000", True), ("checkpoint.every=0", False), ("checkpoint.every_minutes=0", False)],
)
def test_by_default_a_save_is_due_after_half_an_hour(setting, is_due, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(saver, "time", clock)
    with Bench(setting).open(tmp_path) as run:
        clock.monotonic = lambda: 1799
        assert not run.is_overdue()
        clock.monotonic = lambda: 1800
        assert run.is_overdue() == is_due
    assert not load_config(tmp_path / "config.yaml", "checkpoint.every=0").checkpoint.saves
