"""The account of a run's time over all its starts, and the summary that gives it."""

import json
from pathlib import Path

import pytest

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from jaxtrain.monitoring.summary import read_summary
from jaxtrain.monitoring.timeline import Start, Timeline, read_starts, time_by_use
from jaxtrain.step.program import StepProgram
from tests.training import SMALL, column

RELEASED = Path(__file__).parents[1] / "released/stored/dense"


def start(began_at, first, last, finished=False, **seconds):
    """Each step takes two seconds."""
    place = {"mesh": "dp=1", "processes": 1, "from_step": first, "last_step": last}
    return Start(began_at=began_at, finished=finished, seconds={"steps": 2 * (last - first), **seconds}, **place)


def test_a_fall_back_loses_the_steps_of_several_starts():
    starts = [start(0, 0, 25, compiling=10), start(100, 20, 33, saving=4), start(200, 30, 30), start(300, 10, 50)]
    found = {use: seconds for use, seconds in time_by_use(starts, 50).items() if seconds}
    assert found == pytest.approx({"kept_steps": 100, "lost_steps": 56, "compiling": 10, "saving": 4, "down": 210})
    assert sum(found.values()) == pytest.approx(380)
    assert time_by_use(starts, 40)["kept_steps"] == pytest.approx(80)


def test_a_finished_run_waits_for_nothing_and_a_new_one_inherits_nothing():
    done = start(0, 0, 5, finished=True)
    assert time_by_use([done, start(1e6, 5, 10)], 10)["down"] == 0
    assert [len(Timeline(None, [done], start(99, step, step)).starts) for step in (0, 5)] == [1, 2]


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "starts": [{"mesh": 3}]}'])
def test_a_damaged_timeline_costs_only_a_warning(text, tmp_path):
    (tmp_path / "timeline.json").write_text(text)
    said = []
    assert read_starts(tmp_path, said.append) == [] and "timeline.json is damaged" in said[0]


def test_a_released_summary_opens_whole_and_newer_files_are_refused(tmp_path):
    stored, summary = json.loads((RELEASED / "summary.json").read_text()), read_summary(RELEASED)
    assert stored.pop("version") == 1 and {key: getattr(summary, key) for key in stored} == stored
    assert (summary.goodput, summary.time_s) == (None, {})
    for name, read in (("summary", read_summary), ("timeline", lambda folder: read_starts(folder, print))):
        (tmp_path / f"{name}.json").write_text('{"version": 9}')
        with pytest.raises(InputError, match=f"{name}.json has version 9"):
            read(tmp_path)


@pytest.mark.slow
def test_a_run_that_crashes_and_goes_on_with_padding_finds_its_folder_and_counts_both(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = [*SMALL, "model.layers=1", "data.train=synthetic", "train.pad_batch=true", "data.eval=held_out.txt"]
    Path("held_out.txt").write_text("Held out. " * 20)
    whole = train(load_config(*settings, mesh="dp=1"), "whole", quiet=True)

    def train_on(count, **options):
        monkeypatch.setattr("jaxtrain.job.xla.cpu_devices_asked_for", lambda: count)
        return train(load_config(*settings, "checkpoint.every=2"), **options)

    step, calls = StepProgram.step, iter(range(4))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr("jaxtrain.monitoring.timeline.SECONDS_BETWEEN_WRITES", 0)
        patch.setattr(StepProgram, "step", lambda *args: (next(calls), step(*args))[1])
        patch.setattr("jaxtrain.settings.checkpoint.CheckpointConfig.due", lambda self, step, last: step == 2)
        train_on(1, quiet=True)
    summary = train_on(3)
    assert column(summary.out, "loss") == pytest.approx(column(whole.out, "loss"), abs=1e-5)
    assert summary.eval["eval"] == pytest.approx(whole.eval["eval"], rel=1e-5)
    first, second = read_starts(summary.out, pytest.fail)
    assert [(it.mesh, it.from_step, it.last_step) for it in (first, second)] == [("dp=1", 0, 3), ("dp=3", 2, 6)]
    assert summary.time_s["lost_steps"] == pytest.approx(first.seconds["steps"] / 3)
    wall = second.began_at + summary.wall_time_s - first.began_at
    assert sum(summary.time_s.values()) == pytest.approx(wall, rel=0.05) and min(summary.time_s.values()) > 0
    assert summary.goodput == pytest.approx(summary.time_s["kept_steps"] / wall, rel=0.05)
    assert read_summary(summary.out) == summary
    shown = capsys.readouterr().out
    assert "in steps that were kept" in shown and "+ 1 of padding = 3 (ranks)" in shown
