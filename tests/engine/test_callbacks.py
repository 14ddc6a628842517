"""Callbacks see the logged rows, and stop a run at the very step."""

import numpy as np
import optax
import pytest

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.engine.running.callbacks import Callbacks
from jaxtrain.errors import InputError
from jaxtrain.job.team import ALONE
from tests.engine.saved_runs import saved_steps
from tests.training import SMALL, column, rows_of


@pytest.mark.slow
def test_a_run_that_callbacks_stop_and_fail_is_saved_there_and_resumes_to_the_same_losses(tmp_path, capsys):
    config, out, seen = load_config(*SMALL, "model.layers=1", "checkpoint.every=100"), tmp_path / "stopped", []

    def run(out, *callbacks):
        return train(config, out, optimizer=optax.lion, callbacks=callbacks)

    summary = run(out, lambda row: row["step"] == 2, dict.clear, seen.append)
    assert (summary.status, summary.step, summary.saved_step, summary.signal) == ("stopped", 2, 2, None)
    assert "by a callback at step 2 of 6" in capsys.readouterr().out
    with pytest.raises(ZeroDivisionError):
        run(out, seen.append, lambda row: 1 / (row["step"] - 4))
    assert saved_steps(out) == [2, 4]
    assert run(out, seen.append, lambda row: row["step"] == 6).status == "finished"
    assert seen == rows_of(out)
    run(tmp_path / "unbroken")
    assert column(out, "loss") == column(tmp_path / "unbroken", "loss")


@pytest.mark.parametrize(("answer", "stops"), [(True, True), (np.True_, True), (False, False), (17, False)])
def test_only_a_boolean_stops(answer, stops):
    callbacks = Callbacks([lambda row: answer], ALONE, None, 257)
    callbacks.call({"step": 1}, None)
    assert callbacks.stop is stops


@pytest.mark.parametrize("callbacks", [print, [None], "print"])
def test_what_is_no_list_of_functions_is_refused(callbacks, tmp_path):
    with pytest.raises(InputError, match="callbacks must be a list"):
        train(load_config(*SMALL), tmp_path, callbacks=callbacks)
