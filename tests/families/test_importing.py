"""Published models as their files really come: quantised, multimodal, with spare layers, or with tokens to add."""

import json

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from jaxtrain import convert
from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.config import load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.huggingface.hub.model_files import SINGLE_FILE
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.step.program import StepProgram
from tests.engine.saved_runs import Bench
from tests.families.published import assert_logits_match, save_changed_weights, stored_weights
from tests.huggingface_models import LONGROPE, NEWER, SHAPE, load_model, save_model, to_ours


def model_in(folder, *settings):
    return load_config(f"model.init_from={folder}", *settings).model


def saved_tensors(folder, kind, **changes):
    save_model(folder, kind, max_shard_size="1GB", **changes)
    return safetensors.torch.load_file(folder / SINGLE_FILE)


def rewrite(folder, tensors, **keys):
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / SINGLE_FILE)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def assert_any_region_holds(folder, tensors):
    stored, rng = StoredModel(model_in(folder)), np.random.default_rng(0)
    for name, expected in to_ours(tensors, stored.model).items():
        np.testing.assert_array_equal(stored.read(name), expected)
        for _ in range(4):
            region = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in expected.shape)
            np.testing.assert_array_equal(stored.read(name, region), expected[region])


def exported_config(source, tmp_path, *settings):
    save_changed_weights(source, tmp_path / "run", *settings)
    convert.convert(tmp_path / "run", tmp_path / "exported")
    return json.loads((tmp_path / "exported/config.json").read_text())


@pytest.mark.slow
def test_deepseek_as_published_in_fp8_blocks_with_a_prediction_layer(tmp_path):
    widened, quantized = saved_tensors(source := tmp_path / "source", "deepseek_v3"), {}
    for name, tensor in widened.items():
        quantized[name] = tensor
        if "_proj" in name:  # Blocks of 8 by 5 leave a short one at most edges.
            scales = torch.rand(-(-tensor.shape[0] // 8), -(-tensor.shape[1] // 5)) / 100 + 0.01
            each = torch.kron(scales, torch.ones(8, 5))[: tensor.shape[0], : tensor.shape[1]]
            quantized |= {name: (tensor / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            widened[name] = quantized[name].float() * each
    quantized |= {name.replace(".2.", ".3.", 1): tensor for name, tensor in quantized.items() if "layers.2." in name}
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 5]}
    rewrite(source, quantized, quantization_config=fp8, num_nextn_predict_layers=1, auto_map={"AutoModel": "own.Model"})
    assert_any_region_holds(source, widened)
    said = " ".join(StoredModel(model_in(source)).notices)
    assert "FP8" in said and "multi-token prediction (tensors model.layers.3.*" in said
    written = exported_config(source, tmp_path)
    assert not {"quantization_config", "auto_map"} & set(written) and written["num_nextn_predict_layers"] == 0

    rewrite(source, quantized, num_nextn_predict_layers=0)
    with pytest.raises(InputError, match=r"holds model\.layers\.3\."):
        StoredModel(model_in(source))
    del quantized["model.layers.0.mlp.up_proj.weight_scale_inv"]
    rewrite(source, quantized)
    with pytest.raises(InputError, match=r"up_proj\.weight_scale_inv is missing"):
        StoredModel(model_in(source))


def test_mxfp4_is_widened_as_transformers_does_it(tmp_path):
    widened = saved_tensors(tmp_path, "gpt_oss", hidden_size=96, intermediate_size=64)
    quantized = dict(widened)
    for name in [name for name in widened if "experts" in name and name.endswith("_proj")]:
        experts, inputs, outputs = quantized.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 131, blocks.shape[:3], dtype=torch.uint8)
        quantized |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(tmp_path, quantized, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    assert_any_region_holds(tmp_path, widened)


@pytest.mark.slow
@pytest.mark.parametrize("as_published", [True, False])
def test_the_text_model_comes_out_of_a_multimodal_folder(tmp_path, as_published):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SHAPE | NEWER["gemma3_text"] | {"final_logit_softcapping": None}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=1
    )
    reference = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in reference.parameters():
        weight.data.normal_(0, 0.15)
    reference.save_pretrained(source := tmp_path / "source", save_original_format=as_published)
    assert_logits_match(reference, model_in(source), stored_weights(model_in(source)))
    bench = Bench(f"model.init_from={source}", shape=())
    with bench.open(tmp_path / "opened"):
        (notice,) = bench.said
    assert "vision_tower." in notice and "multi_modal_projector." in notice
    if as_published:
        assert exported_config(source, tmp_path)["model_type"] == "gemma3_text"
        assert isinstance(load_model(tmp_path / "exported"), transformers.Gemma3ForCausalLM)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "length"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "first_k_dense_replace": 0}, 24),
        ("gpt_oss", {"attention_bias": False, "rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}, 24),
        ("llama", {"attention_bias": True}, 24),
        ("phi3", {"rope_parameters": LONGROPE | {"factor": 9.0}}, 70),  # Long enough for the long factors.
        ("qwen2_moe", {"mlp_only_layers": [], "decoder_sparse_step": 3, "qkv_bias": False}, 24),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_other_side_of_each_switch(tmp_path, kind, changes, length):
    reference = save_model(tmp_path, kind, **changes)
    model = model_in(tmp_path, f"data.seq_len={length}")
    assert_logits_match(reference, model, stored_weights(model), length)


@pytest.mark.slow
def test_added_tokens_start_near_the_mean_on_any_mesh_and_are_exported(tmp_path):
    save_model(source := tmp_path / "source", "llama")
    before, grown = stored_weights(model_in(source)), stored_weights(model_in(source, "model.vocab=401"))
    program = StepProgram(
        resolve(
            load_config(f"model.init_from={source}", "model.vocab=401", "train.global_batch=6", mesh="dp=3,tp=2,pp=2")
        )
    )
    placed = import_weights(program)
    for name in ("embed", "head"):
        old, new = np.split(grown[name], [257])
        np.testing.assert_array_equal(old, before[name])
        assert np.abs(new - old.mean(0)).max() < 0.06 * old.std() and len(np.unique(new, axis=0)) == 144
        np.testing.assert_array_equal(program.placement.to_portable(name, placed[name]), grown[name])
    assert exported_config(source, tmp_path, "model.vocab=401")["vocab_size"] == 401
    np.testing.assert_array_equal(load_model(tmp_path / "exported").lm_head.weight.detach(), 1.1 * grown["head"])
    with pytest.raises(InputError, match=r"can only grow\. model\.vocab=257 or more"):
        model_in(source, "model.vocab=256")


def test_a_tokenizer_with_more_tokens_than_the_model_is_pointed_out(tmp_path):
    save_model(tmp_path, "llama")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(260)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1").save_pretrained(tmp_path)
    for vocab, said in ((257, "model.vocab=260 adds the rest"), (260, "adds 3 to the tokens")):
        bench = Bench(f"model.init_from={tmp_path}", f"model.vocab={vocab}", shape=())
        with bench.open(tmp_path / str(vocab)):
            assert [said in line for line in bench.said] == [True]


def test_a_model_that_no_type_holds_says_so_when_its_run_starts(tmp_path):
    for shared in (0, 1):
        bench = Bench("model.experts=4", f"model.shared_experts={shared}")
        with bench.open(tmp_path / str(shared)):
            assert ["not be able to export" in line and "shared_experts=1" in line for line in bench.said] == [
                True
            ] * shared
