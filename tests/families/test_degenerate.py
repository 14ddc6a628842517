"""Models at the edge of their type, such as TRL's tiny test models, load and export as any other."""

import json

import pytest
import torch
import transformers

from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.config import load_config, resolve
from jaxtrain.convert import convert
from tests.families.published import assert_gradients_match, assert_logits_match, save_changed_weights, stored_weights
from tests.huggingface_models import load_model, save_model
from tests.sampled import saved_weights

TRL = {"vocab_size": 257, "hidden_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
TRL |= {"num_hidden_layers": 2, "intermediate_size": 32, "initializer_range": 0.3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("deepseek_v3", {"q_lora_rank": 24, "kv_lora_rank": 16, "initializer_range": 0.1}),
        ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    ],
)
def test_trls_tiny_models_match_transformers(tmp_path, kind, keys):
    """Its DeepSeek has only dense layers, and names fewer key heads than it has. Its GLM rotates 1 entry of 2."""
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **TRL | keys))
    theirs.save_pretrained(tmp_path)
    for layer in theirs.model.layers if kind == "deepseek_v3" else ():
        layer.self_attn.num_key_value_groups = 1  # Otherwise only some of its attention kernels run.
    model = load_config(f"model.init_from={tmp_path}").model
    assert_logits_match(theirs.eval(), model, stored_weights(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("deepseek_v3", {"first_k_dense_replace": 5}),
        ("phi3", {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}}),
        ("qwen2_moe", {"mlp_only_layers": [0, 1, 2]}),
        ("glm4_moe", {"first_k_dense_replace": 3, "head_dim": 10}),
    ],
)
@pytest.mark.sampled(every=4)
def test_they_train_and_export(tmp_path, kind, keys):
    theirs = save_model(tmp_path / "source", kind, **keys)
    config = resolve(load_config(f"model.init_from={tmp_path}/source", "data.seq_len=16", "train.global_batch=2"))
    assert not config.model.experts
    assert_gradients_match(config, theirs)
    save_changed_weights(tmp_path / "source", tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == kind
    changed = {name: 1.1 * weight for name, weight in stored_weights(config.model).items()}
    assert_logits_match(load_model(tmp_path / "out"), config.model, changed)


def test_an_export_has_longropes_trained_factors_for_short_texts_too(tmp_path):
    save_model(tmp_path / "source", "phi3", num_hidden_layers=1, original_max_position_embeddings=12)
    save_changed_weights(tmp_path / "source", tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "out")
    checkpoint = find_checkpoint(tmp_path / "run", notify=print)
    assert checkpoint.config.model.rope_scaling.long
    assert_logits_match(load_model(tmp_path / "out"), checkpoint.config.model, saved_weights(checkpoint), length=8)
