"""Kimi Linear: the delta rule with a decay for each channel, and DeepSeek's layers with no rotation among them.

In the names, b is batch, s sequence, d hidden, h heads and k their width.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.families import Family, Reshaped, deepseek, llama, preset, register
from jaxtrain.huggingface.configs.model_types import layer_numbers
from jaxtrain.huggingface.configs.rope import NO_ROPE
from jaxtrain.huggingface.configs.values import integers, shown
from jaxtrain.model import (
    MLP,
    Decoder,
    Embedding,
    Head,
    MixtureOfExperts,
    Operations,
    RMSNorm,
    ShortConvolution,
    Sizes,
    delta_rule,
    keep,
    weight,
)
from jaxtrain.model.parts import sigmoid
from jaxtrain.model.recurrent import Forgetting, delta_heads
from jaxtrain.settings.model import Heads, Taps
from jaxtrain.settings.section import Count, Length, Settings


class KimiLinear(deepseek.LatentSizes):
    """A layer has the delta rule, or DeepSeek's attention with nothing rotated."""

    attention_layers: tuple[Count, ...] = (3,)
    """The layers, counted from 0, that have attention."""
    linear_heads: Heads = 8
    """The delta rule's heads."""
    linear_dim: Length = 16
    """Their width, and that of the latents from which their decays and gates are made."""
    taps: Taps = 4
    """The tokens that the convolution before it spans."""


