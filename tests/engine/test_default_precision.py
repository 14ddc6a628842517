"""On GPUs, and in what predicts them, an imported model trains in bf16 unless told otherwise."""

import json

import pytest

from jaxtrain import explain, plan
from jaxtrain.config import load_config, resolve
from jaxtrain.engine import devices, explanation
from jaxtrain.engine.loop import train
from jaxtrain.engine.running.settling import settle
from jaxtrain.huggingface.architectures import config_json
from jaxtrain.monitoring.summary import elastic_folder
from jaxtrain.planner.candidates import held_fixed
from tests.engine.saved_runs import RELEASED, Bench

IMPORTED = (f"model.init_from={RELEASED}/huggingface", "data.train=synthetic", "data.seq_len=16")


def settled(platform, *settings, out=None):
    given = load_config(*settings)
    return settle(given, resolve(given.for_platform(platform)), out, elastic_folder, print)


@pytest.mark.parametrize(
    ("platform", "settings", "precision"),
    [
        ("gpu", IMPORTED, "bf16"),
        ("gpu", (*IMPORTED, "lora.rank=2"), "bf16"),
        ("gpu", (*IMPORTED, "train.precision=fp32"), "fp32"),
        ("cpu", IMPORTED, "fp32"),
        ("gpu", ("data.train=synthetic",), "fp32"),
    ],
)
def test_a_new_run(tmp_path, platform, settings, precision):
    run = settled(platform, *settings, out=tmp_path)
    assert run.given.train.precision == run.config.train.precision == precision
    assert not held_fixed(run.given)


@pytest.mark.parametrize(("saved", "platform"), [("fp32", "gpu"), ("bf16", "cpu")])
def test_a_run_under_way_keeps_its_folder_and_its_precision(tmp_path, monkeypatch, saved, platform):
    monkeypatch.chdir(tmp_path)
    folder = settled("cpu", *IMPORTED).folder
    bench = Bench(*IMPORTED, f"train.precision={saved}", shape=())
    with bench.open(folder) as run:
        run.save(run.restore()[0], bench.progress(1))
    again = settled(platform, *IMPORTED)
    assert (again.folder, again.config.train.precision) == (folder, saved)
    assert not held_fixed(again.given)


def test_plan_is_for_bf16(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config_json(load_config("model.preset=llama3-1b").model, 4096)))

    def best(*settings):
        assert plan.main([f"model.init_from={tmp_path}", "--gpus", "1", "--top", "1", "--json", *settings]) == 0
        return json.loads(capsys.readouterr().out)["layouts"][0]["step_time_s"]

    assert best() == best("train.precision=bf16") < best("train.precision=fp32")


def test_explain_is_for_bf16_with_a_target(monkeypatch, capsys):
    monkeypatch.setattr(explanation, "explain", lambda config, target: config.train.precision)
    assert explain.main(IMPORTED) == explain.main([*IMPORTED, "--target", "h100"]) == 0
    assert capsys.readouterr().out.split() == ["fp32", "bf16"]


def test_train_plans_its_devices_for_bf16(monkeypatch):
    def start(config, platform, *rest):
        raise SystemExit(f"{platform} {config.train.precision}")

    monkeypatch.setattr(devices, "start", start)
    with pytest.raises(SystemExit, match="gpu bf16"):
        train(load_config(*IMPORTED), platform="gpu")
