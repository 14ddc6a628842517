"""Families that use the stream, rounds and recurrences, each with a plain PyTorch twin that shares no code with it."""

import runpy

import jax.numpy as jnp
import torch
from flax import nnx

from jaxtrain.families import Family, register
from jaxtrain.model import MLP, Decoder, Embedding, Head, Layers, RMSNorm, weight
from tests import reference_model as plain
from tests.families.own import EXAMPLES

EXAMPLE = runpy.run_path(str(EXAMPLES / "hybrid.py"))


def layers_of(weights, groups):
    """Each layer's group and weights, given each layer's group."""
    for layer, group in enumerate(groups):
        own = {name.removeprefix(f"{group}."): it for name, it in weights.items() if name.startswith(f"{group}.")}
        yield group, {name: stack[groups[:layer].count(group)] for name, stack in own.items()}


def recurrent(model, w, x, positions):
    q, k, raw = (x @ w[f"mixer.{name}"] for name in "qkv")
    goes_on, decay = (positions > 0).double(), (x @ w["mixer.decay"] + 2).sigmoid()
    v = raw * w["mixer.taps"][:, 0] + raw.roll(1, 1) * goes_on[..., None] * w["mixer.taps"][:, 1]
    q, k, v = (each.unflatten(-1, (-1, model.head_dim, 1)) for each in (q, k, v))
    k = k / (k.square().sum(-2, keepdim=True) + 1e-6).sqrt()
    state, out = 0 * k[:, 0] @ v[:, 0].mT, []
    for t in range(x.shape[1]):
        kept = state * (goes_on[:, t, None] * decay[:, t])[..., None, None]
        state = kept - k[:, t] @ k[:, t].mT @ kept + k[:, t] @ v[:, t].mT
        out.append((q[:, t].mT @ state).flatten(1))
    return torch.stack(out, 1) @ w["mixer.out"]


def plover_logits(model, weights, batch):
    groups = [{"R": "recurrent", "A": "attending"}[kind] for kind in (model.pattern * model.layers)[: model.layers]]
    x, carried, reports = weights["embed"][batch["inputs"]], 0, []
    for group, w in layers_of(weights, groups):
        normed = plain.norm(model, x, w["mixer_norm"])
        if group == "recurrent":
            x = x + recurrent(model, w, normed, batch["positions"])
        else:
            q, k, v = ((normed @ w[f"mixer.{name}"]).unflatten(-1, (-1, model.head_dim)) for name in "qkv")
            q, k = (plain.rotate(model, each, batch["positions"]) for each in (q, k))
            x, carried = x + plain.attend(q, k, v + carried, batch) @ w["mixer.out"], v
        normed = plain.norm(model, x, w["mlp_norm"])
        if model.experts:
            out, report = plain.mixture(model, w, normed, batch["segments"] > 0)
            x, reports = x + out, [*reports, report]
        else:
            x = x + plain.swiglu(w, "mlp", normed)
    return plain.norm(model, x, weights["final_norm"]) @ weights["embed" if model.tied else "head"].T, reports


class TwoTables(Embedding):
    """With a second table, a matrix, the positions, and a step that is not linear."""

    def __init__(self, sizes):
        super().__init__(sizes)
        self.side = weight(sizes.where(side=6), "vocab side", "embedding")
        self.widen = weight(sizes.where(side=6), "side hidden")

    def __call__(self, ops):
        x, side = ops.look_up(self.weight), ops.look_up(self.side)
        return jnp.stack([x, jnp.tanh(x + side @ self.widen[...] + jnp.sin(ops.positions)[..., None])], 2), side


class OnOneLane(nnx.Module):
    def __init__(self, sizes, lane):
        self.lane, self.mlp = lane, MLP(sizes.where(mlp=sizes["mlp"] * (1 + lane)))

    def __call__(self, stream, ops):
        lanes, side = stream
        return lanes.at[:, :, self.lane].add(self.mlp(jnp.tanh(lanes.sum(2)), ops) * side[..., :1]), side


class Fold(RMSNorm):
    def __call__(self, stream):
        return super().__call__(stream[0].sum(2))


class ProjectingHead(Head):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.turn = weight(sizes.where(turned=sizes["hidden"]), "hidden turned")

    def __call__(self, x):
        return jnp.tanh(x @ self.turn[...])


def own_ends(sizes):
    """One layer in a band of its own, and then two groups in turn."""
    odd = range(1, sizes.model.layers, 2)
    return Decoder(
        embed=TwoTables(sizes),
        odd=Layers(OnOneLane(sizes, 1), len(odd), at=odd),
        first=Layers(OnOneLane(sizes, 0), 1),
        even=Layers(OnOneLane(sizes, 0), sizes.model.layers - len(odd) - 1),
        final_norm=Fold(sizes),
        head=ProjectingHead(sizes),
    )


def own_ends_logits(model, weights, batch):
    x, side = weights["embed"][batch["inputs"]], weights["embed.side"][batch["inputs"]]
    x = x + (x + side @ weights["embed.widen"] + batch["positions"][..., None].double().sin()).tanh()
    for _, w in layers_of(weights, ["first", *(["odd", "even"] * model.layers)][: model.layers]):
        x = x + plain.swiglu(w, "mlp", x.tanh()) * side[..., :1]
    x = (plain.norm(model, x, weights["final_norm"]) @ weights["head.turn"]).tanh()
    return x @ weights["embed" if model.tied else "head"].T, []


register(Family("own-ends", own_ends))
plain.LOGITS |= {"plover": plover_logits, "own-ends": own_ends_logits}
