"""The update: optimizers, clipping, precisions, and the steps that must change nothing."""

import jax
import numpy as np
import pytest
import torch

from jaxtrain.engine.verification import compare
from jaxtrain.families.registry import blueprint_of
from jaxtrain.step.loss_scale import GROWTH_INTERVAL, LossScale
from jaxtrain.step.program import StepProgram
from tests.layouts import answer_of, awkward_batch, check, place_weights, placed, random_weights, small_config
from tests.reference_model import as_tensors, forward, reference_answer


def start(config):
    program = StepProgram(config)
    return program, program.init_state(place_weights(program, random_weights(config)))


def portable(program, state):
    return {name: np.asarray(program.placement.to_portable(name, w)) for name, w in state.weights.items()}


def assert_same_change(found, expected, before):
    for name in before:
        change = expected[name] - before[name]
        assert np.linalg.norm(found[name] - expected[name]) <= 1e-3 * np.linalg.norm(change), name


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=1", ""),
        pytest.param("dp=3,tp=4", "model.kv_heads=1 parallel.zero=0 train.micro_batch=1", marks=pytest.mark.slow),
        pytest.param("dp=3,pp=2", "model.tied=true parallel.zero=3 model.layers=3", marks=pytest.mark.slow),
    ],
)
def test_three_clipped_adamw_steps_match_pytorch(mesh, settings):
    config = small_config(mesh, f"train.global_batch=6 optimizer.clip_norm=0.5 optimizer.eps=1e-6 {settings}")
    program, state = start(config)
    tensors = as_tensors(random_weights(config))
    groups = [{"params": [tensor], "weight_decay": 0.0 if "norm" in name else 0.1} for name, tensor in tensors.items()]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-6)
    for step in range(3):
        batch = awkward_batch(config, step)
        state, metrics = program.step(state, placed(program, batch), 0.01)
        optimizer.zero_grad()
        forward(config.model, tensors, batch)[1].backward()
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), 0.5).item()
        optimizer.step()
        assert norm > 0.5
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    expected = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    assert_same_change(portable(program, state), expected, random_weights(config))


@pytest.mark.slow
def test_muon_takes_each_matrix_by_its_role_and_true_shape():
    settings = "optimizer.name=muon optimizer.weight_decay=0 optimizer.eps=1e-6 optimizer.clip_norm=0 model.experts=2"
    config = small_config("dp=3,tp=2", f"{settings} model.kv_heads=1 model.top_k=2 train.global_batch=6")
    (program, state), batch, before = start(config), awkward_batch(config), random_weights(config)
    state, _ = program.step(state, placed(program, batch), 0.01)

    def orthogonalised(gradient):
        left, values, right = np.linalg.svd(gradient, full_matrices=False)
        values /= np.linalg.norm(values, axis=-1, keepdims=True)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        return left * values[..., None, :] @ right * 0.2 * max(gradient.shape[-2:]) ** 0.5

    expected = {}
    for name, gradient in reference_answer(config.model, before, batch).gradients.items():
        by_muon = blueprint_of(config.model).weights[name].role in ("matrix", "expert")
        expected[name] = before[name] - 0.01 * (
            orthogonalised(gradient) if by_muon else gradient / (abs(gradient) + 1e-6)
        )
    assert_same_change(portable(program, state), expected, before)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_weight_decay_goes_by_role(name):
    settings = f"optimizer.name={name} model.layers=1 model.experts=2 model.qkv_bias=true model.qk_norm=true"
    config = small_config("dp=1", settings)
    optimizer, weights = StepProgram(config).optimizer, random_weights(config)
    weights = {key: weights[key] for key in blueprint_of(config.model).trained}
    zeros = jax.tree.map(np.zeros_like, weights)
    updates, _ = jax.jit(lambda: optimizer.update(zeros, optimizer.init(weights), weights, 0.5))()
    spared = {key for key in weights if "norm" in key or "bias" in key}
    assert any("bias" in key for key in spared) and "layers.mlp.router" in weights.keys() - spared
    for key, weight in weights.items():
        np.testing.assert_allclose(updates[key], -0.5 * 0.1 * weight * (key not in spared), rtol=1e-6, err_msg=key)


@pytest.mark.slow
def test_empty_and_overflowing_steps_leave_the_state_alone():
    config = small_config("dp=2", "train.precision=fp16")
    (program, state), batch = start(config), awkward_batch(config)

    def step(state, batch, scale):
        state = state._replace(loss_scale=jax.device_put(LossScale(np.float32(scale), np.int32(0))))
        before = jax.tree.map(np.array, state[:2])
        after, metrics = program.step(state, placed(program, batch), 0.01)
        assert state.weights["embed"].is_deleted(), "the state's memory is reused"
        unchanged = jax.tree.all(jax.tree.map(np.array_equal, before, after[:2]))
        return after, metrics, unchanged

    state, metrics, unchanged = step(state, batch | {"targets": np.full_like(batch["targets"], -100)}, 256)
    assert (unchanged, metrics["applied"], metrics["labels"], metrics["loss"]) == (True, False, 0, 0)
    state, metrics, unchanged = step(state, batch, 2**30)
    assert (unchanged, metrics["applied"], state.loss_scale.scale) == (True, False, 2**29)
    state, metrics, unchanged = step(state, batch, 256)
    assert (unchanged, metrics["applied"], state.loss_scale.scale) == (False, True, 256)
    expected = reference_answer(config.model, random_weights(config), batch)
    assert metrics["grad_norm"] == pytest.approx(expected.grad_norm, rel=0.01)


def test_the_loss_scale_doubles_after_a_run_of_finite_steps():
    def after(finite_steps):
        return tuple(LossScale(np.float32(8), np.int32(finite_steps)).after(np.True_))

    assert after(5) == (8, 6)
    assert after(GROWTH_INTERVAL - 1) == (16, 0)


@pytest.mark.slow
@pytest.mark.parametrize("dp", [1, 2])
def test_bf16_error_does_not_grow_with_512_micro_batches(dp):
    settings = "train.precision=bf16 train.micro_batch=1 model.layers=1 data.seq_len=4"
    config = small_config("dp=1", f"{settings} train.global_batch=1")
    row = awkward_batch(config)
    once = answer_of(StepProgram(config), row)
    many = {key: np.repeat(value, 512 * dp, axis=0) for key, value in row.items()}
    summed = answer_of(StepProgram(small_config(f"dp={dp}", f"{settings} train.global_batch={512 * dp}")), many)
    assert max(compare("", summed, once).errors.values()) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "rounding"), [("bf16", 0.03), ("fp16", 0.004), ("fp8", 0.3)])
def test_each_precision_composes_with_the_axes(precision, rounding):
    settings = f"train.precision={precision} parallel.schedule=zero_bubble parallel.zero=3 model.init_std=0.05"
    assert 1e-4 < max(check(small_config("pp=2,tp=2,cp=2", settings)).errors.values()) < rounding


def test_the_users_xla_flags_win_over_our_compiler_options(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=256")
    options = StepProgram(small_config("dp=1", "")).compiler_options
    assert "xla_cpu_prefer_vector_width" not in options
    assert options["xla_backend_optimization_level"] == 1


def test_fp32_takes_no_reciprocal_root_from_the_cpus_own_approximation():
    options = StepProgram(small_config("dp=1", "train.precision=fp32")).compiler_options
    x = np.random.default_rng(0).uniform(0.1, 100, 4096).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(jax.lax.rsqrt, compiler_options=options)(x), 1 / np.sqrt(x))
