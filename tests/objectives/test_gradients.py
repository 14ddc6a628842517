"""Objectives from outside the package, against autodiff through whole logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtrain.objectives import Column, Objective, register
from jaxtrain.schedules import NAMES
from tests.layouts import awkward_batch, small_config
from tests.objectives.own import TILTED, as_answer, assert_objective_matches, in_torch, tilted_loss

EXPERTS = "model.experts=4 model.top_k=2 model.balance_loss=0 model.router_z_loss=0"


def unrolled(model, weights, batch):
    """The log-probabilities of a Llama with experts, a layer and an expert at a time."""

    def norm(x, scale):
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + model.norm_eps) * scale

    def heads(x, turns=True):
        x, half = x.reshape(*x.shape[:2], -1, model.head_dim), model.head_dim // 2
        angles = turns * batch["positions"][..., None, None] * model.rope_base ** -(np.arange(half) / half)
        a, b, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).repeat(model.heads // x.shape[2], 2)

    visible = np.tril(batch["segments"][:, :, None] == batch["segments"][:, None])[:, None]
    x = weights["embed"][batch["inputs"]]
    for layer in range(model.layers):
        w = {name.removeprefix("layers."): it[layer] for name, it in weights.items() if name.startswith("layers.")}
        h = norm(x, w["attention_norm"])
        q, k, v = heads(h @ w["attention.q"]), heads(h @ w["attention.k"]), heads(h @ w["attention.v"], turns=False)
        scores = jnp.where(visible, jnp.einsum("bqhd,bkhd->bhqk", q, k) / model.head_dim**0.5, -jnp.inf)
        x += jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(*x.shape[:2], -1) @ w["attention.out"]
        h = norm(x, w["mlp_norm"])
        shares = jax.nn.softmax(h @ w["mlp.router"])
        gates = shares * jax.nn.one_hot(jax.lax.top_k(shares + w["mlp.balance_bias"], 2)[1], model.experts).sum(-2)
        for expert in range(model.experts):
            gate, up, down = (w[f"mlp.experts.{name}"][expert] for name in ("gate", "up", "down"))
            x += (gates / gates.sum(-1, keepdims=True))[..., expert, None] * ((jax.nn.silu(h @ gate) * (h @ up)) @ down)
    return jax.nn.log_softmax(norm(x, weights["final_norm"]) @ weights["head"].T)


def in_jax(config, weights, batch):
    class Places:
        """Stands in for the log-probabilities, in which the loss is linear, to find each one's factor."""

        def __getitem__(self, place):
            factors = np.zeros(fixed.shape, np.float32)
            factors[place] = 1
            return factors

    forward = jax.jit(lambda weights: unrolled(config.model, weights, batch))
    fixed = np.asarray(forward(weights))
    factors = tilted_loss(batch, Places(), fixed)
    gradients = jax.jit(jax.grad(lambda weights: (forward(weights) * factors).sum()))(weights)
    return as_answer(batch, fixed, jax.device_get(gradients))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", NAMES[::-1])
@pytest.mark.sampled(every=6)
def test_the_example_matches_an_unrolled_jax_grad_on_five_axes(schedule):
    settings = f"{TILTED} {EXPERTS} model.layers=4 parallel.zero=3 parallel.schedule={schedule} train.micro_batch=1"
    assert_objective_matches(small_config("dp=2,tp=2,cp=2,pp=2,ep=2", settings), in_jax)


@register
class Taught(Objective):
    """As in distillation: a loss over several ids for each token. Its weights depend on the order of the tokens."""

    name = "taught"
    columns = {"ids": Column(np.int32, (3,), scored=True), "shares": Column(np.float32, (3,))}

    def weigh(self, row, score, total):
        return jnp.cumsum(row["inputs"] % 3 - 1) / total(1), {}

    def token_loss(self, log_prob, log_z, token):
        return -(token["shares"] * token["ids"]).sum() - jnp.exp(token["ids"][0]) * log_prob


def taught_loss(batch, log_probs, fixed):
    rows = (batch["segments"] > 0).any(1).sum()
    weights = torch.tensor((batch["inputs"] % 3 - 1).cumsum(1) / rows)
    scored = log_probs.gather(-1, torch.tensor(batch["ids"]))
    own = log_probs.gather(-1, torch.tensor(batch["targets"].clip(0))[..., None])[..., 0]
    losses = -(torch.tensor(batch["shares"]) * scored).sum(-1) - scored[..., 0].exp() * own
    return (weights * losses)[torch.tensor(batch["targets"] >= 0)].mean()


@pytest.mark.slow
def test_a_loss_over_several_ids_with_weights_that_depend_on_order_and_on_padded_rows():
    settings = "train.objective=taught model.layers=1 train.global_batch=5 train.pad_batch=true"
    config, draw = small_config("dp=2,tp=2,cp=2", settings), np.random.default_rng(0)
    batch = awkward_batch(config) | {"ids": draw.integers(67, size=(5, 16, 3)), "shares": draw.random((5, 16, 3))}
    batch["ids"][0, :, 1] = batch["ids"][0, :, 2] = batch["targets"][0].clip(0)
    assert_objective_matches(config, functools.partial(in_torch, loss=taught_loss), batch)
