"""Objectives from outside the package, in runs and in the other commands."""

import numpy as np
import pytest

from jaxtrain.config import load_config, resolve
from jaxtrain.convert import convert
from jaxtrain.engine.explanation import explain
from jaxtrain.engine.loop import train
from jaxtrain.engine.verification import verify
from jaxtrain.errors import InputError
from jaxtrain.evaluate import evaluate
from jaxtrain.generate import generate
from jaxtrain.objectives import Column, Objective, register, registry
from tests.objectives.own import TILTED
from tests.training import column, write_text


@pytest.fixture
def settings(tmp_path):
    sizes = "model.layers=1 model.hidden=32 model.mlp=32 data.seq_len=32 train.global_batch=4"
    rate = "optimizer.schedule=constant optimizer.warmup_steps=0 optimizer.lr=0.01"
    return [f"data.train={write_text(tmp_path / 'a.jsonl')}", "mesh=dp=1", *sizes.split(), *rate.split()]


@pytest.mark.slow
def test_the_example_resumes_on_another_mesh_and_its_checkpoint_opens_without_it(tmp_path, settings, monkeypatch):
    def run(name, *more):
        config = load_config(*settings, *TILTED.split(), "data.holdout=0.2", *more)
        return train(config, tmp_path / name, quiet=True)

    run("whole", "train.steps=4")
    run("parts", "train.steps=2")
    held_out = run("parts", "train.steps=4", "mesh=dp=2,cp=2").eval["holdout"]["loss"]
    for key in ("loss", "objective", "mean_weight"):
        assert column(tmp_path / "parts", key) == pytest.approx(column(tmp_path / "whole", key), rel=1e-4)

    monkeypatch.delitem(registry._users, "tilted")
    assert evaluate(tmp_path / "parts", mesh="dp=1")["loss"] == pytest.approx(held_out, abs=1e-5)
    assert generate(tmp_path / "parts", "3 times", max_tokens=2)["text"]
    assert convert(tmp_path / "parts", tmp_path / "exported") == 4


@pytest.mark.slow
def test_the_example_with_adapters_is_verified_and_explained(settings):
    config = resolve(load_config(*settings, *TILTED.split(), "lora.rank=2", mesh="tp=2"))
    assert verify(config).ok
    plain = resolve(load_config(*settings, "lora.rank=2", mesh="tp=2"))
    assert explain(config).counts.flops > 1.3 * explain(plain).counts.flops


class Drift(Objective):
    """As in GRPO: it scores with the first weights once, and with the live ones on the host before each step."""

    name = "next_token"
    columns = {"first": Column(), "live": Column()}
    forwards, forwards_before, on_policy = 2, 1, True

    def begin(self, read, model):
        (self.first,) = model.keep(["first"], lambda: [np.concatenate(list(model.score(read)))])

    def prepare(self, read, model):
        live = np.concatenate(list(model.score(read)))
        return lambda a, b: {**(rows := read(a, b)), "first": self.first[rows["row_ids"]], "live": live[a:b]}

    def weigh(self, row, score, total):
        labels = total(row["targets"] >= 0)
        return np.ones(32), {name: -total(row[name]) / labels for name in self.columns}


@pytest.mark.slow
def test_the_host_scores_with_the_first_weights_and_with_the_live_ones(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(registry, "_users", {})
    register(Drift)
    for steps in (2, 3):
        train(load_config(*settings, f"train.steps={steps}"), tmp_path / "run", quiet=True)
    loss, first, live = (column(tmp_path / "run", key) for key in ("loss", "first", "live"))
    assert live == pytest.approx(loss, abs=1e-5) and first[0] == pytest.approx(loss[0], abs=1e-5)
    assert first[2] == pytest.approx(first[0], abs=0.05) and loss[2] < first[2] - 0.2
    registry._users.clear()
    with pytest.raises(InputError, match=r"needs --import test_runs\.py"):
        train(load_config(*settings, "train.steps=4"), tmp_path / "run", quiet=True)
