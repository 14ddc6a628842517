"""Qwen3.5 and Qwen3-Next: three layers in four have the gated delta rule, and the fourth has attention with a gate.

In the names, b is batch, s sequence, d hidden, h heads, and k and v the widths of a key and a value.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from pydantic import model_validator

from jaxtrain.families import Family, ModelConfig, ModelType, llama, preset, qwen2_moe, register
from jaxtrain.huggingface.configs.model_types import layer_numbers
from jaxtrain.huggingface.configs.predictors import PredictorNames
from jaxtrain.huggingface.configs.values import positive
from jaxtrain.model import (
    MLP,
    Attention,
    Decoder,
    Embedding,
    Head,
    Operations,
    RMSNorm,
    ShortConvolution,
    Sizes,
    delta_rule,
    keep,
    weight,
)
from jaxtrain.model.parts import sigmoid, silu
from jaxtrain.model.recurrent import Forgetting, delta_heads
from jaxtrain.settings.model import Heads, Taps, check_divides, check_leaves_experts
from jaxtrain.settings.section import Count, Length, Settings

# These models store how far a norm's scale is from 1, but for the norm after the delta rule.
norm = functools.partial(RMSNorm, offset=1.0)


class Qwen35(ModelConfig):
    """A layer has attention or the gated delta rule. With experts, every token also passes through a gated one."""

    attention_layers: tuple[Count, ...] = (3,)
    """The layers, counted from 0, that have attention."""
    linear_heads: Heads = 16
    """The delta rule's value heads."""
    linear_key_heads: Heads = 8
    """Its query and key heads; must divide `linear_heads`."""
    linear_key_dim: Length = 16
    """Width of its queries and keys."""
    linear_value_dim: Length = 16
    """Width of its values."""
    taps: Taps = 4
    """The tokens that the convolution before it spans."""
    by_key_head: bool = False
    """Whether its projections are fused in two matrices, one key head after another, as in Qwen3-Next."""
    gated_mlp: Length = 128
    """Width of the gated expert."""
    mlp_only_layers: tuple[Count, ...] = ()
    """In a model with experts, the layers that have none."""
    dense_mlp: Length = 384
    """Width of their SwiGLU block."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        check_divides(self, "linear_key_heads", "linear_heads")
        check_leaves_experts(self, self.mlp_only_layers)
        return self


class SeparateInputs(nnx.Module):
    """The delta rule's queries, keys, values, gates, strengths and steps, of those widths."""

    def __init__(self, sizes: Sizes, widths: Sequence[int]) -> None:
        matrices = (weight(sizes.where(heads=width), "hidden heads") for width in widths)
        self.q, self.k, self.v, self.gate, self.strength, self.step = matrices

    def __call__(self, x_bsd: Array, ops: Operations) -> list[Array]:
        return ops.project_in(x_bsd, self.q, self.k, self.v, self.gate, self.strength, self.step)