class DeltaAttention(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        model = sizes.model
        self.width = model.linear_dim
        sizes = sizes.where(heads=model.linear_heads * self.width, latent=self.width)
        self.q, self.k, self.v = (weight(sizes, "hidden heads") for _ in range(3))
        self.q_conv, self.k_conv, self.v_conv = (ShortConvolution(sizes, "heads", model.taps) for _ in range(3))
        self.strength = weight(sizes.where(heads=model.linear_heads), "hidden heads")
        self.step_down, self.gate_down = (weight(sizes, "hidden latent") for _ in range(2))
        self.step_up, self.gate_up = (weight(sizes, "latent heads") for _ in range(2))
        self.forgetting = Forgetting(sizes, model.linear_heads, self.width)
        self.norm = RMSNorm(sizes, "latent")
        self.out = weight(sizes, "heads hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        q, k, v, strength = ops.project_in(x_bsd, self.q, self.k, self.v, self.strength)
        (step,) = ops.project_in(ops.project(x_bsd, self.step_down), self.step_up)
        (gate,) = ops.project_in(ops.project(x_bsd, self.gate_down), self.gate_up)
        convolutions = self.q_conv, self.k_conv, self.v_conv
        q, k, v = (it.astype(x_bsd.dtype) for it in delta_heads((q, k, v), convolutions, (self.width, self.width), ops))
        log_decay_bshk, strength_bsh = self.forgetting(step)[1], sigmoid(strength.astype(jnp.float32))
        out_bshk = self.norm(ops.recur(delta_rule, [q, k, log_decay_bshk, strength_bsh, v]))
        gated = (out_bshk.reshape(gate.shape) * sigmoid(gate.astype(jnp.float32))).astype(x_bsd.dtype)
        return ops.project_out(keep(gated, "cheap"), self.out)


def build(sizes: Sizes) -> Decoder:
    model, dense = sizes.model, MLP(sizes.where(mlp=sizes.model.dense_mlp))
    mixers = {"layers": deepseek.LatentAttention(sizes, rotates=False), "linear": DeltaAttention(sizes)}

    def block(kind: str, is_dense: bool) -> nnx.Module:
        return llama.Block(sizes, mixers[kind], dense if is_dense else MixtureOfExperts(sizes, rated_by=2))

    kinds = ["layers" if layer in model.attention_layers else "linear" for layer in range(model.layers)]
    groups = llama.groups_of(kinds, range(model.dense_layers), block)
    return Decoder(embed=Embedding(sizes), final_norm=RMSNorm(sizes), head=Head(sizes), **groups)


PRESETS = {
    "tiny-kimi-linear": preset(
        (4, 128, 8, 8, 128, 257), (32, 128), 3e-3, "fp32", experts=8, head_dim=24, rope_dim=8, **deepseek.ROUTING
    )
}


def _tensors(forget_gate: str, conv: str) -> dict[str, Any]:
    names: dict[str, Any] = {f"attention.{it}_conv": f"self_attn.{conv.format(it)}.weight" for it in "qkv"}
    for ours, theirs in {"step": f"{forget_gate}f", "gate": "g"}.items():
        names[f"attention.{ours}_down"] = f"self_attn.{theirs}_a_proj.weight"
        names[f"attention.{ours}_up"] = f"self_attn.{theirs}_b_proj.weight"
    rates = Reshaped(f"self_attn.{forget_gate}A_log", lambda model, rate_h: rate_h[None, None, :, None])
    names |= {
        "attention.forgetting.log_rate": rates,
        "attention.forgetting.step_bias": f"self_attn.{forget_gate}dt_bias",
    }
    names |= {"attention.strength": "self_attn.b_proj.weight", "attention.norm": "self_attn.o_norm.weight"}
    return deepseek.LATENT_TENSORS | names


_PUBLISHED = _tensors("", "{}_conv1d") | llama.MIXTRAL_TENSORS
_PUBLISHED |= {
    name: tensor.replace("mlp.", "block_sparse_moe.")
    for name, tensor in deepseek.TENSORS.items()
    if name.startswith(("mlp.shared.", "mlp.balance_bias"))
}
# transformers saves the dense layers under the experts' name too.
_SAVED = _PUBLISHED | {f"mlp.{it}": f"block_sparse_moe.{it}_proj.weight" for it in ("gate", "up", "down")}
# transformers' own names, and the publisher's, under which it saves them.
_ALIASES = {"norm_topk_prob": "moe_renormalize", "n_group": "num_expert_group", "n_routed_experts": "num_experts"}
_ALIASES |= {"num_experts_per_tok": "num_experts_per_token", "n_shared_experts": "num_shared_experts"}
_LINEAR_KEYS = {"linear_heads": "linear_num_heads", "linear_dim": "linear_head_dim", "taps": "linear_conv_kernel_dim"}
_NESTED = dict(zip(_LINEAR_KEYS.values(), ("num_heads", "head_dim", "short_conv_kernel_size"), strict=True))
_KEYS = {ours: _ALIASES.get(it, it) for ours, it in deepseek.DEEPSEEK_V3.keys.items() if ours != "rope_interleaved"}


def _respell(found: Settings) -> Settings:
    """The publisher's `linear_attn_config` counts layers from 1."""
    if not isinstance(nested := found.get("linear_attn_config") or {}, dict):
        raise InputError(f"linear_attn_config is {shown(nested)}. It must be a JSON object.")
    layers = layer_numbers(found)
    attending = [n - 1 for n in integers(nested, "full_attn_layers")] if "kda_layers" in nested else layers[4::4]
    kinds = found.get("layer_types") or ["full_attention" if n in attending else "linear_attention" for n in layers]
    return (
        {published: found[own] for own, published in _ALIASES.items() if published not in found and own in found}
        | {key: nested[inner] for key, inner in _NESTED.items() if inner in nested}
        | {"layer_types": kinds, "max_position_embeddings": found.get("model_max_length", 2**20)}
        | deepseek.read_mlp_types(found)
    )


def _write(model: KimiLinear) -> Settings:
    nested = {_NESTED[key]: getattr(model, ours) for ours, key in _LINEAR_KEYS.items()}
    nested["full_attn_layers"] = [n + 1 for n in range(model.layers) if n in model.attention_layers]
    nested["kda_layers"] = [n + 1 for n in range(model.layers) if n not in model.attention_layers]
    return {"linear_attn_config": nested} | deepseek.write_head_widths(model) | deepseek.write_mlp_types(model)


KIMI_LINEAR = dataclasses.replace(
    deepseek.DEEPSEEK_V3,
    name="kimi_linear",
    architecture="KimiLinearForCausalLM",
    spellings=(_PUBLISHED, _SAVED, _tensors("forget_gate.", "conv1d") | llama.FUSED_EXPERTS),
    keys=_KEYS | _LINEAR_KEYS,
    defaults={**deepseek.DEEPSEEK_V3.defaults, "num_nextn_predict_layers": 0, "rms_norm_eps": 1e-5, "q_lora_rank": None}
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.446}
    | {"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4},
    only={"moe_router_activation_func": ("sigmoid",), "moe_layer_freq": (1,), "mla_use_nope": (True,)},
    dropped=("auto_map", "num_local_experts", *_ALIASES),
    layer_types={"full_attention": "attention_layers", "linear_attention": None},
    respell=_respell,
    read=lambda found: deepseek.read_latent_attention(found) | NO_ROPE,
    write=_write,
)

register(Family("kimi-linear", build, KimiLinear, PRESETS, (KIMI_LINEAR,)))
