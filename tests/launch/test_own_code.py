"""Two processes with a user's optimizer and callbacks. Run as a module, this is one of them."""

import contextlib
import json
import sys

import optax
import pytest

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from tests.engine.saved_runs import saved_steps
from tests.launch import jobs
from tests.training import SMALL, column, rows_of


def run(out, mesh, *callbacks):
    config = load_config(*SMALL, "model.layers=1", "checkpoint.every=100", mesh=mesh)
    adafactor = lambda lr: optax.adafactor(100 * lr, min_dim_size_to_factor=4)  # noqa: E731
    return train(config, out, quiet=True, optimizer=adafactor, callbacks=callbacks)


def sample(row, model):
    if row["step"] == 2:
        model.log(texts=model.generate(["def ", "import", "x"], max_tokens=6, temperature=1))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_callback_stops_or_fails_every_process_at_its_step_and_one_process_resumes(tmp_path):
    out, port = tmp_path / "job", jobs.free_port()
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "tests.launch.test_own_code", out]
        workers = [stack.enter_context(jobs.started(command, jobs.place(rank, 2, port))) for rank in range(2)]
        ends = [jobs.finish(worker) for worker in workers]
    assert [end.returncode for end in ends] == [0, 0], "\n".join(end.stderr for end in ends)
    assert [json.loads(end.stdout.splitlines()[-1]) for end in ends] == [
        [[1, 2], "stopped", 2, "ZeroDivisionError"],
        [[], "stopped", 2, "RuntimeError"],
    ]
    assert saved_steps(out) == [2, 4]
    assert run(out, "dp=1").steps_run == 2
    assert column(out, "loss") == pytest.approx(column(run(tmp_path / "alone", "dp=1", sample).out, "loss"), abs=1e-5)
    assert rows_of(out)[1]["texts"] == rows_of(tmp_path / "alone")[1]["texts"]


if __name__ == "__main__":
    seen = []
    summary = run(sys.argv[1], "dp=2", sample, lambda row: seen.append(row["step"]), lambda row: row["step"] == 2)
    try:
        run(sys.argv[1], "dp=2", lambda row: 1 / (row["step"] - 4))
    except Exception as error:
        print(json.dumps([seen, summary.status, summary.step, type(error).__name__]))
