import io
import itertools
import json
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxtrain.config import load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.monitoring import console, metrics, summary
from jaxtrain.monitoring.dashboards import TensorBoard, check_wandb
from jaxtrain.monitoring.metrics import MetricsFile
from tests.engine.saved_runs import rows
from tests.training import column, rows_of

ROW = {"step": 50, "loss": 2.5, "tokens_per_s": 12345.6, "step_time_s": 2.0, "mfu": 0.412}


def write(folder, resumed_step, rows):
    file = MetricsFile(folder / "metrics.jsonl", resumed_step)
    for row in rows:
        file.write(row)
    file.close()


def test_a_log_cut_at_any_byte_after_the_checkpoint_resumes_to_the_same_log(tmp_path):
    rows = [{"step": step, "loss": 1 / step} for step in range(1, 5)]
    write(tmp_path, 0, rows)
    whole = (tmp_path / "metrics.jsonl").read_bytes()
    for end in range(whole.index(b'{"step": 3') - 1, len(whole) + 1):
        (tmp_path / "metrics.jsonl").write_bytes(whole[:end])
        write(tmp_path, 2, rows[2:])
        assert (tmp_path / "metrics.jsonl").read_bytes() == whole


def resumed(folder, lines, step):
    (folder / "metrics.jsonl").write_text("".join(lines))
    file = MetricsFile(folder / "metrics.jsonl", step, 64 * step)
    file.close()
    return (folder / "metrics.jsonl").read_text().splitlines(keepends=True), file.damage


@pytest.mark.parametrize("every", [1, 5])
def test_any_changed_digit_of_a_step_costs_that_row_alone(every, tmp_path):
    whole = rows(*range(every, 13 * every, every)).splitlines(keepends=True)
    kept = tmp_path / "metrics.jsonl.damaged"
    for number, line in enumerate(whole[:-2]):
        for at, digit in itertools.product(range(9, line.index(",")), "0123456789"):
            if (changed := line[:at] + digit + line[at + 1 :]) == line:
                continue
            lines = [*whole[:number], changed, *whole[number + 1 :]]
            left, damage = resumed(tmp_path, lines, 10 * every)
            if damage:
                assert left == whole[:number] + whole[number + 1 : 10] and f"at line {number + 1}," in damage
                assert kept.read_text() == changed
                kept.unlink()
            else:  # Between its neighbours, it could be true.
                assert left == lines[:10] and abs(json.loads(changed)["step"] - every * (number + 1)) < every


def test_other_damage_costs_no_good_row(tmp_path):
    whole = rows(*range(1, 9)).splitlines(keepends=True)
    noted, repeated, late = [*whole[:2], "lr changed here\n", *whole[2:]], whole[:4] + whole[1:], whole + whole[2:3]
    for lines in (noted, repeated, late, [*whole[:5], "\0" * 99 + "}\n", *whole[5:]]):
        left, damage = resumed(tmp_path, lines, 6)
        assert left == whole[:6] and "is damaged at line" in damage
    assert resumed(tmp_path, whole, 6) == (whole[:6], None)


def test_a_later_row_for_the_same_step_replaces_it(tmp_path):
    write(tmp_path, 0, [{"step": 1, "x": 1}, {"step": 2, "x": "a long first value"}])
    write(tmp_path, 2, [{"step": 2, "x": 2}, {"step": 3, "x": 3}])
    assert column(tmp_path, "x") == [1, 2, 3]


def test_values_stay_exact_and_valid_json(tmp_path):
    write(tmp_path, 0, [{"step": 1, "tokens": 2**53 + 1, "loss": math.nan, "load": [[math.inf, 0.5]]}])
    assert rows_of(tmp_path) == [{"step": 1, "tokens": 2**53 + 1, "loss": None, "load": [[None, 0.5]]}]


def test_the_peak_follows_the_gpu_and_the_precision():
    def peak(kind, precision):
        config = resolve(load_config(f"train.precision={precision}", mesh="dp=4"))
        return metrics.job_peak_flops(config, SimpleNamespace(platform="gpu", device_kind=kind))

    assert peak("NVIDIA H100 80GB HBM3", "bf16") == 4 * 989e12
    assert peak("NVIDIA H100 80GB HBM3", "fp8") == 4 * 1979e12
    assert peak("NVIDIA A100-SXM4-80GB", "fp8") is peak("Unheard Of", "bf16") is None


def test_tensorboard_reads_the_events(tmp_path):
    for first, steps in ((1, (1, 2, 3)), (3, (3, 2**40))):
        events = TensorBoard(tmp_path, first - 1)
        for step in steps:
            events.write({"step": step, "loss": first + 0.5, "eval/" + "é" * 100: 1e300})
        events.close(failed=False)
    read = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in read.Scalars("loss")] == [(1, 1.5), (2, 1.5), (3, 3.5), (2**40, 3.5)]
    assert read.Scalars("eval/" + "é" * 100)[0].value == pytest.approx(3.4e38, rel=0.01)


def test_a_full_disk_names_the_file(tmp_path):
    log, events = MetricsFile(tmp_path / "metrics.jsonl", 0), TensorBoard(tmp_path, 0)
    with Path("/dev/full").open("wb") as full:
        for file in (log._file, events._events._writer):
            os.dup2(full.fileno(), file.fileno())
    for writer, name in ((log, "metrics.jsonl"), (events, r"tensorboard/events\S+")):
        with pytest.raises(OSError, match=f"{name} cannot be written: No space left on device. Make room"):
            writer.write(ROW)
    log.close()
    events.close(failed=True)


def test_wandb_without_a_login_is_refused_early(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setattr(os, "environ", {"NETRC": str(tmp_path / "none"), "HOME": str(tmp_path)})
    with pytest.raises(InputError, match="WANDB_MODE=offline"):
        check_wandb(load_config("train.wandb_project=tests"))


def test_a_default_folder_belongs_to_one_unfinished_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = summary.default_folder(load_config(), "data")
    assert summary.default_folder(load_config("train.seed=1"), "data") != folder
    assert summary.default_folder(load_config(), "other data") != folder
    folder.mkdir(parents=True)
    for status, expected in (
        ("stopped", folder.name),
        ("finished", f"{folder.name}-2"),
        ("diverged", f"{folder.name}-2"),
    ):
        (folder / "summary.json").write_text(json.dumps({"status": status}))
        assert summary.default_folder(load_config("cluster.startup_timeout_s=9"), "data").name == expected


@pytest.mark.parametrize("terminal", [False, True])
def test_a_bar_on_a_terminal_and_plain_lines_elsewhere(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "100"})
    monkeypatch.setattr(sys, "stdout", screen)
    display = console.Display()
    display.begin(49, 100)
    display.step(ROW)
    display.say("[/red] :smile: is a file")
    display.end()
    assert "loss 2.5000  12,346 tokens/s  MFU 41.2%  1:40 left" in screen.getvalue()
    assert "[/red] :smile: is a file" in screen.getvalue()
    assert ("━" in screen.getvalue()) == ("\x1b" in screen.getvalue()) == terminal


def test_a_closed_pipe_does_not_end_the_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        console.Display().say("Nobody reads this.")
        assert os.write(writer, b"Nor this.") == 9
