import json
import math
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxtrain.checkpoints.folders import list_checkpoints, step_of
from jaxtrain.config import load_config, read_saved_config
from jaxtrain.engine.loop import train
from jaxtrain.engine.running import step_loop
from jaxtrain.parallel.traced import flops
from jaxtrain.step.program import StepProgram
from jaxtrain.train import main
from tests.training import EXPERTS, SMALL, column, rows_of, write_text

slow = pytest.mark.slow
REPEATABLE = ("step", "loss", "grad_norm", "lr", "tokens", "eval/eval/loss")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    text = write_text(tmp_path_factory.mktemp("text") / "squares.jsonl")
    return [*SMALL, f"data.train={text}"]


@pytest.fixture(scope="module")
def evaluating(settings, tmp_path_factory):
    held_out = write_text(tmp_path_factory.mktemp("text") / "more.jsonl", first=50)
    return [*settings, f"data.eval={held_out}", "train.eval_every=4"]


@pytest.fixture(scope="module")
def unbroken(evaluating, tmp_path_factory):
    return train(load_config(*evaluating), tmp_path_factory.mktemp("unbroken"), quiet=True)


def repeatable(folder):
    return [{key: row.get(key) for key in REPEATABLE} for row in rows_of(folder)]


def saved_steps(folder):
    return [step_of(checkpoint) for checkpoint in list_checkpoints(folder)]


def on_call(monkeypatch, owner, name, number, action):
    """Runs `action` before the function's `number`-th call."""
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapped(*args, **kwargs):
        if next(calls) == number:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapped)


@slow
def test_a_run_folder_holds_what_the_interface_names(unbroken):
    rows = rows_of(unbroken.out)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert [row["lr"] for row in rows] == pytest.approx([1.5e-3] + [3e-3] * 5)
    assert rows[0]["loss"] == pytest.approx(math.log(257), abs=0.1) and rows[-1]["loss"] < rows[0]["loss"]
    assert [row["step"] for row in rows if "eval/eval/loss" in row] == [4, 6]
    for before, row in zip([{"tokens": 0}, *rows], rows, strict=False):
        assert row["tokens_per_s"] * row["step_time_s"] == pytest.approx(row["tokens"] - before["tokens"])
        assert row["grad_norm"] > 0 and row["mfu"] is None and row["hfu"] is None
    assert read_saved_config(unbroken.out / "config.yaml").mesh.devices == 1
    summary = json.loads((unbroken.out / "summary.json").read_text())
    assert (summary["status"], summary["loss"]) == ("finished", rows[-1]["loss"])
    assert summary["eval"]["eval"]["loss"] == rows[-1]["eval/eval/loss"]


