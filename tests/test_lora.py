"""LoRA and frozen weights, against PEFT and the plain PyTorch model."""

import json
import re

import numpy as np
import peft
import pytest
import torch
import transformers

from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.config import load_config, resolve
from jaxtrain.convert import convert
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from jaxtrain.evaluate import evaluate
from jaxtrain.parallel.traced.flops import model_flops_per_token
from jaxtrain.step.program import StepProgram
from tests.layouts import assert_matches, awkward_batch, compiled, placed, small_config

IDS = torch.arange(32)[None] * 7 % 256


@pytest.mark.slow
def test_adapters_follow_overlapped_tensor_parallelism_and_a_split_backward():
    settings = "lora.rank=3 parallel.schedule=zero_bubble parallel.tp_overlap=true train.recompute=selective"
    assert_matches(small_config("tp=4,pp=2", settings))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a small model and an adapter for it, both saved by Hugging Face's libraries."""
    folder = tmp_path_factory.mktemp("peft")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, num_hidden_layers=2, **sizes))
    model.save_pretrained(folder / "base")
    settings = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
    )
    peft.get_peft_model(model, settings).save_pretrained(folder / "adapter")
    return folder


def with_adapter(saved, adapter):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved / "base")
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


def settings_for(saved):
    common = "data.train=synthetic data.tokenizer=bytes data.seq_len=32 train.global_batch=4 train.precision=fp32"
    common += " data.packing=false"
    return [f"model.init_from={saved / 'base'}", *common.split()]


@pytest.mark.slow
def test_the_gradients_are_pefts(saved):
    config = resolve(load_config(*settings_for(saved), f"lora.init_from={saved / 'adapter'}", mesh="dp=1"))
    program, batch, model = StepProgram(config), awkward_batch(config), with_adapter(saved, saved / "adapter")
    gradients, _ = program.gradients(import_weights(program), placed(program, batch))
    logits = model(torch.as_tensor(batch["inputs"])).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.as_tensor(batch["targets"]).flatten()).backward()
    modules = {"attention.q": "self_attn.q_proj", "attention.v": "self_attn.v_proj", "mlp.down": "mlp.down_proj"}
    assert len(gradients) == 2 * len(modules)
    for name, module in modules.items():
        for side in "ab":
            key = f"layers.{name}.lora_{side}"
            theirs = [
                layer.get_parameter(f"{module}.lora_{side.upper()}.default.weight")
                for layer in model.model.model.layers
            ]
            expected = np.stack([each.grad.numpy().T for each in theirs])
            error = np.linalg.norm(program.placement.to_portable(key, gradients[key]) - expected)
            assert error <= 1e-4 * np.linalg.norm(expected), key


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_exports_to_peft_and_merged(saved, tmp_path):
    common = [*settings_for(saved), "optimizer.schedule=constant", "optimizer.warmup_steps=0", "optimizer.lr=0.01"]

    def run(name, mesh, steps, *more):
        config = load_config(
            *common, "lora.rank=4", "lora.alpha=8", f"train.steps={steps}", "checkpoint.every=1", *more, mesh=mesh
        )
        train(config, tmp_path / name, quiet=True)
        return [json.loads(line)["loss"] for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]

    whole = run("whole", "dp=1", 4)
    frozen = [path for path in (tmp_path / "whole").glob("checkpoints/*/frozen/**/*") if path.is_file()]
    assert 0 < len({path.stat().st_ino for path in frozen}) <= len(frozen) / 2
    run("parts", "dp=1", 2)
    assert run("parts", "dp=2,tp=2", 4) == pytest.approx(whole, abs=1e-4)
    with pytest.raises(InputError, match=r"lora\.rank was 4 and is now 2.*load_optimizer=false"):
        run("parts", "dp=1", 5, "lora.rank=2")
    # A branch merges the old adapters, so it goes on from the same model.
    branch = run(
        "branch",
        "dp=1",
        1,
        "lora.rank=2",
        f"checkpoint.load={tmp_path / 'parts'}",
        "checkpoint.load_optimizer=false",
        "data.eval=synthetic",
    )
    initial = json.loads((tmp_path / "branch" / "metrics.jsonl").read_text())["initial/eval/loss"]
    assert initial == pytest.approx(evaluate(tmp_path / "parts", "data.eval=synthetic", mesh="dp=1")["loss"], abs=1e-4)
    assert branch == pytest.approx(run("whole", "dp=1", 5)[4:], abs=1e-4)

    convert(tmp_path / "whole", tmp_path / "merged")
    convert(tmp_path / "whole", tmp_path / "adapter", adapter=True)
    merged, base = (
        transformers.AutoModelForCausalLM.from_pretrained(it)(IDS).logits
        for it in (tmp_path / "merged", saved / "base")
    )
    torch.testing.assert_close(with_adapter(saved, tmp_path / "adapter")(IDS).logits, merged, atol=1e-5, rtol=0)
    assert (merged - base).abs().max() > 1e-2


def test_frozen_weights_have_no_master_copy_optimizer_state_or_gradient_matmul():
    state = StepProgram(small_config("dp=1", "lora.rank=2 train.precision=bf16")).abstract_state()
    assert {state.weights[name].dtype.name for name in ("embed", "layers.mlp.up")} == {"bfloat16"}
    assert all(".lora_" in name for name in state.optimizer[0].mu)
    large = load_config("model.preset=llama3-8b", "lora.rank=16")
    assert model_flops_per_token(large.model, 2048, large.tuning) < 0.72 * model_flops_per_token(large.model, 2048)


@pytest.mark.slow
def test_frozen_experts_have_no_gradient_matmul_once_compiled():
    config = small_config("ep=2", "model.layers=1 model.experts=4 model.mlp=40 train.freeze=experts.gate,experts.up")
    # Only that of `down` is left, in the first round and in the later ones.
    assert len(re.findall(r"= f32\[(32,40|40,32)\]\S* dot\(", compiled(config).as_text())) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora.rank=2 lora.targets=qproj", "qproj matches none of layers.attention.q"),
        ("train.freeze=*", "leaves no weight to train"),
        ("lora.alpha=4", "no effect without lora.rank"),
        ("lora.rank=2 optimizer.name=muon", "updates no adapter"),
        ("lora.init_from=nowhere", "needs model.init_from"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        small_config("dp=1", settings)
