"""What is particular to the built-in hybrids: `cp` by summaries, kernels by layer, and multimodal folders."""

import dataclasses

import jax
import numpy as np
import peft
import pytest
import transformers

from jaxtrain import planner
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.verification import answer, compare
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.weights.adapters import read_adapters
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.pallas_recurrence import PallasRecurrence
from jaxtrain.methods import rule
from jaxtrain.methods.lineup import Lineup
from jaxtrain.step.program import StepProgram
from tests.families.published import assert_gradients_match, assert_logits_match, stored_weights, their_answer
from tests.families.test_adapters import assert_same_logits, export, saved_by_peft, tuning
from tests.huggingface_models import EAGER, NEWER, SHAPE, save_model
from tests.layouts import awkward_batch, counts_of, place_weights, reader
from tests.planner.test_stated_traffic import assert_is_as_stated

RECURRENT_ONLY = "model.preset=tiny-qwen3.5 model.layers=1 train.global_batch=2"


def imported(folder, mesh, settings=""):
    run = f"model.init_from={folder} model.balance_loss=0 data.seq_len=32 train.global_batch=4 {settings}"
    return resolve(load_config(*run.split(), mesh=mesh))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh", "changes"),
    [
        # More ranks than heads, and pieces of 2 tokens under a convolution of 5.
        ("qwen3_5_text", "cp=8", {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_conv_kernel_dim": 5}),
        (
            "granitemoehybrid",
            "cp=4,tp=2",
            {"num_local_experts": 0, "position_embedding_type": "rope", "attention_bias": True},
        ),
        ("llama4_text", "cp=4", {"attention_chunk_size": 11, "num_experts_per_tok": 1, "use_qk_norm": False}),
        (
            "gemma4_text",
            "tp=2",
            {"enable_moe_block": False, "attention_k_eq_v": False, "hidden_size_per_layer_input": 0},
        ),
        ("nemotron_h", "cp=2", {"hybrid_override_pattern": "M*M", "num_hidden_layers": 3, "use_conv_bias": True}),
    ],
)
@pytest.mark.sampled(every=5)
def test_other_shapes_match_transformers(tmp_path, kind, mesh, changes):
    reference = save_model(tmp_path, kind, **changes)
    assert_gradients_match(imported(tmp_path, mesh, "train.micro_batch=1"), reference)


def test_the_traffic_over_cp_does_not_grow_with_the_length():
    configs = (resolve(load_config(*RECURRENT_ONLY.split(), f"data.seq_len={it}", mesh="cp=4")) for it in (64, 4096))
    short, long = (counts_of(config).bytes("all_to_all", "cp") for config in configs)
    assert 0 < short == long


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("cp=4,tp=2", "model.family=qwen3.5 train.recompute=full"),
        ("cp=2,tp=2", "model.family=granite model.mamba_layers=[0,1] model.mamba_groups=2"),
    ],
)
def test_the_planner_knows_that_traffic(mesh, settings):
    assert_is_as_stated(mesh, settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
@pytest.mark.sampled(every=2)
def test_a_step_with_the_fused_kernel_matches_transformers(tmp_path, kind):
    reference, config = save_model(tmp_path, kind), imported(tmp_path, "tp=2,cp=2")
    program, batch = (
        StepProgram(config, lineup=Lineup(recurrence=PallasRecurrence(interpret=True))),
        awkward_batch(config),
    )
    assert "recurrence_token_gradients" in str(program.trace_step().jaxpr)
    found = answer(program, place_weights(program, stored_weights(config.model)), reader(batch), 4)
    verification = compare(kind, found, their_answer(reference, config.model, batch))
    assert verification.ok, str(verification)


def contest_of(settings):
    config = resolve(load_config("train.precision=bf16", *settings.split(), mesh="dp=1"))
    return next((it for it in rule.contests_of(config, rule.Gpus(9.0)) if it.field == "recurrence"), None)


@pytest.mark.parametrize(
    ("settings", "usual", "cause"),
    [
        ("model.preset=tiny-qwen3.5", "pallas", None),
        ("model.preset=tiny-nemotron train.recurrence=chunks", "chunks", None),
        ("model.preset=tiny-kimi-linear", "chunks", "no decay for each channel"),
        ("model.preset=tiny-granite-hybrid model.mamba_state=256", "chunks", "up to 128"),
        ("model.preset=tiny-qwen3.5 train.precision=fp16", "chunks", "needs train.precision=bf16"),
    ],
)
def test_the_rule_takes_the_fused_kernel_or_says_why_not(settings, usual, cause):
    contest = contest_of(settings)
    assert contest.usual[0].name == usual
    assert all(cause in notice for notice in contest.notices) and bool(contest.notices) == bool(cause)


def test_the_plan_says_which_layers_have_no_fused_kernel_and_naming_it_is_refused():
    found = planner.plan(load_config("model.preset=tiny-kimi-linear", "train.precision=bf16"), 1, top=1)
    assert "`linear` run plain matmuls" in str(found) and contest_of("model.preset=tiny-lfm2") is None
    with pytest.raises(InputError, match="pallas takes no decay for each channel"):
        contest_of("model.preset=tiny-kimi-linear train.recurrence=pallas")


def test_only_the_layers_whose_heads_are_too_wide_lose_their_attention_kernel():
    class Counting(BlockwiseAttention):
        def forward(self, q, *others):
            widths.add(q.shape[3])
            return super().forward(q, *others)

    widths, settings = set(), ["model.preset=tiny-gemma4", "model.global_head_dim=512", "train.precision=bf16"]
    config = resolve(load_config(*settings, mesh="dp=1"))
    contest = rule.contests_of(config, rule.Gpus(9.0))[0]
    assert contest.usual[0].name == "cudnn" and "heads of 512. Only those layers" in str(planner.plan(config, 1, top=1))
    StepProgram(config, lineup=Lineup(Counting())).trace_step()
    assert widths == {16}


@pytest.mark.slow
def test_the_check_passes_the_kernel_and_finds_one_that_ignores_documents():
    contest, kernel = contest_of(RECURRENT_ONLY), PallasRecurrence(interpret=True)
    mesh, right = jax.sharding.Mesh(jax.devices()[:1], "dp"), Lineup(recurrence=kernel)
    assert contest.check(right, mesh) is None
    leaky = dataclasses.replace(right, recurrence=lambda starts, *arrays: kernel(starts & False, *arrays))
    assert "disagrees with chunks" in contest.check(leaky, mesh)


def test_lora_leaves_mamba_2s_last_matrix_alone_unless_it_is_named():
    def adapted(*settings):
        config = load_config("model.preset=tiny-nemotron", "lora.rank=2", *settings)
        return {name.removesuffix(".lora_a") for name in blueprint_of(config.model, config.tuning).trained}

    assert "mamba.mixer.x" in adapted() and "mamba.mixer.out" not in adapted()
    assert "mamba.mixer.out" in adapted("lora.targets=out_proj")


QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 36}
GEMMA_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA_VISION = GEMMA_VISION | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
PIXTRAL |= {"num_attention_heads": 2, "head_dim": 4, "image_size": 8, "patch_size": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outer", "kind", "vision"),
    [
        ("qwen3_5", "qwen3_5_text", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", QWEN_VISION),
        ("mistral3", "ministral3", PIXTRAL),
        ("llama4", "llama4_text", LLAMA_VISION),
        ("gemma4", "gemma4_text", GEMMA_VISION),
    ],
)
def test_the_text_model_and_its_adapters_come_out_of_a_multimodal_folder(tmp_path, outer, kind, vision):
    text = SHAPE | NEWER[kind] | {"model_type": kind, "pad_token_id": 0, "tie_word_embeddings": False}
    settings = transformers.AutoConfig.for_model(
        outer, text_config=text, vision_config=vision, tie_word_embeddings=False
    )
    base = transformers.AutoModelForImageTextToText.from_config(settings, **EAGER).eval()
    base.save_pretrained(tmp_path / "base")
    model = load_config(f"model.init_from={tmp_path}/base").model
    assert "the vision tower" in " ".join(StoredModel(model).notices)
    assert_logits_match(base, model, stored_weights(model))

    theirs = saved_by_peft(base, tmp_path / "adapter", target_modules=r".*language_model.*\.(q_proj|in_proj_qkv)")
    config = tuning(tmp_path / "base", f"lora.init_from={tmp_path}/adapter")
    assert_same_logits(theirs, config, adapters := read_adapters(config))
    fresh = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base", **EAGER)
    assert_same_logits(
        peft.PeftModel.from_pretrained(fresh, export(config, adapters, tmp_path / "again")), config, adapters
    )
    assert any(np.abs(it).max() > 0 for it in adapters.values())
