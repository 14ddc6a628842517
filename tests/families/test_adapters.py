"""Adapters of experts and of fused weights, to and from PEFT. JAXTRAIN_ALL_MESHES=1 trains every model type's."""

import json

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

from jaxtrain.config import load_config, resolve
from jaxtrain.engine.verification import answer
from jaxtrain.errors import InputError
from jaxtrain.huggingface.peft.adapter_config import CONFIG_FILE, WEIGHTS_FILE
from jaxtrain.huggingface.weights.adapters import read_adapters, write_adapters
from jaxtrain.huggingface.weights.origin import describe_origin
from jaxtrain.model.rotary import Rotary, frequencies
from jaxtrain.step.program import StepProgram
from tests.families.published import assert_logits_match, stored_weights, their_loss
from tests.families.test_published import EVERYTHING
from tests.huggingface_models import FAMILIES, NEWER, SHAPE, load_model, save_model
from tests.layouts import awkward_batch, merged, place_weights, random_weights, reader
from tests.parallel.test_any_layout import draw

pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")
EVERY_MATRIX = "lora.rank=3 lora.alpha=5 lora.targets=*"
# PEFT refuses to adapt the last matrix of its Mamba-2, and takes the inputs of Llama 4's experts for their outputs.
MOST_MATRICES = {"nemotron_h": "in_proj,attention,up,down", "llama4_text": "attention,shared,mlp.gate,mlp.up,mlp.down"}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def tuning(base, *settings):
    return load_config(f"model.init_from={base}", "data.seq_len=24", *settings)


def random_adapters(config):
    return {name: values for name, values in random_weights(config).items() if ".lora_" in name}


def export(config, adapters, out):
    out.mkdir()
    write_adapters(config, describe_origin(config.model), adapters.__getitem__, out, np.float32)
    return out


def saved_by_peft(base, out, **settings):
    torch.manual_seed(0)
    settings = {"r": 2, "lora_alpha": 3, "init_lora_weights": False} | settings
    (model := peft.get_peft_model(base, peft.LoraConfig(**settings))).save_pretrained(out)
    return model.eval()


def assert_same_logits(theirs, config, adapters):
    assert_logits_match(theirs, config.model, merged(config, stored_weights(config.model) | adapters))


def share_rotary_tables(theirs, model):
    """Gemma 3's sharp attention turns the rounding of the angles into 2e-4 of a gradient, in either library."""
    rotaries = {
        "full_attention": Rotary.of(model),
        "sliding_attention": Rotary(tuple(frequencies(model.rope_width, model.local_rope_base, None))),
    }

    def replace(_, arguments, their_tables):
        _, positions, kind = arguments
        ours = [torch.tensor(np.tile(it[:, :, 0], 2)).double() for it in rotaries[kind].table(positions.int().numpy())]
        torch.testing.assert_close(ours, list(their_tables), rtol=0, atol=2e-6)
        return ours

    theirs.model.model.rotary_emb.register_forward_hook(replace)


