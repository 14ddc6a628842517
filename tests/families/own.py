"""Families from outside the package, each with a plain PyTorch twin that shares no code with it."""

import runpy
from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from torch.nn.functional import layer_norm

from jaxtrain.families import Family, ModelConfig, register
from jaxtrain.families.llama import Block
from jaxtrain.model import MLP, Attention, Decoder, Embedding, Head, Layers, MixtureOfExperts, RMSNorm, weight
from tests import reference_model as plain

EXAMPLES = Path(__file__).parents[2] / "examples"
runpy.run_path(str(EXAMPLES / "heron.py"))


def decoder(sizes, layer):
    layers = Layers(layer, sizes.model.layers)
    return Decoder(embed=Embedding(sizes), layers=layers, final_norm=RMSNorm(sizes), head=Head(sizes))


def heron_logits(model, weights, batch):
    def norm(w, name, x):
        return layer_norm(x, x.shape[-1:], w[f"{name}.scale"], w[f"{name}.bias"], model.norm_eps)

    def mlp(w, name, x, expert=...):
        return (x @ w[f"{name}.up"][expert]).relu().square() @ w[f"{name}.down"][expert]

    x, reports = weights["embed"][batch["inputs"]], []
    for layer, w in enumerate(plain.each_layer(weights)):
        normed = norm(w, "attention_norm", x)
        q, k, v = ((normed @ w[f"attention.{name}"]).unflatten(-1, (-1, model.head_dim)) for name in "qkv")
        if layer % 2 == 0:
            q, k = (plain.rotate(model, each, batch["positions"]) for each in (q, k))
        out = plain.attend(q, k, v, batch, None if layer % 2 else model.local_window, sinks=w["attention.sinks"])
        x = x + (out * (normed @ w["attention.gate"]).sigmoid()) @ w["attention.out"]
        if model.experts:
            out, report = plain.mixture(model, w, norm(w, "mlp_norm", x), batch["segments"] > 0, mlp)
            x, reports = x + out, [*reports, report]
        else:
            x = x + mlp(w, "mlp", norm(w, "mlp_norm", x))
    return norm(weights, "final_norm", x) @ weights["embed" if model.tied else "head"].T, reports


class DenseFirst(ModelConfig):
    dense_layers: int = 1


def dense_first(sizes):
    model = sizes.model
    return Decoder(
        embed=Embedding(sizes),
        dense=Layers(Block(sizes, Attention(sizes), MLP(sizes.where(mlp=2 * model.mlp))), model.dense_layers),
        layers=Layers(Block(sizes, Attention(sizes), MixtureOfExperts(sizes)), model.layers - model.dense_layers),
        final_norm=RMSNorm(sizes),
        head=Head(sizes),
    )


class EveryOption(nnx.Module):
    """Unmarked and stock matmuls, a matrix with no hidden axis, a sum over heads, and attention's other options."""

    def __init__(self, sizes):
        self.head_dim, self.width = sizes.model.head_dim, sizes["heads"]
        values = sizes.where(latent=10, kv_heads=6 * sizes.model.kv_heads, heads=6 * sizes.model.heads)
        self.narrow = nnx.Linear(sizes["hidden"], 10, rngs=sizes.rngs)
        self.mix = weight(values, "latent latent")
        self.q, self.k = weight(sizes, "hidden heads"), weight(sizes, "hidden kv_heads")
        self.v, self.out = weight(values, "latent kv_heads"), weight(values, "heads hidden")

    def __call__(self, x, ops):
        q, k = ops.project_in(x, self.q, self.k)
        (v,) = ops.project_in(jnp.tanh(self.narrow(x) @ self.mix[...]).astype(x.dtype), self.v)
        q = q / jnp.sqrt(ops.sum_over("heads", (q * q).sum(-1, keepdims=True)) / self.width + 1e-6)
        q, k, v = (
            each.reshape(*each.shape[:2], -1, size) for each, size in ((q, self.head_dim), (k, self.head_dim), (v, 6))
        )
        out = ops.attend(q, k, v, window=5, scale=0.9, soft_cap=1.5)
        ops.report("spread", jnp.where(ops.is_token, (x * x).mean(-1), 0).sum(), loss_weight=0.1)
        return x + ops.project_out(out.reshape(*out.shape[:2], -1), self.out)


def every_option(sizes):
    layers = Layers(EveryOption(sizes), sizes.model.layers)
    return Decoder(
        embed=Embedding(sizes, 3.0), layers=layers, final_norm=RMSNorm(sizes, offset=1), head=Head(sizes, 2.0)
    )


def every_option_logits(model, weights, batch):
    x, spreads = 3 * weights["embed"][batch["inputs"]], []
    for w in plain.each_layer(weights):
        q, v = x @ w["q"], ((x @ w["narrow.kernel"] + w["narrow.bias"]) @ w["mix"]).tanh() @ w["v"]
        q = (q / (q.square().mean(-1, keepdim=True) + 1e-6).sqrt()).unflatten(-1, (-1, model.head_dim))
        k, v = (x @ w["k"]).unflatten(-1, (-1, model.head_dim)), v.unflatten(-1, (-1, 6))
        spreads.append({"extra_loss": 0.1 * x.square().mean(-1)[batch["segments"] > 0].mean()})
        x = x + plain.attend(q, k, v, batch, 5, scale=0.9, soft_cap=1.5) @ w["out"]
    logits = plain.norm(model, x, 1 + weights["final_norm"]) @ weights["embed" if model.tied else "head"].T
    return 2 * (logits / 2).tanh(), spreads


register(Family("dense-first", dense_first, DenseFirst))
register(Family("every-option", every_option))
plain.LOGITS |= {"heron": heron_logits, "dense-first": plain.llama_logits, "every-option": every_option_logits}