class FusedInputs(nnx.Module):
    """The same, from the first four in one matrix and the last two in another."""

    def __init__(self, sizes: Sizes, widths: Sequence[int]) -> None:
        self.shares = tuple(
            tuple(it // sizes.model.linear_key_heads for it in fused) for fused in (widths[:4], widths[4:])
        )
        self.wide, self.narrow = (weight(sizes.where(heads=sum(it)), "hidden heads") for it in (widths[:4], widths[4:]))

    def __call__(self, x_bsd: Array, ops: Operations) -> list[Array]:
        parts: list[Array] = []
        for fused, shares in zip(ops.project_in(x_bsd, self.wide, self.narrow), self.shares, strict=True):
            parts += lax.split(fused.reshape(*fused.shape[:2], -1, sum(shares)), shares, 3)
        return [part.reshape(*part.shape[:2], -1) for part in parts]


class GatedDeltaNet(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        model, heads = sizes.model, sizes.model.linear_heads
        self.key_dim, self.value_dim = model.linear_key_dim, model.linear_value_dim
        keys, values = model.linear_key_heads * self.key_dim, heads * self.value_dim
        inputs = FusedInputs if model.by_key_head else SeparateInputs
        self.inputs = inputs(sizes, (keys, keys, values, values, heads, heads))
        convolutions = (ShortConvolution(sizes.where(heads=it), "heads", model.taps) for it in (keys, keys, values))
        self.q_conv, self.k_conv, self.v_conv = convolutions
        self.forgetting = Forgetting(sizes, heads)
        self.norm = RMSNorm(sizes.where(value=self.value_dim), "value")
        self.out = weight(sizes.where(heads=values), "heads hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        q, k, v, gate, strength, step = self.inputs(x_bsd, ops)
        convolutions = self.q_conv, self.k_conv, self.v_conv
        q, k, v = (
            it.astype(x_bsd.dtype) for it in delta_heads((q, k, v), convolutions, (self.key_dim, self.value_dim), ops)
        )
        log_decay_bsh, strength_bsh = self.forgetting(step)[1][..., 0], sigmoid(strength.astype(jnp.float32))
        out_bshv = self.norm(ops.recur(delta_rule, [q, k, log_decay_bsh, strength_bsh, v]))
        gated = (out_bshv.reshape(gate.shape) * silu(gate.astype(jnp.float32))).astype(x_bsd.dtype)
        return ops.project_out(keep(gated, "cheap"), self.out)


class GatedAttention(Attention):
    """Each head's query is followed by a gate for its output."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, norm=norm, out_bias=sizes.model.out_bias)
        doubled = sizes.where(heads=2 * sizes["heads"])
        self.q = weight(doubled, "hidden heads")
        self.q_bias = weight(doubled, "heads") if sizes.model.qkv_bias else None

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        both, k, v = ops.project_in(x_bsd, self.q, self.k, self.v)
        both = both if self.q_bias is None else ops.add_bias_in(both, self.q_bias)
        q, gate_bshk = jnp.split(both.reshape(*both.shape[:2], -1, 2 * self.head_dim), 2, -1)
        q_bshk, k_bshk, v_bshk = self._as_heads([q, k, v], q_bias=None)
        out_bshk = ops.attend(self.rotary(q_bshk, ops), self.rotary(k_bshk, ops), v_bshk, window=self.windows)
        gated = (out_bshk * sigmoid(gate_bshk.astype(jnp.float32))).astype(x_bsd.dtype)
        return ops.project_out(keep(gated.reshape(*gated.shape[:2], -1), "cheap"), self.out, bias=self.out_bias)


def build(sizes: Sizes) -> Decoder:
    model = sizes.model
    dense = MLP(sizes.where(mlp=model.dense_mlp) if model.experts else sizes)

    def block(kind: str, is_dense: bool = False) -> nnx.Module:
        mlp = qwen2_moe.WithGatedExpert(sizes) if model.experts and not is_dense else dense
        return llama.Block(sizes, mixers[kind], mlp, norm)

    mixers = {"layers": GatedAttention(sizes), "linear": GatedDeltaNet(sizes)}
    kinds = ["layers" if layer in model.attention_layers else "linear" for layer in range(model.layers)]
    groups = llama.groups_of(kinds, model.mlp_only_layers if model.experts else (), block)
    ends: Settings = {"embed": Embedding(sizes), "final_norm": norm(sizes), "head": Head(sizes)}
    return Decoder(**ends, **groups, mtp_block=block("layers"))


def _published(shape: tuple[int, ...], lr: float, **more: Any) -> dict[str, Any]:
    attention: Settings = {
        "head_dim": 256,
        "rope_base": 1e7,
        "rope_fraction": 0.25,
        "attention_layers": tuple(range(3, shape[0], 4)),
    }
    linear: Settings = {"linear_heads": 32, "linear_key_heads": 16, "linear_key_dim": 128, "linear_value_dim": 128}
    return preset(shape, (1024, 4096), lr, qk_norm=True, norm_eps=1e-6, **attention, **linear, **more)


_tiny = functools.partial(preset, batch=(32, 128), lr=3e-3, precision="fp32", qk_norm=True, rope_fraction=0.25)
PRESETS = {
    "tiny-qwen3.5": _tiny((4, 128, 8, 4, 384, 257)),
    "tiny-qwen3.5-moe": _tiny((4, 128, 8, 4, 128, 257), experts=8),
    "qwen3.5-9b": _published((32, 4096, 16, 4, 12288, 248320), 3e-4),
    "qwen3.5-35b-a3b": _published((40, 2048, 16, 2, 512, 248320), 3e-4, experts=256, top_k=8, gated_mlp=512),
    "qwen3-next-80b": _published(
        (48, 2048, 16, 2, 512, 151936), 3e-4, experts=512, top_k=10, gated_mlp=512, dense_mlp=5120, by_key_head=True
    ),
}


_PROJECTIONS = {
    "q": "qkv",
    "k": "qkv",
    "v": "qkv",
    "gate": "z",
    "strength": "b",
    "step": "a",
    "wide": "qkvz",
    "narrow": "ba",
}
_LINEAR = (
    {f"inputs.{name}": f"in_proj_{it}.weight" for name, it in _PROJECTIONS.items()}
    | {f"{name}_conv": "conv1d.weight" for name in "qkv"}
    | {
        "forgetting.log_rate": "A_log",
        "forgetting.step_bias": "dt_bias",
        "norm": "norm.weight",
        "out": "out_proj.weight",
    }
)
_TENSORS = qwen2_moe.TENSORS | {
    f"{group}.attention.{name}": f"linear_attn.{it}"
    for group in ("linear", "linear_dense")
    for name, it in _LINEAR.items()
}
_KEYS = (
    {"linear_heads": "linear_num_value_heads", "linear_key_heads": "linear_num_key_heads"}
    | {"linear_key_dim": "linear_key_head_dim", "linear_value_dim": "linear_value_head_dim"}
    | {"taps": "linear_conv_kernel_dim", "rope_fraction": "partial_rotary_factor"}
    | {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
)
_EXPERT_KEYS = {"experts": "num_experts", "top_k": "num_experts_per_tok", "mlp": "moe_intermediate_size"}
_EXPERT_KEYS["gated_mlp"] = "shared_expert_intermediate_size"
_DEFAULTS: Settings = (
    {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "attention_bias": False}
    | {"linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 32768}
    | {"full_attention_interval": 4, "mtp_num_hidden_layers": 1}
)
_EXPERT_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 2, "shared_expert_intermediate_size": 512}


def _layer_types(found: Settings) -> Settings:
    if found.get("layer_types") is not None:
        return {}
    period = positive(found, "full_attention_interval")
    return {"layer_types": ["linear_attention" if (n + 1) % period else "full_attention" for n in layer_numbers(found)]}


QWEN3_5 = ModelType(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    spellings=(_TENSORS,),
    keys=_KEYS,
    always={"qk_norm": True},
    defaults=_DEFAULTS,
    only={"attn_output_gate": (True,)},
    layer_types={"full_attention": "attention_layers", "linear_attention": None},
    respell=_layer_types,
    rejects=lambda model: ["experts"] * bool(model.experts),
    leaves_out=lambda found: {"model.visual.": "the vision tower"},
    predictors=PredictorNames(
        "mtp_num_hidden_layers",
        "mtp.",
        {"token_norm": "pre_fc_norm_embedding.weight", "state_norm": "pre_fc_norm_hidden.weight"}
        | {"join": "fc.weight", "out_norm": "norm.weight"},
        block="layers.0.",
    ),
    multimodal="qwen3_5",
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    name="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    spellings=(_TENSORS, _TENSORS | llama.FUSED_EXPERTS),
    keys=_KEYS | _EXPERT_KEYS,
    defaults=_EXPERT_DEFAULTS | {"num_experts_per_tok": 8},
    rejects=lambda model: ["experts"] * (not model.experts),
    multimodal="qwen3_5_moe",
)
QWEN3_NEXT = dataclasses.replace(
    QWEN3_5_MOE,
    name="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    always={"qk_norm": True, "by_key_head": True},
    keys=_KEYS | _EXPERT_KEYS | {"dense_mlp": "intermediate_size", "normalize_top_k": "norm_topk_prob"},
    defaults=_EXPERT_DEFAULTS | {"num_experts_per_tok": 10, "norm_topk_prob": True, "decoder_sparse_step": 1},
    dropped=("decoder_sparse_step", "mlp_only_layers"),
    read=qwen2_moe.read_dense_layers,
    write=qwen2_moe.write_dense_layers,
    multimodal=None,
)

register(Family("qwen3.5", build, Qwen35, PRESETS, (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT)))
