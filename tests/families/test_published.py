"""Each newer model type against `transformers`. JAXTRAIN_ALL_MESHES=1 runs every type on every mesh."""

import functools
import os

import numpy as np
import pytest
import torch
import transformers

from jaxtrain import convert
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.config import load_config, resolve
from jaxtrain.generate import generate
from jaxtrain.huggingface.weights.stored_model import StoredModel
from tests.engine.saved_runs import run_train
from tests.families.published import assert_gradients_match, assert_logits_match, save_changed_weights
from tests.huggingface_models import EAGER, NEWER, save_model
from tests.parallel.test_any_layout import DRAWS, draw
from tests.sampled import greedy, saved_weights

EVERYTHING = bool(os.environ.get("JAXTRAIN_ALL_MESHES"))
LAYOUTS = {
    "one device": ("dp=1", ""),
    "tp, ring": ("tp=2,cp=2", "train.recompute=full"),
    "shared keys, zero": ("dp=2,tp=6", "parallel.zero=3 train.recompute=none"),
    "pipeline": ("pp=2,cp=3", "parallel.schedule=zero_bubble parallel.context=ulysses"),
    "experts": ("ep=2,tp=2", "parallel.zero=2"),
    "five axes": ("dp=2,tp=2,cp=2,pp=2,ep=2", "parallel.zero=3 parallel.context=all_gather"),
}
# The other types get a layout that is drawn at random.
USUAL = {
    "deepseek_v3": "five axes",
    "gemma3_text": "pipeline",
    "olmo3": "shared keys, zero",
    "smollm3": "tp, ring",
    "phi3": "one device",
    "ministral": "one device",
    "qwen3_5_moe_text": "five axes",
    "kimi_linear": "tp, ring",
    "nemotron_h": "pipeline",
    "granitemoehybrid": "tp, ring",
    "llama4_text": "tp, ring",
    "gemma4_text": "pipeline",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind, **changes):
        folder = tmp_path_factory.mktemp(kind)
        return folder, save_model(folder, kind, **changes)

    return save


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), [(k, n) for k in NEWER for n in LAYOUTS] if EVERYTHING else USUAL.items())
@pytest.mark.sampled(every=4)
def test_loss_and_gradients_match(saved, kind, layout):
    wider = {"intermediate_size": 30} if layout == "shared keys, zero" else {}  # For tp=6.
    wider |= {key: 18 for key in NEWER[kind] if wider and key.endswith(("_intermediate_size", "_size_mlp"))}
    wider |= {key: 2 for key in NEWER[kind] if wider and key == "num_global_key_value_heads"}
    (folder, reference), (mesh, settings) = saved(kind, **wider), LAYOUTS[layout]
    if not any(".experts." in name for name in reference.state_dict()):
        mesh = mesh.replace(",ep=2", "").replace("ep=2", "dp=2")
    run = f"model.init_from={folder} model.balance_loss=0 data.seq_len=24 train.global_batch=4 {settings}"
    config = resolve(load_config(*run.split(), mesh=mesh))
    assert_gradients_match(config, reference, import_weights if EVERYTHING else None)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS // 2))
@pytest.mark.sampled(every=3)
def test_layouts_drawn_at_random(saved, seed):
    kinds = ["gpt_oss", "gemma2", "olmo2", "glm4_moe", "qwen2_moe", "deepseek_v3"]  # First, one of each family.
    folder, reference = saved(list(dict.fromkeys([*kinds, *NEWER]))[seed % len(NEWER)])
    imported = {"model.init_from": folder, "model.balance_loss": 0}
    assert_gradients_match(draw(200 + seed, all_axes=True, family=imported), reference)


@pytest.mark.slow
@pytest.mark.parametrize("kind", NEWER)
@pytest.mark.sampled(every=6)
def test_an_export_computes_and_generates_what_the_run_does(saved, tmp_path, kind):
    (source, _), run, exported = saved(kind), tmp_path / "run", tmp_path / "exported"
    if EVERYTHING or kind in ("deepseek_v3", "gpt_oss"):
        briefly = f"model.init_from={source} data.train=synthetic data.seq_len=16 train.global_batch=2 train.steps=2"
        assert run_train(run, *briefly.split(), "optimizer.lr=0.01") == 0
    else:
        save_changed_weights(source, run)
    assert convert.main([str(run), "--out", str(exported)]) == 0
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True, **EAGER)
    assert not any(report.values()) and reference.config.model_type == kind
    checkpoint = find_checkpoint(run, notify=print)
    model, trained = checkpoint.config.model, saved_weights(checkpoint)
    assert np.abs(trained["embed"] - StoredModel(model).read("embed")).max() > 0.005
    assert_logits_match(reference, model, trained)

    reply = generate(run, "A long window", max_tokens=12, temperature=0)
    expected = reference.generate(torch.tensor([reply["prompt_ids"]]), max_new_tokens=12, do_sample=False)
    end = reference.generation_config.eos_token_id
    assert reply["prompt_ids"] + reply["ids"] == [token for token in expected[0].tolist() if token != end]
    # A random model may draw the end token early, so the two also go on past it.
    endless = reference.generate(
        torch.tensor([reply["prompt_ids"]]), max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    assert greedy(model, trained, reply["prompt_ids"], 12) == endless[0, -12:].tolist()
