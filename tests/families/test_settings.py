"""The built-in families' settings: presets, what a `config.json` means, and what is written back."""

import json
import math

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from jaxtrain.config import load_config, resolve, to_yaml
from jaxtrain.errors import InputError
from jaxtrain.families.registry import all_families, blueprint_of
from jaxtrain.huggingface.architectures import architecture_of, config_json, model_type_of
from jaxtrain.model import Rotary
from jaxtrain.parallel.layout import Layout
from tests.huggingface_models import NEWER

SIZES = {"vocab_size": 300, "hidden_size": 768, "intermediate_size": 96, "num_hidden_layers": 13}
SIZES |= {"num_attention_heads": 128}
EXPERTS = {
    "deepseek_v3": {"n_routed_experts": 32, "moe_intermediate_size": 8},
    "glm4_moe": {"n_routed_experts": 32, "moe_intermediate_size": 8, "head_dim": 8},
    "gpt_oss": {"num_local_experts": 8},
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    **{it: {"num_experts": 32, "moe_intermediate_size": 8} for it in ("qwen3_5_moe_text", "qwen3_next", "kimi_linear")},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "minimax_m2": {"num_local_experts": 8},
    "glm4_moe_lite": {"n_routed_experts": 32, "moe_intermediate_size": 8},
}
YARN = ("model.rope_scaling.type=yarn", "model.rope_scaling.factor=4")


def write(folder, kind, **keys):
    (folder / "config.json").write_text(json.dumps({"model_type": kind} | SIZES | EXPERTS.get(kind, {}) | keys))
    return folder


def as_transformers_saves(folder):
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder / "again")
    return str(folder / "again")


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("deepseek-v3", 671_026_404_352),
        ("gemma3-27b", 27_009_346_304),
        ("gpt-oss-20b", 20_914_757_184),
        ("gpt-oss-120b", 116_829_156_672),
        ("qwen3-235b-a22b", 235_093_634_560),
    ],
)
def test_a_preset_has_the_published_number_of_parameters(preset, published):
    assert blueprint_of(load_config(f"model.preset={preset}").model).parameter_count == published


@pytest.mark.parametrize(
    "preset", [name for it in all_families().values() if it.is_built_in and it.name != "llama" for name in it.presets]
)
def test_transformers_reads_a_preset_as_the_same_model(tmp_path, preset):
    model = load_config(f"model.preset={preset}").model
    (tmp_path / "config.json").write_text(json.dumps(config_json(model, 4096)))
    again = architecture_of(as_transformers_saves(tmp_path))
    assert again == model.model_dump(include=set(again))


@pytest.mark.parametrize("kind", NEWER)
@pytest.mark.parametrize("keys", [{}, {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 5}])
def test_a_key_left_out_means_what_it_does_to_transformers(tmp_path, kind, keys):
    assert architecture_of(str(write(tmp_path, kind, **keys))) == architecture_of(as_transformers_saves(tmp_path))


def test_gemma_3_is_read_from_the_keys_of_transformers_4(tmp_path):
    old = {"rope_theta": 9e5, "rope_local_base_freq": 7e3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    model = architecture_of(str(write(tmp_path, "gemma3_text", **old, sliding_window_pattern=5)))
    assert (model["rope_base"], model["local_rope_base"], model["global_layers"]) == (9e5, 7e3, (4, 9))
    assert model == architecture_of(as_transformers_saves(tmp_path))


@pytest.mark.parametrize(
    ("kind", "keys", "named"),
    [
        ("gemma2", {"hidden_activation": "relu"}, 'hidden_activation="relu"'),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, 'rope_type="linear"'),
        ("olmo3", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "one for each layer type"),
        ("gemma3", {"text_config": [1]}, "text_config is"),
        ("olmo2", {"attention_bias": True}, "attention_bias=true"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop=0.1"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func="softmax"'),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek_v3", {"kv_lora_rank": "wide"}, 'kv_lora_rank is "wide"'),
        ("glm4_moe", {"quantization_config": {"quant_method": "compressed-tensors"}}, "quantization_config="),
        ("gpt_oss", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": -1}}, "beta_fast is -1"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_key_heads=4 would work"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"]}, "layer_types="),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ("kimi_linear", {"linear_attn_config": [1]}, "linear_attn_config is"),
        ("nemotron_h", {"moe_latent_size": 8}, "moe_latent_size=8"),
        ("nemotron_h", {"mamba_dt_limit": [0.1, 1]}, "time_step_limit="),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, '"X"'),
        ("granitemoehybrid", {"mamba_d_head": 3}, "mamba_d_head must be"),
        ("granitemoehybrid", {"mamba_proj_bias": True}, "mamba_proj_bias=true"),
        ("lfm2", {"block_ffn_dim_multiplier": "2"}, 'block_ffn_dim_multiplier is "2"'),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "the dense ones first"),
        ("mistral3", {"text_config": {"model_type": "pixtral"}}, 'model_type="pixtral"'),
        ("llama4_text", {"layer_types": ["full_attention"] * 12}, "Only the layers with RoPE"),
        ("gemma4_text", {"per_layer_config": {"3": {"head_dim": 8}}}, "per_layer_config="),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention="all"'),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "vocab_size_per_layer_input=262144"),
        ("gemma4_text", {"num_kv_shared_layers": 12}, "no earlier one"),
        ("qwen2_moe", {"mlp_only_layers": "all"}, 'mlp_only_layers is "all"'),
    ],
)
def test_what_is_not_implemented_or_wrong_is_refused_by_name(tmp_path, kind, keys, named):
    with pytest.raises(InputError) as error:
        architecture_of(str(write(tmp_path, kind, **keys)))
    assert named in str(error.value)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("model.family=deepseek model.layers=1", "model.dense_layers=0 would work"),
        ("model.family=deepseek model.rope_dim=24", "model.head_dim=48 would work"),
        ("model.family=deepseek model.rope_fraction=0.5", "model.rope_fraction has no effect"),
        ("model.family=olmo model.qk_norm=true", "model.qk_norm has no effect"),
        ("model.local_rope_base=100", "model.local_rope_base has no effect"),
        ("model.rope_fraction=0.05", "model.rope_fraction=1 would work"),
        ("model.rope_fraction=0.2 model.rope_scaling.type=yarn", "YaRN rotates pairs"),
        ("model.rope_scaling.beta_fast=8", "model.rope_scaling.type=yarn"),
        ("model.rope_scaling.type=longrope", "Give each 8"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, named):
    with pytest.raises(InputError, match=named):
        load_config(*settings.split())


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ("model.sliding_window=8 model.global_layers=[1]", "ministral"),
        ("model.no_rope_layers=[1]", "smollm3"),
        ("model.rope_fraction=0.5", "phi3"),
        ("model.family=olmo model.sliding_window=8", "olmo3"),
        ("model.family=gemma model.qk_norm=false model.local_rope_base=null model.attention_cap=9", "gemma2"),
    ],
)
def test_a_model_of_our_own_gets_the_type_that_holds_it(settings, kind):
    assert model_type_of(load_config(*settings.split()).model).name == kind


