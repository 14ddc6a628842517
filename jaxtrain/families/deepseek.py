"""DeepSeek-V3 and GLM-4.7-Flash, with latent attention, and GLM-4.5, which has the same layers around Llama's.

In the names, b is batch, s sequence, d hidden, l a latent, h heads and k a head's width.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import model_validator

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelConfig, ModelType, llama, preset, register
from jaxtrain.huggingface.configs.balancing import OF_DEEPSEEK
from jaxtrain.huggingface.configs.model_types import layer_numbers
from jaxtrain.huggingface.configs.predictors import PredictorNames
from jaxtrain.huggingface.configs.values import at_least, positive, shown
from jaxtrain.model import (
    MLP,
    Attention,
    Decoder,
    Embedding,
    Head,
    Layers,
    MixtureOfExperts,
    Operations,
    RMSNorm,
    Rotary,
    Sizes,
    keep,
    weight,
)
from jaxtrain.model.rotary import rotate, yarn_sharpening
from jaxtrain.settings.section import Count, Length, Settings

LATENT_NORM_EPS = 1e-6  # In the published code too, whatever the other norms use.


class DenseFirst(ModelConfig):
    """A few dense layers come before those with experts."""

    dense_layers: Count = 1
    """How many of the first layers are dense."""
    dense_mlp: Length = 384
    """Width of their SwiGLU block."""

    @model_validator(mode="after")
    def _check_has_experts(self) -> Self:
        if not self.experts and self.dense_layers != self.layers:
            raise InputError(
                f"model.family={self.family} needs experts, unless model.dense_layers={self.layers}. "
                "model.experts=8 would work."
            )
        if self.experts and self.dense_layers >= self.layers:
            raise InputError(
                f"model.dense_layers={self.dense_layers} leaves none of model.layers={self.layers} with experts. "
                f"model.dense_layers={self.layers - 1} would work."
            )
        return self


class LatentSizes(DenseFirst):
    """The keys of latent attention, with or without rotation."""

    q_latent: Length | None = None
    """Width of the queries' latent. Without one, they come straight from the layer's input."""
    kv_latent: Length = 32
    """Width of the latent that keys and values share."""
    rope_dim: Length = 4
    """The last entries of a query or key, which alone may be rotated. All heads share this part of a key."""
    value_dim: Length = 16
    """Width of a value."""

    @model_validator(mode="after")
    def _check_rope_dim(self) -> Self:
        if self.rope_dim % 2 or self.rope_dim >= self.head_dim:
            even = self.rope_dim + self.rope_dim % 2
            raise InputError(
                f"model.rope_dim={self.rope_dim} must be even and below model.head_dim={self.head_dim}. "
                f"model.rope_dim={even} model.head_dim={max(self.head_dim, 2 * even)} would work."
            )
        return self


class DeepSeek(LatentSizes):
    """Queries, keys and values are made from narrow latents. `head_dim` is the width of a query or key."""

    rope_interleaved: bool = True
    """Whether neighbours form the rotated pairs, or the two halves do."""


class LatentAttention(nnx.Module):
    """The latents are made from this device's piece of the sequence, so `tp` gathers them and not the wider input."""

    def __init__(self, sizes: Sizes, rotates: bool = True) -> None:
        model = sizes.model
        self.head_dim, self.plain_dim, self.value_dim = model.head_dim, model.head_dim - model.rope_dim, model.value_dim
        self.rotary = Rotary.of(model, model.rope_dim) if rotates else None
        self.interleaved: bool = rotates and model.rope_interleaved
        self.scale, self.windows, self.kv_latent = model.head_dim**-0.5, model.windows, model.kv_latent
        if rotates and (stretch := model.rope_scaling) and stretch.mscale_all_dim:
            self.scale *= yarn_sharpening(stretch, stretch.mscale_all_dim) ** 2
        sizes = sizes.where(
            q_latent=model.q_latent,
            kv_latent=model.kv_latent,
            latent_and_key=model.kv_latent + model.rope_dim,
            kv_heads=model.kv_heads * (self.plain_dim + model.value_dim),
        )
        self.q_down = weight(sizes, "hidden q_latent") if model.q_latent else None
        self.q_norm = RMSNorm(sizes, "q_latent", eps=LATENT_NORM_EPS) if model.q_latent else None
        self.q_up = weight(sizes, "q_latent heads") if model.q_latent else None
        self.q = None if model.q_latent else weight(sizes, "hidden heads")
        self.kv_down = weight(sizes, "hidden latent_and_key")
        self.kv_norm = RMSNorm(sizes, "kv_latent", eps=LATENT_NORM_EPS)
        self.kv_up = weight(sizes, "kv_latent kv_heads")
        self.out = weight(sizes.where(heads=model.heads * model.value_dim), "heads hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd = keep(x_bsd, "cheap")
        q_bshk, (k_bshk, v_bshk) = self.queries(x_bsd, ops), self.keys_and_values(x_bsd, ops)
        q_bshk, k_bshk = keep((q_bshk, k_bshk), "cheap")
        out_bshk = ops.attend(q_bshk, k_bshk, v_bshk, window=self.windows, scale=self.scale)
        return ops.project_out(out_bshk.reshape(*out_bshk.shape[:2], -1), self.out)

    def queries(self, x_bsd: Array, ops: Operations) -> Array:
        if self.q_down is not None and self.q_norm is not None and self.q_up is not None:
            (q,) = ops.project_in(self.q_norm(keep(ops.project(x_bsd, self.q_down), "costly")), self.q_up)
        else:
            assert self.q is not None
            (q,) = ops.project_in(x_bsd, self.q)
        plain, turning = jnp.split(q.reshape(*q.shape[:2], -1, self.head_dim), [self.plain_dim], axis=-1)
        return jnp.concatenate([plain, self._turned(turning, ops)], axis=-1)

    def keys_and_values(self, x_bsd: Array, ops: Operations) -> tuple[Array, Array]:
        latent_bsl, key_bsk = jnp.split(keep(ops.project(x_bsd, self.kv_down), "costly"), [self.kv_latent], axis=-1)
        (both,) = ops.project_in(self.kv_norm(latent_bsl), self.kv_up)
        both = both.reshape(*both.shape[:2], -1, self.plain_dim + self.value_dim)
        plain, v_bshk = jnp.split(both, [self.plain_dim], axis=-1)
        shared = self._turned(keep(ops.gather(key_bsk), "costly")[:, :, None], ops)
        return jnp.concatenate([plain, jnp.broadcast_to(shared, (*plain.shape[:3], shared.shape[3]))], axis=-1), v_bshk

    def _turned(self, x_bshk: Array, ops: Operations) -> Array:
        return rotate(x_bshk, *self.rotary.table(ops.positions), self.interleaved) if self.rotary else x_bshk


def _build(sizes: Sizes, attention: Callable[[Sizes], nnx.Module]) -> Decoder:
    model = sizes.model
    dense = MLP(sizes.where(mlp=model.dense_mlp))
    experts = MixtureOfExperts(sizes, rated_by=2) if model.experts else dense
    return Decoder(
        embed=Embedding(sizes),
        dense=Layers(llama.Block(sizes, attention(sizes), dense), model.dense_layers),
        layers=Layers(llama.Block(sizes, attention(sizes), experts), model.layers - model.dense_layers),
        final_norm=RMSNorm(sizes),
        head=Head(sizes),
    )


def build_deepseek(sizes: Sizes) -> Decoder:
    return _build(sizes, LatentAttention)


def build_glm(sizes: Sizes) -> Decoder:
    return _build(sizes, Attention)


ROUTING: Settings = {"router": "sigmoid", "shared_experts": 1, "balance_loss": 1e-4, "balance_bias_rate": 1e-3}
_tiny = functools.partial(preset, (4, 128, 8, 8, 128, 257), (32, 128), 3e-3, "fp32", experts=8, **ROUTING)
PRESETS = {
    "tiny-deepseek": _tiny(head_dim=24, rope_dim=8, q_latent=48),
    "deepseek-v3": preset(
        (61, 7168, 128, 128, 2048, 129280),
        (15360, 4096),
        2.2e-4,
        **ROUTING,
        head_dim=192,
        rope_dim=64,
        value_dim=128,
        q_latent=1536,
        kv_latent=512,
        rope_scaling={"type": "yarn", "factor": 40, "original_max_positions": 4096, "mscale": 1, "mscale_all_dim": 1},
        norm_eps=1e-6,
        init_std=0.006,
        dense_layers=3,
        dense_mlp=18432,
        experts=256,
        top_k=8,
        expert_groups=8,
        top_groups=4,
        router_scale=2.5,
    ),
}

TENSORS = llama.TENSORS | {
    "mlp.balance_bias": "mlp.gate.e_score_correction_bias",
    **{f"mlp.shared.{name}": f"mlp.shared_experts.{name}_proj.weight" for name in ("gate", "up", "down")},
}
LATENT_TENSORS = TENSORS | {
    "attention.q_down": "self_attn.q_a_proj.weight",
    "attention.q_norm": "self_attn.q_a_layernorm.weight",
    "attention.q_up": "self_attn.q_b_proj.weight",
    "attention.kv_down": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.kv_norm": "self_attn.kv_a_layernorm.weight",
    "attention.kv_up": "self_attn.kv_b_proj.weight",
}
_KEYS = {
    "mlp": "moe_intermediate_size",
    "dense_mlp": "intermediate_size",
    "dense_layers": "first_k_dense_replace",
    "experts": "n_routed_experts",
    "shared_experts": "n_shared_experts",
    "top_k": "num_experts_per_tok",
    "expert_groups": "n_group",
    "top_groups": "topk_group",
    "normalize_top_k": "norm_topk_prob",
    "router_scale": "routed_scaling_factor",
}
_DEFAULTS = {"n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": True, "num_nextn_predict_layers": 1}
_PREDICTORS = PredictorNames(
    "num_nextn_predict_layers",
    "model.layers.{layer}.",
    {"token_norm": "enorm.weight", "state_norm": "hnorm.weight", "join": "eh_proj.weight"}
    | {"out_norm": "shared_head.norm.weight"},
    copies={"embed_tokens.weight": "embed", "shared_head.head.weight": "head"},
)


def groups_too_small(model: Any) -> list[str]:
    return ["experts", "expert_groups"] if 0 < model.experts < 2 * model.expert_groups else []


def _read_dense_layers(found: Settings) -> Settings:
    layers = positive(found, "num_hidden_layers")
    return {"experts": 0, "dense_layers": layers} if at_least(0, found, "first_k_dense_replace") >= layers else {}


def read_mlp_types(found: Settings) -> Settings:
    if (kinds := found.get("mlp_layer_types")) is None:
        return {}
    layers, dense = len(layer_numbers(found)), kinds.count("dense") if isinstance(kinds, list) else 0
    if kinds != ["dense"] * dense + ["sparse"] * (layers - dense):
        raise InputError(
            f"mlp_layer_types={shown(kinds)} is not implemented. It must list {layers} layers, the dense ones first."
        )
    return {"first_k_dense_replace": dense}


def write_mlp_types(model: DenseFirst) -> Settings:
    return {"mlp_layer_types": ["dense"] * model.dense_layers + ["sparse"] * (model.layers - model.dense_layers)}


def read_latent_attention(found: Settings) -> Settings:
    """Every head has keys and values of its own, whatever `num_key_value_heads` says."""
    head_dim = positive(found, "qk_nope_head_dim") + positive(found, "qk_rope_head_dim")
    return {"head_dim": head_dim, "kv_heads": found.get("num_attention_heads")} | _read_dense_layers(found)


def write_head_widths(model: LatentSizes) -> Settings:
    widths = {"qk_nope_head_dim": model.head_dim - model.rope_dim, "qk_head_dim": model.head_dim}
    return widths | {"head_dim": model.rope_dim}


GLM4_MOE = ModelType(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    spellings=(TENSORS, TENSORS | llama.FUSED_EXPERTS),
    keys=_KEYS | {"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm", "rope_fraction": "partial_rotary_factor"},
    always={"router": "sigmoid"},
    defaults=_DEFAULTS
    | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    | {"attention_bias": False, "use_qk_norm": False, "partial_rotary_factor": 0.5},
    only={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
    dropped=("auto_map", "num_mtp_layers"),
    read=_read_dense_layers,
    rejects=groups_too_small,
    predictors=_PREDICTORS,
    balancing=OF_DEEPSEEK,
)
DEEPSEEK_V3 = dataclasses.replace(
    GLM4_MOE,
    name="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    spellings=(LATENT_TENSORS, LATENT_TENSORS | llama.FUSED_EXPERTS),
    keys=_KEYS
    | {"q_latent": "q_lora_rank", "kv_latent": "kv_lora_rank", "rope_dim": "qk_rope_head_dim"}
    | {"value_dim": "v_head_dim", "rope_interleaved": "rope_interleave"},
    defaults=_DEFAULTS
    | {"num_key_value_heads": 128, "max_position_embeddings": 4096, "first_k_dense_replace": 3}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "q_lora_rank": 1536, "kv_lora_rank": 512}
    | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "rope_interleave": True},
    read=read_latent_attention,
    write=write_head_widths,
    rejects=lambda model: ["heads", "kv_heads"] if model.kv_heads != model.heads else groups_too_small(model),
)
GLM4_MOE_LITE = dataclasses.replace(
    DEEPSEEK_V3,
    name="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    defaults={**GLM4_MOE.defaults, "num_key_value_heads": 20, "max_position_embeddings": 202752}
    | {"num_experts_per_tok": 4, "routed_scaling_factor": 1.8, "partial_rotary_factor": 1, "q_lora_rank": 768}
    | {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_interleave": True,
    },
    respell=lambda found: {"first_k_dense_replace": 1} | read_mlp_types(found),  # transformers ignores the file's.
    write=lambda model: write_head_widths(model) | write_mlp_types(model),
)

register(Family("deepseek", build_deepseek, DeepSeek, PRESETS, (DEEPSEEK_V3, GLM4_MOE_LITE)))
register(Family("glm", build_glm, DenseFirst, {"tiny-glm": _tiny(kv_heads=4, rope_fraction=0.5)}, (GLM4_MOE,)))
