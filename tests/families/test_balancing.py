"""An imported model has its publisher's expert balancing, and a round trip keeps a run's."""

import json
import types

import numpy as np
import pytest
import torch

from jaxtrain.config import load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.huggingface.architectures import config_json
from jaxtrain.monitoring.console import layout_entries
from tests.families.published import stored_weights
from tests.huggingface_models import save_model
from tests.reference_model import as_tensors, forward

KEYS = ("balance_loss", "router_z_loss", "balance_bias_rate")


def imported(folder, found, *settings):
    (folder / "config.json").write_text(json.dumps(found))
    return load_config(f"model.init_from={folder}", *settings)


def exported(preset, *settings):
    return config_json(load_config(f"model.preset={preset}", *settings).model, 128)


def published(preset, *settings, **keys):
    own = ("jaxtrain", "router_aux_loss_coef", "aux_loss_alpha")
    return {key: value for key, value in exported(preset, *settings).items() if key not in own} | keys


@pytest.mark.parametrize(
    ("preset", "keys", "weight"),
    [
        ("mixtral-8x7b", {"router_aux_loss_coef": 0.02}, 0.02 * 2 / 32),
        ("qwen3-30b-a3b", {"router_aux_loss_coef": 0.001}, 0.001 * 8 / 48),
        ("qwen3-30b-a3b", {"router_aux_loss_coef": 0}, 0),
        ("tiny-qwen2-moe", {"mlp_only_layers": [0]}, 0.001 * 2 / 3),
        ("gpt-oss-20b", {"router_aux_loss_coef": 0.9}, 0.001 * 4 / 24),
        ("gpt-oss-20b", {"router_aux_loss_coef": 0.03}, 0.03 * 4 / 24),
        ("tiny-deepseek", {}, 1e-4),
        ("tiny-deepseek", {"aux_loss_alpha": 1e-3}, 1e-3),
        ("tiny-glm", {}, 1e-4),
    ],
)
def test_each_type_has_its_publishers_strength(tmp_path, preset, keys, weight):
    model = imported(tmp_path, published(preset, **keys)).model
    assert [getattr(model, key) for key in KEYS] == [pytest.approx(weight, rel=1e-9), 0, 0]


def test_the_converted_weight_gives_the_loss_of_transformers(tmp_path):
    """With one layer and one row, its batch-wide statistics are our per-sequence ones."""
    theirs = save_model(tmp_path, "mixtral", num_hidden_layers=1, router_aux_loss_coef=0.02)
    model, ids = load_config(f"model.init_from={tmp_path}").model, np.arange(16)[None] * 7
    batch = {"inputs": ids, "targets": ids, "positions": np.arange(16)[None], "segments": np.ones_like(ids)}
    loss, objective, _ = forward(model, as_tensors(stored_weights(model)), batch)
    expected = 0.02 * theirs(torch.tensor(ids), output_router_logits=True).aux_loss.item()
    assert (objective - loss).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "run",
    [
        "tiny-deepseek",
        "tiny-glm model.balance_loss=0.003 model.balance_bias_rate=0.02",
        "tiny-moe model.layers=3 model.top_k=7 model.router_z_loss=0.001",
        "gpt-oss-20b model.balance_loss=0.15",
        "tiny-qwen2-moe model.balance_loss=0",
    ],
)
def test_a_round_trip_keeps_the_balancing(tmp_path, run):
    before = load_config(*f"model.preset={run}".split()).model
    once = imported(tmp_path, first := exported(*run.split())).model
    assert config_json(once, 128, first) == first
    assert [getattr(once, key) for key in KEYS] == [getattr(before, key) for key in KEYS]


def test_the_run_prints_it_and_the_user_may_set_it(tmp_path):
    config = resolve(imported(tmp_path, exported("tiny-deepseek"), "model.balance_loss=0.002"))
    entries = dict(layout_entries(config, types.SimpleNamespace(device_kind="cpu"), 1, "blockwise"))
    assert entries["Balancing"] == "model.balance_loss=0.002 model.balance_bias_rate=0.001"


@pytest.mark.parametrize("weight", ["high", -1, True])
def test_a_weight_that_is_no_number_is_named(tmp_path, weight):
    with pytest.raises(InputError, match="router_aux_loss_coef is"):
        imported(tmp_path, published("tiny-moe", router_aux_loss_coef=weight))