@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ("model.family=deepseek model.kv_heads=4", "kv_heads"),
        ("model.family=glm model.router=softmax", "router"),
        ("model.family=gemma model.attention_cap=9", "attention_cap"),
        ("model.family=gemma model.local_rope_base=null model.rope_scaling.type=linear", "local_rope_base"),
        ("model.family=gpt-oss model.shared_experts=1", "shared_experts"),
        ("model.rope_fraction=0.5 model.rope_scaling.type=yarn", "rope_fraction"),
    ],
)
def test_a_model_that_no_type_holds_is_not_exported(settings, lost):
    with pytest.raises(InputError, match=f"model.{lost}="):
        model_type_of(load_config(*settings.split()).model)


@pytest.mark.parametrize("preset", ["deepseek-v3", "gpt-oss-20b"])
def test_yarn_at_a_published_size_gives_the_frequencies_of_transformers(preset):
    model = load_config(f"model.preset={preset}").model
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](transformers.AutoConfig.for_model(**config_json(model, 4096)))
    rotary = Rotary.of(model, 64)
    np.testing.assert_allclose([*rotary.frequencies, rotary.magnitude], [*frequencies, magnitude], rtol=1e-5)


def test_yarn_takes_its_original_length_from_where_the_weights_come_from(tmp_path):
    def original(*settings):
        return load_config(*settings, *YARN, "data.seq_len=4096").model.rope_scaling.original_max_positions

    def parent(*settings):
        (tmp_path / "config.yaml").write_text(to_yaml(load_config(*settings, "data.seq_len=48")))
        return tmp_path / "config.yaml", f"checkpoint.load={tmp_path}"

    imported = f"model.init_from={write(tmp_path, 'llama', max_position_embeddings=640)}"
    assert original(imported) == original(*parent(imported)) == 640
    assert original(*parent()) == original(f"checkpoint.load={tmp_path}/checkpoints/step_00000001") == 48
    assert original(*parent(), "model.rope_scaling.original_max_positions=8192") == 8192
    assert original(*parent("model.rope_scaling.type=linear", "model.rope_scaling.factor=2")) == 24
    assert original(*parent(*YARN, "model.rope_scaling.original_max_positions=12")) == 12
    with pytest.raises(InputError, match="original_max_positions=4096"):
        original(f"checkpoint.load={tmp_path}/gone/for/good")


@pytest.mark.parametrize("stages", [4, 8])
@pytest.mark.parametrize("one_in_four_is_dense", [True, False])
def test_a_stage_holds_little_more_than_its_share_of_interleaved_layers(stages, one_in_four_is_dense):
    dense = [layer for layer in range(48) if (layer % 4 == 3) == one_in_four_is_dense]
    model = {"family": "qwen2-moe", "layers": 48, "mlp_only_layers": dense}
    splits = Layout(resolve(load_config({"model": model}, mesh=f"pp={stages}"))).splits.values()
    held = sum(math.prod(split.shard_shape) for split in splits if split.weight.group)
    assert 1 <= held / (sum(split.weight.size for split in splits if split.weight.group) / stages) <= 1.35
