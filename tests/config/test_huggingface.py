import json

import huggingface_hub
import pytest

from jaxtrain.config import load_config
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.architectures import architecture_of, config_json, model_type_of
from jaxtrain.huggingface.hub import model_files

LLAMA = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
EXPERTS = {"mixtral": {"num_local_experts": 8}, "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16}}
STRETCH = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}


def model_of(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    return load_config(f"model.init_from={folder}").model


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3"} | STRETCH},
        {"rope_theta": 500000, "rope_scaling": {"type": "llama3"} | STRETCH},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | STRETCH},
        {"rope_scaling": None, "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | STRETCH},
    ],
)
def test_rope_is_read_from_the_keys_of_transformers_4_and_5(tmp_path, keys):
    model = model_of(tmp_path, **keys)
    assert (model.rope_base, model.rope_scaling.factor, model.rope_scaling.original_max_positions) == (5e5, 32, 512)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_a_key_left_out_means_what_it_does_to_transformers(tmp_path, family):
    import transformers

    ours = model_of(tmp_path, model_type=family, **EXPERTS.get(family, {}))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    assert ours.kv_heads == theirs.num_key_value_heads
    assert ours.head_dim == (getattr(theirs, "head_dim", None) or 4)
    assert ours.norm_eps == theirs.rms_norm_eps
    assert ours.rope_base == theirs.rope_parameters["rope_theta"]
    assert ours.tied == theirs.tie_word_embeddings
    assert ours.sliding_window == getattr(theirs, "sliding_window", None)
    assert ours.top_k == getattr(theirs, "num_experts_per_tok", 2)
    assert ours.normalize_top_k == getattr(theirs, "norm_topk_prob", True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, 'model_type="mamba" is not implemented'),
        ({"model_type": ["llama"]}, "model_type="),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu" is not implemented'),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias=true is not implemented"),
        ({"mlp_bias": True}, "mlp_bias=true is not implemented"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1 is not implemented"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=true"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, 'rope_parameters of type "dynamic"'),
        ({"rope_parameters": {"full_attention": {}}}, "one RoPE setting"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map="),
        ({"layer_types": ["linear_attention"]}, "layer_types="),
        ({"model_type": "mixtral", "num_local_experts": 8, "router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers=[0]"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ({"model_type": "mixtral"}, "num_local_experts is missing"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_hidden_layers": "many"}, 'num_hidden_layers is "many"'),
        ({"num_key_value_heads": 5}, "kv_heads=5 does not divide"),
    ],
)
def test_what_is_not_implemented_or_wrong_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(InputError) as error:
        model_of(tmp_path, **changes)
    assert named in str(error.value) and "config.json" in str(error.value)


@pytest.mark.parametrize(("stated", "biases"), [(None, 0), (False, 0), (True, 128 + 128 + 128 + 128)])
def test_a_llamas_attention_bias_is_on_all_four_projections(tmp_path, stated, biases):
    plain, biased = (blueprint_of(model_of(tmp_path, **keys)) for keys in ({}, {"attention_bias": stated}))
    assert biased.parameter_count - plain.parameter_count == 2 * biases


def test_only_a_window_that_is_in_use_is_read(tmp_path):
    assert model_of(tmp_path, model_type="qwen2", sliding_window=64).sliding_window is None
    in_use = {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True}
    assert model_of(tmp_path, **in_use, max_window_layers=1).windows == (None, 64)
    assert model_of(tmp_path, **in_use, layer_types=["sliding_attention", "full_attention"]).windows == (64, None)
    assert model_of(tmp_path, model_type="mistral", sliding_window=None).sliding_window is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    clean = model_of(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding=encoding, newline="\r\n")
    assert load_config(f"model.init_from={tmp_path}").model == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{\n"a": 1,\n oops}', "line 3"), (b"[]", "JSON object"), (b"[" * 10**5, "nested"), (b'{"\xe9":1}', "UTF-8")],
    ids=["syntax", "list", "deep", "latin-1"],
)
def test_a_broken_config_is_named(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=f"config.json.*{cause}"):
        architecture_of(str(tmp_path))


def test_only_a_name_that_is_no_path_is_fetched(tmp_path, monkeypatch):
    model_of(tmp_path)
    fetched = []

    def download(source, name, revision):
        fetched.append(source)
        if source != "someone/model":
            raise OSError("404 Not Found")
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda source, name, revision: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for path in ("typo", "./a/typo", "models/typo", str(tmp_path / "typo")):
        with pytest.raises(InputError, match="no such folder"):
            model_files.find_file(path, "config.json")
    with pytest.raises(InputError, match="is a file"):
        architecture_of("config.json")
    with pytest.raises(InputError, match=r"has no config\.json"):
        architecture_of("models")
    assert not fetched
    assert architecture_of("someone/model")["vocab"] == 300
    with pytest.raises(InputError, match=r"someone/typo.*404"):
        architecture_of("someone/typo")


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "llama"),
        ({"rope_scaling": {}, "tied": True}, "llama"),
        ({"sliding_window": 256}, "mistral"),
        ({"hidden": 100, "head_dim": 16}, "mistral"),
        ({"qkv_bias": True}, "qwen2"),
        ({"qkv_bias": True, "out_bias": True}, "llama"),
        ({"qk_norm": True, "sliding_window": 256}, "qwen3"),
        ({"experts": 4}, "mixtral"),
        ({"experts": 4, "qk_norm": True, "normalize_top_k": False}, "qwen3_moe"),
    ],
)
def test_a_model_of_our_own_is_described_in_the_family_that_holds_it(tmp_path, settings, family):
    model = load_config({"model": settings}).model
    written = config_json(model, seq_len=128)
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert written["model_type"] == family
    again = load_config(f"model.init_from={tmp_path}").model
    assert again.model_copy(update={"init_from": None, "preset": "tiny"}) == model


def test_new_rope_settings_replace_those_of_the_origin_under_the_keys_both_versions_read(tmp_path):
    origin = LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | STRETCH, "bos_token_id": 7}
    model = model_of(tmp_path, **origin).model_copy(update={"rope_base": 1e6, "rope_scaling": None})
    written = config_json(model, 4096, origin)
    assert (written["rope_theta"], written["rope_scaling"], "rope_parameters" in written) == (1e6, None, False)
    assert (written["bos_token_id"], written["max_position_embeddings"]) == (7, 4096)


@pytest.mark.parametrize(
    "settings",
    [
        {"shared_experts": 1},
        {"router": "sigmoid"},
        {"router_scale": 2.5},
        {"balance_bias_rate": 0.001},
        {"top_groups": 1, "expert_groups": 2},
        {"normalize_top_k": False},
        {"qkv_bias": True},
    ],
)
def test_a_model_that_no_family_holds_is_not_exported(settings):
    with pytest.raises(InputError, match=f"model.{next(iter(settings))}="):
        model_type_of(load_config({"model": {"experts": 4} | settings}).model)
