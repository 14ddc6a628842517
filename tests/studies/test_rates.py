"""Rates and weight decay by pattern, and muP."""

import jax
import numpy as np
import optax
import pytest
import torch

from jaxtrain.config import load_config, read_saved_config
from jaxtrain.errors import InputError
from jaxtrain.families.registry import all_presets, blueprint_of
from jaxtrain.step.optimizer import BuiltInOptimizer
from jaxtrain.step.program import StepProgram
from tests import reference_model
from tests.layouts import awkward_batch, random_weights, small_config

WIDTHS = (64, 128, 256, 512)


def optimizer_for(config, weights):
    trained = {name: weights[name] for name in blueprint_of(config.model, config.tuning).trained}
    optimizer = BuiltInOptimizer(config, jax.eval_shape(lambda: trained))
    return trained, jax.jit(optimizer.init)(trained), jax.jit(optimizer.update)


def test_patterns_give_what_parameter_groups_give_in_pytorch():
    patterns = "optimizer.lr_scales.embed=10 optimizer.lr_scales.attention.q=0.5 optimizer.lr_scales.self_attn=3"
    config = small_config("dp=1", f"{patterns} optimizer.lr_scales.head=0 optimizer.no_decay=embed,down_proj")
    assert read_saved_config(config.model_dump(mode="json")) == config
    weights, state, update = optimizer_for(config, random_weights(config))
    factors = {"embed": 10, "head": 0} | {f"layers.attention.{it}": 3 for it in ("k", "v", "out")}
    factors["layers.attention.q"] = 1.5
    tensors = {name: torch.tensor(it, requires_grad=True) for name, it in weights.items()}
    groups = [
        {"params": [it], "lr": 0.01 * factors.get(name, 1)}
        | {"weight_decay": 0.1 * (not name.endswith(("embed", "down", "norm")))}
        for name, it in tensors.items()
    ]
    theirs = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in range(3):
        gradients = {name: np.sin(9 * np.array(it) + step) for name, it in weights.items()}
        updates, state = update(gradients, state, weights, 0.01)
        weights = optax.apply_updates(weights, updates)
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[name])
        theirs.step()
    for name, tensor in tensors.items():
        np.testing.assert_allclose(weights[name], tensor.detach(), atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer.lr_scales.embd=2", "optimizer.lr_scales: embd matches none of embed,"),
        ("optimizer.no_decay=embed train.freeze=embed", "optimizer.no_decay: embed matches none of layers"),
        ("optimizer.lr_scales=2", "optimizer.lr_scales.embed=0.5 would work"),
        ("optimizer.lr_scales.embed=-1", "optimizer.lr_scales"),
        ("optimizer.ema=1", "optimizer.ema"),
        ("model.balance_over=batch", "no effect in a dense model"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(InputError, match=message):
        small_config("dp=1", setting)


@pytest.mark.parametrize(
    "setting", ["optimizer.no_decay=embed", "optimizer.lr_scales.embed=2", "model.mup_base_hidden=8"]
)
def test_an_optimizer_of_ones_own_does_not_ignore_them(setting):
    with pytest.raises(InputError, match=setting.partition("=")[0].removesuffix(".embed")):
        StepProgram(small_config("dp=1", setting), optimizer=optax.lion)


def test_an_adapter_goes_by_its_own_name_and_by_its_matrixs():
    config = small_config("dp=1", "lora.rank=2 optimizer.lr_scales.lora_b=16 optimizer.lr_scales.q_proj=0")
    weights, state, update = optimizer_for(config.replace(optimizer={"weight_decay": 0}), random_weights(config))
    updates = update(jax.tree.map(np.ones_like, weights), state, weights, 1.0)[0]
    steps = {name[len("layers.attention.") :]: round(-float(it.mean()), 3) for name, it in updates.items()}
    assert [steps[it] for it in ("q.lora_a", "q.lora_b", "k.lora_a", "k.lora_b")] == [0, 0, 1, 16]


def sizes_after_training(width, settings):
    """The stream's size after three steps, and how far they move it and the logits, by the independent model."""
    shape = f"model.hidden={width} model.heads={width // 16} model.kv_heads={width // 16} model.mlp={2 * width}"
    config = load_config(*f"{shape} model.layers=2 data.seq_len=16 train.global_batch=4 {settings}".split())
    rng, batch = np.random.default_rng(0), awkward_batch(config)
    declared = blueprint_of(config.model).weights.items()
    first = {name: np.float32(it.mean + it.std * rng.standard_normal(it.shape)) for name, it in declared}
    weights, state, update = optimizer_for(config, first)

    def activations(weights):
        tensors, seen = reference_model.as_tensors(jax.tree.map(np.array, weights)), []
        with pytest.MonkeyPatch.context() as patch:
            plain = reference_model.norm
            patch.setattr(reference_model, "norm", lambda model, x, scale: seen.append(x) or plain(model, x, scale))
            logits = reference_model.llama_logits(config.model, tensors, reference_model.with_tensors(batch))[0]
        return [it.detach() for it in (*seen, logits)]

    for _ in range(3):
        gradients = reference_model.reference_answer(config.model, jax.tree.map(np.array, weights), batch).gradients
        updates, state = update(jax.tree.map(np.float32, gradients), state, weights, 1e-3)
        weights = optax.apply_updates(weights, updates)
    before, after = activations(first), activations(weights)
    moves = [new - old for old, new in zip(before, after, strict=True)]
    return [float(it.square().mean().sqrt()) for it in (*after[:-1], *moves)]


@pytest.mark.slow
@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("settings", ["model.tied=false", "model.tied=true", "optimizer.name=muon"])
def test_activations_keep_their_size_over_four_widths_only_under_mup(settings):
    with_mup, without = (
        np.array([sizes_after_training(width, f"{settings} {more}") for width in WIDTHS])
        for more in ("model.mup_base_hidden=64", "")
    )
    assert (with_mup.max(0) / with_mup.min(0))[:-1].max() < 1.5
    # The head's initial values have a part in the logits' move that fades with the width, so this one converges.
    assert (np.diff(with_mup[:, -1]) < 0).all() and with_mup[-1, -1] > 0.8 * with_mup[-2, -1]
    assert (without[-1] / without[0]).max() > 5 and without[-1, -1] > 2 * without[0, -1]


@pytest.mark.parametrize("preset", [name for name in all_presets() if name.startswith("tiny")][::4])
def test_at_its_base_width_a_model_is_unchanged_and_wider_its_matrices_slow_down(preset):
    model = load_config(f"model.preset={preset}").model
    plain, base, wide = (
        blueprint_of(model.model_copy(update={"mup_base_hidden": it})).weights
        for it in (None, model.hidden, model.hidden // 4)
    )
    assert [(it.std, it.mean, it.rate) for it in base.values()] == [(it.std, it.mean, 1) for it in plain.values()]
    matrices = [name for name, it in plain.items() if it.role in ("matrix", "expert")]
    assert {(wide[name].std / plain[name].std, wide[name].rate) for name in matrices} == {(0.5, 0.25)}


def test_gemmas_growing_embedding_and_tied_head_are_made_up_for():
    model = load_config("model.preset=tiny-gemma").model
    weights = blueprint_of(model.model_copy(update={"mup_base_hidden": model.hidden // 4})).weights
    assert (weights["embed"].std, weights["embed"].rate) == (model.init_std / 2, 0.5)
    assert (1 + weights["final_norm"].mean, weights["final_norm"].rate) == (0.5, 0.5)
