"""What the release at 443e65a stored still opens, and its runs go on as they would have. make_later.py wrote it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from jaxtrain import planner
from jaxtrain.checkpoints.arrays import open_array, open_stored
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.checkpoints.manifest import encode_manifest
from jaxtrain.config import load_config
from jaxtrain.data import open_training_data, prepare
from jaxtrain.engine.loop import train
from jaxtrain.experiments import sweep
from jaxtrain.generate import generate
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.monitoring.summary import default_folder, read_summary
from tests.training import column

HERE = Path(__file__).parent
RUNS = json.loads((HERE / "later.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "later", tmp_path / "later"))


def assert_resumes(name, *settings, mesh="dp=1"):
    assert train(load_config(*settings, "train.steps=5", mesh=mesh), name, quiet=True).steps_run == 3
    for key in ("loss", "grad_norm"):
        assert column(name, key) == pytest.approx(RUNS[name][key], rel=1e-5)
    saved = find_checkpoint(name, notify=print).manifest["arrays"]
    assert any("layers_2" in key for key in saved) == (name == "first_runs_only")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes_to_the_same_losses(name):
    assert_resumes(name, *RUNS[name]["settings"].split())


@pytest.mark.slow
@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", RUNS)
def test_its_own_config_resumes_to_the_same_losses_in_a_pipeline(name):
    assert_resumes(name, f"{name}/config.yaml", mesh="pp=2")


@pytest.mark.slow
@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_generates_the_same_tokens(name):
    assert generate(name, "3 times", temperature=0, max_tokens=6)["ids"] == RUNS[name]["greedy_ids"]


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_finds_its_folder_and_summary(name):
    config = load_config(*RUNS[name]["settings"].split(), "train.steps=2")
    anywhere = config.replace(model={"init_from": config.model.init_from and "base"}, data={"train": "synthetic"})
    assert default_folder(anywhere, "data").name == RUNS[name]["default_folder"]
    assert read_summary(name).step == 2


@pytest.mark.slow
def test_the_runs_of_a_kind_are_joined_in_order_for_weights_moments_and_routing_biases():
    checkpoint = find_checkpoint("interleaved", notify=print)
    for key in ("weights.{}.mlp.experts.up", "optimizer.0.nu.{}.mlp.router", "weights.{}.mlp.balance_bias"):
        stored = open_stored(checkpoint.part("state"), [key.format(group) for group in ("layers", "layers_2")])
        expected = np.concatenate([each.result().read().result() for each in stored])
        assert len(expected) == 3 and expected[2].any()
        np.testing.assert_array_equal(open_array(checkpoint, key.format("layers"))((slice(1, 3),)), expected[1:])


def test_a_moved_base_is_known_by_its_weights():
    shutil.move("base", "moved")
    origin = find_checkpoint("interleaved_lora", notify=print).manifest["origin"]
    assert StoredModel(load_config("model.init_from=moved").model).fingerprint() == origin["fingerprint"]


def test_runs_stay_apart_for_a_pattern_that_names_one_and_for_an_own_optimizer():
    for pattern, expected in (("dense_2", True), ("dense", False)):
        assert load_config("model.init_from=base", f"train.freeze={pattern}").model.separate_runs == expected
    (path,) = Path("interleaved").rglob("manifest.json")
    manifest = {key: value for key, value in json.loads(path.read_text()).items() if key != "crc32"}
    path.write_bytes(encode_manifest(manifest | {"own_code": {"optimizer": "lamb"}}))
    assert find_checkpoint("interleaved", notify=print).config.model.separate_runs


@pytest.mark.slow
@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", ["first_runs_only", "interleaved"])
def test_the_same_command_branches_from_it(name):
    train(load_config(*RUNS[name]["settings"].split(), f"checkpoint.load={name}", "train.steps=1", mesh="dp=1"), "new")
    assert column("new", "loss") == pytest.approx(RUNS[name]["loss"][2:3], rel=1e-5)


def test_a_store_gives_the_rows_of_a_new_one():
    prepare(["text.jsonl"], "new")
    old, new = (open_training_data(load_config(f"data.train={it}", "data.seq_len=16")) for it in ("store", "new"))
    (count, read_old), (_, read_new) = old.all_rows(), new.all_rows()
    assert count == 17  # Its 270 tokens.
    assert read_old(0, count)["inputs"].tolist() == read_new(0, count)["inputs"].tolist()


def test_a_profile_keeps_every_value():
    planner.save_cluster(planner.load_cluster("profile.yaml"), "again.yaml")
    before, after = (yaml.safe_load(Path(name).read_text()) for name in ("profile.yaml", "again.yaml"))
    assert before.pop("version") == 2 and before["kernels"]["matmul_tflops"] == 600
    for key, value in before.items():
        assert value.items() <= after[key].items() if isinstance(value, dict) else value == after[key]


def test_a_finished_sweep_runs_nothing_again_and_keeps_its_results():
    (before,), said = csv.DictReader(Path("sweep/results.csv").read_text().splitlines()), []
    sweep("sweep.yaml", "sweep", platform="cpu", dry_run=True, notify=said.append)
    (after,) = csv.DictReader(Path("sweep/results.csv").read_text().splitlines())
    assert before.items() <= after.items() and "1 done, 0 to run" in said[0]