@slow
def test_a_crashed_run_logs_each_step_once(evaluating, unbroken, tmp_path, monkeypatch, capsys):
    out = tmp_path / "a [bold]run"
    arguments = [*evaluating, "checkpoint.every=2", "--out", str(out)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        on_call(patch, StepProgram, "evaluate", 1, lambda: 1 / 0)
        main(arguments)
    assert (column(out, "step"), saved_steps(out)) == ([1, 2, 3], [2])
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')

    assert main(arguments) == 0
    assert repeatable(out) == repeatable(unbroken.out)
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == list(enumerate(column(out, "loss"), 1))
    shown = capsys.readouterr().out
    assert "trained and logged again" in shown and f"{out} (checkpoint at step 6)" in shown and "\x1b" not in shown

    before = [(out / name).read_bytes() for name in ("metrics.jsonl", "summary.json")]
    assert main(arguments) == 0
    assert "already, at step 6 of 6" in capsys.readouterr().out
    assert [(out / name).read_bytes() for name in ("metrics.jsonl", "summary.json")] == before


@slow
def test_signals_during_compilation_steps_and_evaluation(evaluating, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments, handler = [*evaluating, "checkpoint.every=100"], signal.getsignal(signal.SIGTERM)
    for method, call, number, status, saved in [
        ("compile_step", 1, signal.SIGTERM, 143, []),
        ("step", 2, signal.SIGINT, 130, [2]),
        ("evaluate", 1, signal.SIGUSR1, 143, [4, 2]),
    ]:
        with monkeypatch.context() as patch:
            on_call(patch, StepProgram, method, call, lambda number=number: os.kill(os.getpid(), number))
            assert main(arguments) == status
        (out,) = (tmp_path / "runs").iterdir()
        assert saved_steps(out) == saved
    assert "eval/eval/loss" not in rows_of(out)[-1]
    assert main(arguments) == 0
    assert repeatable(out) == repeatable(unbroken.out)
    assert signal.getsignal(signal.SIGTERM) == handler


@slow
def test_ramp_sparse_log_profile_and_utilisation(tmp_path):
    ramp = "data.phases=[{step: 4, global_batch: 16}]"
    extras = ["train.log_every=4", "train.profile_steps=2-3", "train.peak_tflops=2", "train.recompute=full"]
    config = load_config(*SMALL, "data.train=synthetic", ramp, *extras, mesh="dp=2")
    summary = train(config, tmp_path, quiet=True)
    assert column(tmp_path, "step") == [4, 6]
    assert column(tmp_path, "tokens") == [16 * (3 * 8 + 16), 16 * (3 * 8 + 3 * 16)]
    # Per token: 6 × (4 layers × 7 matrices of 16 × 16, and the head), and 12 × layers × hidden × 8.5 keys.
    by_hand = 6 * (4 * 7 * 16 * 16 + 257 * 16) + 12 * 4 * 16 * 8.5
    for row in rows_of(tmp_path):
        assert row["mfu"] == pytest.approx(row["tokens_per_s"] * by_hand / 4e12)
        assert row["hfu"] == pytest.approx(
            row["tokens_per_s"] * flops.hardware_flops_per_token(config.model, 8.5, "full") / 4e12
        )
    assert 0 < summary.mfu < summary.hfu
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1


@slow
def test_the_next_step_starts_before_a_step_is_read(settings, tmp_path, monkeypatch):
    launched, read, step = threading.Semaphore(0), step_loop._read, StepProgram.step
    ahead = []

    def counted_step(*args):
        launched.release()
        return step(*args)

    def late_read(*args):
        if not ahead:
            launched.acquire()
        if len(ahead) < 5:
            ahead.append(launched.acquire(timeout=30))
        return read(*args)

    monkeypatch.setattr(StepProgram, "step", counted_step)
    monkeypatch.setattr(step_loop, "_read", late_read)
    on_call(monkeypatch, StepProgram, "place_batch", 6, lambda: time.sleep(1))
    summary = train(load_config(*settings), tmp_path, quiet=True)
    assert ahead == [True] * 5
    assert summary.data_wait_fraction > 0 and summary.data_wait_fraction == pytest.approx(
        sum(column(tmp_path, "data_wait_s")) / sum(column(tmp_path, "step_time_s"))
    )


@slow
def test_experts_and_an_empty_step_are_logged(tmp_path, capsys):
    labelled, unlabelled = {"input_ids": [1, 2, 3, 4]}, {"input_ids": [1, 2, 3, 4], "labels": [-100] * 4}
    data = tmp_path / "ids.jsonl"
    data.write_text("\n".join(map(json.dumps, [labelled] * 8 + [unlabelled] * 8 + [labelled] * 8)))
    arguments = [f"data.train={data}", "data.shuffle=false", "data.packing=false", "train.steps=3", "train.log_every=9"]
    assert main([*SMALL, *EXPERTS, *arguments, "train.max_skipped_steps=1", "--out", str(tmp_path / "run")]) == 0
    empty, last = rows_of(tmp_path / "run")
    assert (empty["step"], empty["skipped"], last["step"]) == (2, "no labelled token", 3) and "skipped" not in last
    assert empty["loss"] is None
    assert "step 2 changed nothing: no labelled token" in capsys.readouterr().out
    assert [sum(layer) for layer in last["expert_load"]] == pytest.approx([1] * 4, abs=1e-5)
    assert last["expert_imbalance"] == pytest.approx(4 * max(map(max, last["expert_load"])), abs=1e-5)
    assert last["balance_loss"] > 0


@slow
def test_a_run_of_non_finite_gradients_stops_with_the_good_checkpoint(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(step_loop, "learning_rate", lambda optimizer, step, total: 1e19 if step == 3 else 1e-3)
    limits = ["checkpoint.every=2", "checkpoint.keep=1", "train.max_skipped_steps=3", "train.steps=20"]
    assert main([*settings, *limits, "--out", str(tmp_path)]) == 3
    rows = rows_of(tmp_path)
    assert [row.get("skipped") for row in rows] == [None] * 3 + ["non-finite gradient"] * 3
    assert rows[-1]["grad_norm"] is None
    assert saved_steps(tmp_path) == [2]
    assert "3 steps in a row" in capsys.readouterr().err


@slow
def test_one_non_finite_gradient_only_delays_a_save(settings, tmp_path, monkeypatch):
    step, calls = StepProgram.step, iter(range(1, 7))

    def fail_the_fourth(*args):
        state, metrics = step(*args)
        return state, metrics | ({"applied": False, "grad_norm": math.inf} if next(calls) == 4 else {})

    monkeypatch.setattr(StepProgram, "step", fail_the_fourth)
    summary = train(load_config(*settings, "checkpoint.every=2", "train.max_skipped_steps=2"), tmp_path, quiet=True)
    assert (summary.status, summary.non_finite_steps, saved_steps(tmp_path)) == ("finished", 1, [6, 5, 2])


@slow
def test_wandb_offline(settings, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # The client's survey of the machine is not under test.
    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True))
    try:
        assert main([*settings, "train.wandb_project=tests", "--out", str(tmp_path / "run")]) == 0
    finally:
        wandb.teardown()
    (log,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    content, offset, logged, axes = log.read_bytes(), 7, [], []
    assert len(content) < 32768  # One block: a 7-byte header, then records with 7-byte headers of their own.
    while offset < len(content):
        end = offset + 7 + int.from_bytes(content[offset + 4 : offset + 6], "little")
        record, offset = Record.FromString(content[offset + 7 : end]), end
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        logged += [(row["step"], row["loss"])] if row else []
        axes += [record.metric.step_metric] if record.metric.glob_name == "*" else []
    assert logged == list(enumerate(column(tmp_path / "run", "loss"), 1)) and axes == ["step"]
    assert log.stem == "run-" + (tmp_path / "run/wandb/run_id").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.stpes=3"], "train.steps"),
        (["--mesh", "dp8"], "dp=8,tp=8"),
        (["--mesh", "tp=3"], "tp=2 would work"),
        (["--mesh", "dp=3"], "train.global_batch=9 would work"),
        (["--mesh", "dp=100000", "train.global_batch=100000"], "simulates at most"),
        (["missing.yaml"], "missing.yaml"),
        (["data.train=missing.txt"], "missing.txt"),
        (["data.eval=missing.txt"], "missing.txt"),
        (["train.eval_every=2"], "Set data.eval"),
        (["train.profile_steps=5-9"], "train.profile_steps=4-6 would work"),
        (["checkpoint.load=missing"], "missing"),
        (["train.wandb_project=a/b"], "train.wandb_project"),
        (["--out", ""], "--out is empty"),
        (["--processes", "2", "--rank", "2", "--coordinator", "127.0.0.1:1"], "from 0 to 1"),
        (["--coordinator", "127.0.0.1:1"], "--processes"),
    ],
)
def test_bad_input_exits_2_before_compiling_and_leaves_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for method in ("compile_step", "init_state"):
        monkeypatch.setattr(StepProgram, method, lambda *args: pytest.fail("compiled"))
    assert main([*SMALL, "data.train=synthetic", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_is_explained(tmp_path, monkeypatch, capsys):
    def exhaust(*args):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 80 GiB.\nBuffers: ...")

    for method in ("compile_step", "init_state"):
        monkeypatch.setattr(StepProgram, method, exhaust)
    assert main([*SMALL, "data.train=synthetic", "--out", str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert "out of memory" in error and "80 GiB" in error and "train.micro_batch" in error


@slow
def test_bad_settings_are_reported_before_jax_starts():
    code = (
        "from jaxtrain.job import xla; from jaxtrain.train import main;"
        "print(main(['--mesh', 'tp=3']), main(['data.train=missing.txt']), xla.has_started())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2 2 False\n"
