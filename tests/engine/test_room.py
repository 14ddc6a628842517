"""A disk that cannot hold the checkpoints to come is refused at the start, with a setting that fits."""

import random
import re
import shutil

import pytest

from jaxtrain.checkpoints.room import Room
from jaxtrain.errors import InputError
from jaxtrain.settings.checkpoint import CheckpointConfig
from tests.engine.saved_runs import Bench, files_under


def peak_by_saving(settings, steps, deletable):
    there, most = [not each for each in reversed(deletable)], 0
    for step in steps:
        if settings.minutes or settings.due(step, step == steps[-1]):
            there.append(settings.is_milestone(step))
            most = max(most, len(there) - len(deletable))
            there = [each for each in there[: -settings.keep] if each] + there[-settings.keep :]
    return most


def test_the_peak_is_that_of_doing_every_save_and_the_advice_fits():
    draw = random.Random(0)
    for _ in range(2000):
        keys = {"every": draw.randint(1, 9), "keep": draw.randint(1, 5), "keep_every": draw.choice([0, 0, 4, 6, 7])}
        settings = CheckpointConfig(**keys, every_minutes=draw.choice([0, 0, None]))
        deletable = [draw.random() < 0.7 for _ in range(draw.choice([0, draw.randint(0, settings.keep)]))]
        room = Room(draw.randint(0, 90), 10, draw.choice([0, 15]), range(11, draw.randint(12, 60)), deletable)
        peak = peak_by_saving(settings, room.steps, deletable)
        assert room.peak(settings) == peak
        assert (room.shortage(settings) is None) == (room.shared_bytes + 10 * peak <= room.free_bytes)
        if shortage := room.shortage(settings):
            advice = settings.model_copy(update={k: int(v) for k, v in re.findall(r"\.(\w+)=(\d+)", shortage)})
            assert room.shortage(advice) is None if room.free_bytes >= room.shared_bytes + 10 else not advice.saves


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["checkpoint.every=1"], "checkpoint.keep=1"),
        ([], "checkpoint.keep=1"),  # The clock may call for saves.
        (["checkpoint.keep=1", "checkpoint.keep_every=5"], "checkpoint.keep_every=20"),
        (["checkpoint.every_minutes=0"], None),
    ],
)
def test_a_disk_with_room_for_two_checkpoints(settings, advice, tmp_path, monkeypatch):
    def start(*more):
        with Bench("train.steps=20", *settings, *more).open(tmp_path / "run") as run:
            run.check_can_save()

    Bench().save(one := tmp_path / "one", 1)
    size = sum((one / name).stat().st_size for name in files_under(one))
    disk = shutil.disk_usage(tmp_path)._replace(free=int(2.5 * size))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)
    if advice:
        with pytest.raises(InputError, match=f"has no room for the checkpoints.* {advice} would work"):
            start()
    start(*filter(None, [advice]))
