"""The model written the plainest way, in PyTorch and fp64: whole matrices, every expert on every token, autodiff.

It shares no code with jaxtrain, and `tests/model/test_transformers.py` holds it to `transformers`.
"""

import numpy as np
import torch
from torch.nn.functional import cross_entropy, one_hot, silu

from jaxtrain.engine.verification import Answer


def norm(model, x, scale):
    return x / (x.square().mean(-1, keepdim=True) + model.norm_eps).sqrt() * scale


def rotate(model, x, positions):
    half = model.head_dim // 2
    angles = positions[..., None, None] * model.rope_base ** -(torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attend(q, k, v, batch, window=None, scale=None, soft_cap=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    visible = (batch["segments"][:, :, None] == batch["segments"][:, None]).tril()
    visible = visible.triu(1 - window) if window else visible
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).masked_fill(~visible[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.shape[1]], v).flatten(2)


def attention(model, w, x, batch, layer):
    def heads(name):
        out = (x @ w[f"attention.{name}"] + w.get(f"attention.{name}_bias", 0)).unflatten(-1, (-1, model.head_dim))
        if name != "v":
            out = norm(model, out, w[f"attention.{name}_norm"]) if model.qk_norm else out
            out = rotate(model, out, batch["positions"])
        return out

    window = None if layer in model.global_layers else model.sliding_window
    return attend(heads("q"), heads("k"), heads("v"), batch, window) @ w["attention.out"]


def swiglu(w, name, x, expert=...):
    return (silu(x @ w[f"{name}.gate"][expert]) * (x @ w[f"{name}.up"][expert])) @ w[f"{name}.down"][expert]


def mixture(model, w, x, real, mlp=swiglu):
    logits = x @ w["mlp.router"]
    scores = logits.softmax(-1) if model.router == "softmax" else logits.sigmoid()
    groups = (scores + w["mlp.balance_bias"]).detach().unflatten(-1, (model.expert_groups, -1))
    ratings = groups.topk(max(1, model.top_k // model.top_groups)).values.sum(-1)
    allowed = one_hot(ratings.topk(model.top_groups).indices, model.expert_groups).sum(-2).bool()
    chosen = groups.masked_fill(~allowed[..., None], -torch.inf).flatten(2).topk(model.top_k).indices
    picks = one_hot(chosen, model.experts).sum(-2)
    gates = scores * picks / ((scores * picks).sum(-1, keepdim=True) if model.normalize_top_k else 1)
    out = sum(gates[..., e, None] * mlp(w, "mlp.experts", x, e) for e in range(model.experts)) * model.router_scale
    if model.shared_experts:
        out = out + swiglu(w, "mlp.shared", x)
    balance = 0
    for row in torch.nonzero(real.any(1))[:, 0]:
        counted = picks[real] if model.balance_over == "batch" else picks[row, real[row]]
        fractions = counted.double().mean(0) * model.experts / model.top_k
        probabilities = (scores / scores.sum(-1, keepdim=True))[row, real[row]].mean(0)
        balance = balance + fractions @ probabilities * real[row].sum() / real.sum()
    z_loss = logits.logsumexp(-1)[real].square().mean()
    extra = model.balance_loss * balance + model.router_z_loss * z_loss
    return out, {"balance_loss": balance, "router_z_loss": z_loss, "load": picks[real].sum(0), "extra_loss": extra}


def each_layer(weights):
    for group in ("dense.", "layers."):
        stacks = {name.removeprefix(group): stack for name, stack in weights.items() if name.startswith(group)}
        yield from (dict(zip(stacks, layer, strict=True)) for layer in zip(*stacks.values(), strict=True))


def llama_logits(model, weights, batch):
    x, reports = weights["embed"][batch["inputs"]], []
    for layer, w in enumerate(each_layer(weights)):
        x = x + attention(model, w, norm(model, x, w["attention_norm"]), batch, layer)
        if "mlp.router" in w:
            out, report = mixture(model, w, norm(model, x, w["mlp_norm"]), batch["segments"] > 0)
            reports.append(report)
        else:
            out = swiglu(w, "mlp", norm(model, x, w["mlp_norm"]))
        x = x + out
    return norm(model, x, weights["final_norm"]) @ weights["embed" if model.tied else "head"].T, reports


# By family: the logits, and what each layer reports.
LOGITS = {"llama": llama_logits}


def with_tensors(batch):
    return {key: torch.as_tensor(value) for key, value in batch.items()}


def forward(model, weights, batch, token_loss=None):
    """The cross-entropy, the whole objective, and what the routers report."""
    batch = with_tensors(batch)
    logits, reports = LOGITS[model.family](model, weights, batch)
    loss = objective = cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
    if token_loss:
        labelled, targets = logits[batch["targets"] >= 0], batch["targets"][batch["targets"] >= 0]
        objective = token_loss(-cross_entropy(labelled, targets, reduction="none"), labelled.logsumexp(-1)).mean()
    metrics = {key: sum(report.get(key, 0) for report in reports) for key in ("balance_loss", "router_z_loss")}
    metrics["expert_load"] = [report.get("load") for report in reports]
    return loss, objective + sum(report["extra_loss"] for report in reports), metrics


def as_tensors(weights):
    return {name: torch.tensor(weight, dtype=torch.float64, requires_grad=True) for name, weight in weights.items()}


def reference_answer(model, weights, batch, token_loss=None):
    tensors = as_tensors(weights)
    loss, objective, _ = forward(model, tensors, batch, token_loss)
    objective.backward()
    gradients = {name: 0 * weights[name] if t.grad is None else t.grad.numpy() for name, t in tensors.items()}
    return Answer(loss.item(), np.sqrt(sum((gradient**2).sum() for gradient in gradients.values())), gradients)