class InFp64(torch.overrides.TorchFunctionMode):
    """`transformers` casts to fp32 for norms and softmax, whatever the type of its weights."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(argument):
            return torch.float64 if argument is torch.float32 else argument

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})


def assert_gradients_are_pefts(config, folder):
    adapters, program, batch = random_adapters(config), StepProgram(config), awkward_batch(config)
    weights = place_weights(program, stored_weights(config.model) | adapters)
    found = answer(program, weights, reader(batch), config.train.global_batch)
    exported = export(config, adapters, folder / "adapter")
    theirs = peft.PeftModel.from_pretrained(load_model(config.model.init_from), exported, is_trainable=True)
    if theirs.config.model_type == "gemma3_text":
        share_rotary_tables(theirs, config.model)
    # In fp32, PEFT's own rounding can exceed what is allowed here: it is 1.5e-4 for Gemma 3 on some CPUs.
    with InFp64():
        assert found.loss == pytest.approx(their_loss(theirs.double(), batch), abs=1e-5)
    values = safetensors.numpy.load_file(exported / WEIGHTS_FILE)
    ours = safetensors.numpy.load_file(export(config, found.gradients, folder / "gradients") / WEIGHTS_FILE)
    assert len(ours) == sum(weight.requires_grad for weight in theirs.parameters())
    for name, gradient in ours.items():
        # PEFT would also train the zeros beside the blocks of a fused B.
        expected = theirs.get_parameter(name.replace(".weight", ".default.weight")).grad.numpy() * (values[name] != 0)
        assert np.linalg.norm(gradient - expected) <= 1e-4 * np.linalg.norm(expected), name


@pytest.mark.slow
def test_the_gradients_are_pefts_on_all_five_axes(tmp_path):
    save_model(tmp_path / "base", "qwen3_moe")
    run = f"model.init_from={tmp_path}/base model.balance_loss=0 data.seq_len=24 train.global_batch=4 parallel.zero=3"
    config = resolve(load_config(*run.split(), *EVERY_MATRIX.split(), mesh="dp=2,tp=2,cp=2,pp=2,ep=2"))
    assert_gradients_are_pefts(config, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not EVERYTHING, reason="JAXTRAIN_ALL_MESHES is not set")
@pytest.mark.parametrize("kind", NEWER)
def test_the_gradients_are_pefts_on_a_layout_drawn_at_random(tmp_path, kind):
    save_model(tmp_path / "base", kind)
    imported = {"model.init_from": tmp_path / "base", "model.balance_loss": 0}
    tuned = EVERY_MATRIX.replace("*", MOST_MATRICES.get(kind, "*"))
    assert_gradients_are_pefts(draw(400 + list(NEWER).index(kind), True, imported, tuned), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        (kind, MOST_MATRICES.get(kind, "*"))
        for kind in (FAMILIES | NEWER if EVERYTHING else ("phi3", "mixtral", "deepseek_v3"))
    ]
    + [("phi3", "q_proj,v_proj"), ("qwen2_moe", "experts.up"), ("qwen3_moe", "experts.down"), ("nemotron_h", [])],
)
def test_peft_loads_an_export_and_so_do_we(tmp_path, kind, targets):
    base = save_model(tmp_path / "base", kind)
    config = tuning(tmp_path / "base", *EVERY_MATRIX.split(), {"lora": {"targets": targets}})
    exported = export(config, adapters := random_adapters(config), tmp_path / "adapter")
    assert_same_logits(theirs := peft.PeftModel.from_pretrained(base, exported), config, adapters)
    again = tuning(tmp_path / "base", f"lora.init_from={exported}")
    assert_same_logits(theirs, again, read := read_adapters(again))
    assert (again.lora.rank, again.lora.alpha) == (3, 5)
    for name, values in adapters.items():
        np.testing.assert_allclose(read[name], values, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "rank"),
    [
        ("phi3", {"target_modules": "all-linear", "use_rslora": True}, 2),
        ("gpt_oss", {"target_modules": ["q_proj"], **EXPERTS}, 2),
        # PEFT doubles the rank of the fused gate and up.
        ("qwen2_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}, 4),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "rank_pattern": {"layers.1.mlp.up_proj": 5}}, 5),
    ],
)
def test_what_peft_saved_gives_its_logits(tmp_path, kind, settings, rank):
    theirs = saved_by_peft(save_model(tmp_path / "base", kind), tmp_path / "adapter", **settings)
    config = tuning(tmp_path / "base", f"lora.init_from={tmp_path}/adapter")
    assert config.lora.rank == rank
    assert_same_logits(theirs, config, read_adapters(config))


@pytest.mark.slow
def test_adapters_of_single_experts_from_transformers_4_give_pefts_logits(tmp_path):
    base, draws, tensors = save_model(tmp_path / "base", "mixtral"), np.random.default_rng(0), {}
    for layer, expert, name in np.ndindex(2, 4, 3):
        module = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.w{name + 1}"
        inputs, outputs = (48, 32) if name == 1 else (32, 48)
        tensors[f"{module}.lora_A.weight"] = draws.normal(0, 0.2, (2, inputs)).astype(np.float32)
        tensors[f"{module}.lora_B.weight"] = draws.normal(0, 0.2, (outputs, 2)).astype(np.float32)
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "adapter")
    safetensors.numpy.save_file(tensors, tmp_path / "adapter" / WEIGHTS_FILE)
    config = tuning(tmp_path / "base", f"lora.init_from={tmp_path}/adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), config, read_adapters(config))


@pytest.mark.slow
def test_adapters_come_from_and_go_to_the_text_model_of_a_multimodal_one(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SHAPE | NEWER["gemma3_text"] | {"final_logit_softcapping": None}
    vision |= {"image_size": 8, "patch_size": 4}
    base = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    )
    base.save_pretrained(tmp_path / "base")
    theirs = saved_by_peft(base, tmp_path / "adapter", target_modules=["v_proj"], lora_dropout=0.1)
    config = tuning(tmp_path / "base", f"lora.init_from={tmp_path}/adapter")
    assert_same_logits(theirs, config, adapters := read_adapters(config))
    describe_origin(config.model, (said := []).append, config.lora.init_from)
    images, dropout = said[-2:]
    assert "2 tensors that adapt the parts for images" in images and "lora_dropout=0.1" in dropout
    again = peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), export(config, adapters, tmp_path / "again"))
    assert_same_logits(again, config, adapters)


@pytest.mark.parametrize("target", ["experts.up", "experts.down"])
def test_adapters_that_peft_would_read_transposed_are_not_exported(tmp_path, target):
    save_model(tmp_path / "base", "llama4_text")
    config = tuning(tmp_path / "base", "lora.rank=2", f"lora.targets={target}")
    with pytest.raises(InputError, match="without --adapter merges it"):
        export(config, random_adapters(config), tmp_path / "adapter")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    saved_by_peft(save_model(folder / "base", "phi3"), folder / "adapter", target_modules=["qkv_proj"])
    return folder


def without(part):
    return lambda tensors: {name: values for name, values in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("keys", "change", "setting", "message"),
    [
        ({"use_dora": True}, dict, "", "it has use_dora=true"),
        ({"init_lora_weights": "pissa"}, dict, "", 'it has init_lora_weights="pissa"'),
        ({"r": 0}, dict, "", "r is 0. It must be a number above 0"),
        ({"lora_alpha": None}, dict, "", "lora_alpha is null"),
        ({"r": 1}, dict, "", r"the rank 1, but its tensors have the shapes \(2, 36\)"),
        ({"rank_pattern": {"(": 2}}, dict, "", "rank_pattern must map patterns to numbers"),
        ({}, without("lora_B"), "", r"it has no \S+lora_B"),
        ({}, without("layers.1."), "", "no adapter for layers.1.self_attn.qkv_proj"),
        ({}, lambda tensors: {name: x * np.nan for name, x in tensors.items()}, "", "no matrix of finite floats"),
        ({}, lambda tensors: {name: x[:40] for name, x in tensors.items()}, "", "is for another model"),
        ({}, dict, "train.freeze=k_proj", "adapts more of layers.0.self_attn.qkv_proj than this run"),
        ({}, dict, "lora.alpha=7", "has lora.rank=2 and lora.alpha=3"),
    ],
)
def test_a_folder_that_would_give_another_model_is_refused(plain, tmp_path, keys, change, setting, message):
    (tmp_path / CONFIG_FILE).write_text(json.dumps(json.loads((plain / "adapter" / CONFIG_FILE).read_text()) | keys))
    tensors = safetensors.numpy.load_file(plain / "adapter" / WEIGHTS_FILE)
    safetensors.numpy.save_file(change(tensors), tmp_path / WEIGHTS_FILE)
    with pytest.raises(InputError, match=message):
        read_adapters(tuning(plain / "base", f"lora.init_from={tmp_path}", *setting.split()))
