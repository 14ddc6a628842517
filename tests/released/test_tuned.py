"""Fine-tuning runs of the release at 443e65a keep their balancing and trained weights. make_tuned.py wrote them."""

import json
import shutil
from pathlib import Path

import pytest

from jaxtrain.config import load_config, read_saved_config
from jaxtrain.convert import convert
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from jaxtrain.monitoring.summary import default_folder
from tests.test_untrained_tokens import chosen
from tests.training import column

HERE = Path(__file__).parent
RUNS = json.loads((HERE / "tuned.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "tuned", tmp_path / "tuned"))


@pytest.mark.slow
@pytest.mark.parametrize("from_config", [False, True], ids=["the same command", "its own config"])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.sampled(every=4)
def test_a_run_resumes_to_the_same_losses(name, from_config):
    settings = [f"{name}/config.yaml"] if from_config else RUNS[name]["settings"].split()
    assert train(load_config(*settings, "train.steps=5"), name, quiet=True).steps_run == 3
    for key in ("loss", "grad_norm"):
        assert column(name, key) == pytest.approx(RUNS[name][key], rel=1e-5)
    kept = read_saved_config(f"{name}/config.yaml")
    assert (kept.model.balance_loss, kept.lora.tokens) == (0.01, None)


def test_a_new_run_of_the_same_command_gets_the_new_defaults():
    settings = RUNS["lora"]["settings"].split()
    assert load_config(*settings).model.balance_loss == 0.002
    assert chosen("new", *settings) == [257]


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_finds_its_folder(name):
    config = load_config(*RUNS[name]["settings"].split(), "train.steps=2")
    anywhere = config.replace(model={"init_from": "base"}, data={"train": "synthetic"})
    assert default_folder(anywhere, "data").name == RUNS[name]["default_folder"]


def test_exports_are_measured_and_completed_from_the_source_while_it_is_there():
    convert("lora", "merged", dtype="bf16")
    convert("lora", "adapter", adapter=True)
    assert Path("merged/tokenizer.model").read_text() == Path("base/tokenizer.model").read_text()
    with pytest.raises(InputError, match=r"keeps \d% of what this run changed"):
        convert("full", "rounded", dtype="bf16")
    shutil.rmtree("base")
    with pytest.raises(InputError, match=r"are unknown.*--allow-rounding"):
        convert("full", "rounded", dtype="bf16")
    convert("full", "rounded", dtype="bf16", allow_rounding=True)
