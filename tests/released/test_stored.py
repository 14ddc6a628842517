"""What release 0.1.0 stored still opens, and its runs go on as they would have. make.py wrote `stored/`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file, save_file

from jaxtrain import planner, viz
from jaxtrain.config import load_config, read_saved_config, to_yaml
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from jaxtrain.experiments import sweep
from jaxtrain.experiments.sweep_file import read_sweep
from jaxtrain.monitoring.summary import default_folder
from tests.training import column

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "stored.json").read_text())
RUNS = RELEASED["runs"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Each test works in its own copy."""
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "stored"))


def steps_of(name):
    return f"train.steps={len(RUNS[name]['losses'])}"


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_from_its_own_config_to_the_same_losses(name):
    summary = train(load_config(f"{name}/config.yaml", steps_of(name)), name, quiet=True)
    assert summary.step - summary.steps_run == RELEASED["saved_step"]
    assert column(name, "loss") == pytest.approx(RUNS[name]["losses"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_seed_gives_the_same_weights_and_rows(name):
    train(load_config(*RUNS[name]["settings"].split(), steps_of(name), mesh=RUNS[name]["mesh"]), "new", quiet=True)
    assert column("new", "loss") == pytest.approx(RUNS[name]["losses"], rel=1e-5)


@pytest.mark.slow
def test_a_branch_under_way_keeps_counting_its_phases_from_1():
    assert train(load_config("branch/config.yaml", "train.steps=6"), "branch", quiet=True).steps_run == 3
    assert column("branch", "loss") == pytest.approx(RELEASED["branch_losses"], rel=1e-5)


@pytest.mark.slow
def test_an_imported_run_knows_its_origin_from_other_weights():
    file = "huggingface/model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
    with pytest.raises(InputError, match="holds other weights"):
        train(load_config("imported/config.yaml", steps_of("imported")), "imported", quiet=True)


@pytest.mark.parametrize("name", RUNS)
def test_a_config_keeps_every_value_and_becomes_version_3(name):
    before = yaml.safe_load(Path(name, "config.yaml").read_text())
    after = yaml.safe_load(to_yaml(read_saved_config(f"{name}/config.yaml")))
    before["data"]["train"] = str(Path.cwd() / before["data"]["train"])  # make.py took the folder off.
    assert (before.pop("version"), after["version"], before.pop("mesh")) == (1, 3, after["mesh"])
    assert {section: {key: after[section][key] for key in keys} for section, keys in before.items()} == before


@pytest.mark.parametrize(("preset", "folder"), RELEASED["default_folders"].items())
def test_the_same_command_finds_its_run_folder(preset, folder):
    assert default_folder(load_config(f"model.preset={preset}", "data.train=synthetic"), "data").name == folder


def test_a_summary_says_that_its_run_has_ended():
    config = load_config("data.train=synthetic")
    folder = default_folder(config, "data")
    shutil.copytree("dense", folder)
    assert default_folder(config, "data").name == f"{folder.name}-2"


def test_a_profile_keeps_every_value():
    planner.save_cluster(planner.load_cluster("profile.yaml"), "again.yaml")
    before, after = (yaml.safe_load(Path(name).read_text()) for name in ("profile.yaml", "again.yaml"))
    assert (before.pop("version"), after["version"]) == (1, 3)
    for key, value in before.items():
        assert value.items() <= after[key].items() if isinstance(value, dict) else value == after[key]


def test_trials_keep_their_folders():
    assert {trial.name: trial.key for trial in read_sweep("presets.yaml")[1]} == RELEASED["trials"]


def test_a_finished_sweep_runs_nothing_again_and_keeps_its_results():
    def results():
        return list(csv.DictReader(Path("sweep/results.csv").read_text().splitlines()))

    before, said = results(), []
    sweep("sweep.yaml", "sweep", platform="cpu", dry_run=True, notify=said.append)
    assert said == ["Of 2 trials: 2 done, 0 to run."]
    assert [{key: new[key] for key in old} for old, new in zip(before, results(), strict=True)] == before


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["dense", "sweep"])
def test_a_report_reads_them(folder):
    viz.report(folder).save("report.html")
    assert "loss" in Path("report.html").read_text()
