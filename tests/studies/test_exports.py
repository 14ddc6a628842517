"""What `convert` makes of running averages, means of checkpoints and muP."""

import numpy as np
import pytest
import torch

from jaxtrain import convert
from jaxtrain.checkpoints.arrays import open_weight
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.families.registry import blueprint_of
from tests import reference_model
from tests.huggingface_models import load_model
from tests.training import SMALL

pytestmark = pytest.mark.slow
SETTINGS = *SMALL, "model.layers=1", "optimizer.lr=0.03", "checkpoint.every=1", "checkpoint.keep=9"
SETTINGS += ("model.tied=true", "model.mup_base_hidden=4", "model.vocab=259")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It starts to average at step 2, leaves step 4 out, and changes its layout there."""
    out = tmp_path_factory.mktemp("averaged")
    train(load_config(*SETTINGS, "train.steps=1", "optimizer.ema=0"), out, quiet=True)
    for mesh, steps in (("dp=1", 3), ("dp=2,tp=2", 5)):
        more = f"train.steps={steps}", "optimizer.ema=0.75", "data.skip_steps=4"
        train(load_config(*SETTINGS, *more, mesh=mesh), out, quiet=True)
    return out


def assert_holds(folder, run, shares):
    """The export's logits are those of the steps' weights in these shares."""
    checkpoints, ids = [find_checkpoint(run, step, notify=print) for step in shares], torch.arange(12)[None] * 7
    model = checkpoints[0].config.model
    weights = {
        name: np.average([open_weight(it, name)(()) for it in checkpoints], 0, list(shares.values()))
        for name in blueprint_of(model).weights
    }
    batch = {"inputs": ids, "positions": torch.arange(12)[None], "segments": torch.ones_like(ids)}
    expected = reference_model.llama_logits(model, reference_model.as_tensors(weights), batch)[0]
    np.testing.assert_allclose(load_model(folder)(ids).logits.detach(), expected.detach(), atol=2e-6)


def test_each_choice_of_weights_is_exported(run, tmp_path, capsys):
    for name, flags, shares in [
        ("last", [], {5: 1}),
        ("mean", ["--average", "5,1,2"], {1: 1, 2: 1, 5: 1}),
        ("ema", ["--ema"], {2: 0.75**2, 3: 0.75, 5: 1}),
    ]:
        assert convert.main([str(run), "--out", str(tmp_path / name), *flags]) == 0
        assert_holds(tmp_path / name, run, shares)
    assert "Exported the mean of steps 1, 2, 5" in capsys.readouterr().out
    for flags, message in [
        ("--ema --step 1", "holds no running average"),
        ("--average 1,9", "step 9"),
        ("--average 1,1", "--average 1 would work"),
        ("--average 1-3", "--average 100,200,300 would work"),
        ("--average 1,2 --step 2", "Leave one out"),
        ("--average 1,2 --adapter", "Drop --adapter"),
    ]:
        assert convert.main([str(run), "--out", str(tmp_path / "refused"), *flags.split()]) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "refused").exists()


def test_adapters_are_merged_before_their_mean_is_taken(tmp_path):
    run = train(load_config(*SETTINGS, "train.steps=3", "lora.rank=2", "optimizer.lr=0.3"), tmp_path / "run").out
    convert.convert(run, tmp_path / "mean", average=[1, 3])
    assert_holds(tmp_path / "mean", run, {1: 1, 3: 1})
