"""The text model of Llama 4: attention within chunks or with no positions, and gates on the experts' inputs.

In the names, b is batch, s sequence, d hidden, h heads, k their width and c a token's choices.
"""

from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import model_validator

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelConfig, ModelType, SideBySide, llama, preset, register
from jaxtrain.huggingface.configs.model_types import layer_numbers
from jaxtrain.huggingface.configs.values import integers, positive, shown
from jaxtrain.model import (
    MLP,
    Attention,
    Decoder,
    Embedding,
    Head,
    MixtureOfExperts,
    Operations,
    RMSNorm,
    Rotary,
    Sizes,
    keep,
    weight,
)
from jaxtrain.model.parts import unit_rms
from jaxtrain.model.rotary import rotate
from jaxtrain.settings.model import check_leaves_experts
from jaxtrain.settings.section import Count, Length, NonNegative, Settings, Size


class Llama4(ModelConfig):
    """Layers with rotary positions attend within chunks. Those of `no_rope_layers` attend to the whole document, and
    their queries are multiplied by 1 + `query_growth` × ln(1 + ⌊(position + 1) / `query_period`⌋)."""

    attention_chunk: Size | None = 8192
    """The tokens of a chunk, counted from the document's start."""
    unit_qk: bool = True
    """Whether those layers normalise their queries and keys, with no weight."""
    query_growth: NonNegative = 0.1
    """How fast the other layers' queries grow."""
    query_period: Size = 8192
    """The positions between one rise and the next."""
    mlp_only_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that are dense."""
    dense_mlp: Length = 384
    """Width of their SwiGLU block."""

    @model_validator(mode="after")
    def _check_has_experts(self) -> Self:
        check_leaves_experts(self, self.mlp_only_layers)
        return self


class Llama4Attention(Attention):
    def __init__(self, sizes: Sizes, is_local: bool) -> None:
        model = sizes.model
        super().__init__(sizes, norm=None, out_bias=model.out_bias, rotates=False)
        if is_local and model.qkv_bias:  # It trains, since these layers turn the keys themselves.
            self.k_bias = weight(sizes, "kv_heads")
        self.is_local, self.turns, self.chunk = is_local, Rotary.of(model), model.attention_chunk
        self.eps, self.growth, self.period = model.unit_qk * model.norm_eps, model.query_growth, model.query_period

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        q, k, v = self.heads(x_bsd, ops)
        if self.is_local:
            q, k = (rotate(it, *self.turns.table(ops.positions), interleaved=True) for it in (q, k))
            q, k = (unit_rms(it, self.eps) if self.eps else it for it in (q, k))
        else:
            q = (q * (1 + self.growth * jnp.log1p((ops.positions + 1) // self.period))[..., None, None]).astype(q.dtype)
        out_bshk = ops.attend(
            *keep((q, k), "cheap"), v, window=self.windows, chunk=self.chunk if self.is_local else None
        )
        return ops.project_out(out_bshk.reshape(*out_bshk.shape[:2], -1), self.out, bias=self.out_bias)


class GatedInputs(MixtureOfExperts):
    """Each choice scales the token in its own way, so each travels by itself. The published models have one."""

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd = keep(x_bsd, "cheap")
        chosen_bsc, gates_bsc = self.route(self.logits(x_bsd), ops)
        out_bsd = jnp.zeros_like(x_bsd) if self.shared is None else self.shared(x_bsd, ops)
        for chosen, gate in zip(*(jnp.split(it, it.shape[2], 2) for it in (chosen_bsc, gates_bsc)), strict=True):
            out_bsd += ops.run_experts(self.experts, (x_bsd * gate).astype(x_bsd.dtype), chosen, jnp.ones_like(gate))
        return out_bsd


def build(sizes: Sizes) -> Decoder:
    model = sizes.model
    dense = MLP(sizes.where(mlp=model.dense_mlp) if model.experts else sizes)

    def block(kind: str, is_dense: bool) -> nnx.Module:
        mlp = GatedInputs(sizes) if model.experts and not is_dense else dense
        return llama.Block(sizes, Llama4Attention(sizes, kind == "local"), mlp)

    kinds = ["layers" if layer in model.no_rope_layers else "local" for layer in range(model.layers)]
    groups = llama.groups_of(kinds, model.mlp_only_layers if model.experts else (), block)
    return Decoder(embed=Embedding(sizes), final_norm=RMSNorm(sizes), head=Head(sizes), **groups)


_ROUTING: Settings = {"router": "sigmoid", "normalize_top_k": False, "shared_experts": 1}
_TINY: Settings = {"experts": 8, "top_k": 1, "no_rope_layers": (3,), "attention_chunk": 32, "query_period": 32}
PRESETS = {"tiny-llama4": preset((4, 128, 8, 4, 128, 257), (32, 128), 3e-3, "fp32", **_ROUTING, **_TINY)}

_TENSORS: dict[str, Any] = llama.TENSORS | {
    **{f"mlp.{it}": f"feed_forward.{it}_proj.weight" for it in ("gate", "up", "down")},
    **{f"mlp.shared.{it}": f"feed_forward.shared_expert.{it}_proj.weight" for it in ("gate", "up", "down")},
    **{f"mlp.experts.{it}": SideBySide("feed_forward.experts.gate_up_proj") for it in ("gate", "up")},
    "mlp.experts.down": SideBySide("feed_forward.experts.down_proj"),
    "mlp.router": "feed_forward.router.weight",
}


def _kinds(has_chunks: bool, layers: range, without_rope: tuple[int, ...]) -> list[str]:
    return ["chunked_attention" if has_chunks and n not in without_rope else "full_attention" for n in layers]


def _read(found: Settings) -> Settings:
    layers, without_rope = layer_numbers(found), llama.layers_without_rope(found)
    if found.get("layer_types") not in (None, _kinds(found["attention_chunk_size"] is not None, layers, without_rope)):
        raise InputError(
            f"layer_types={shown(found['layer_types'])} is not implemented. Only the layers with RoPE may have chunks."
        )
    step = positive(found, "interleave_moe_layer_step")
    sparse = layers[step - 1 :: step] if found.get("moe_layers") is None else integers(found, "moe_layers")
    model: Settings = {"no_rope_layers": without_rope, "mlp_only_layers": tuple(n for n in layers if n not in sparse)}
    return model | ({} if found["attn_temperature_tuning"] else {"query_growth": 0})


def _write(model: Llama4) -> Settings:
    layers = range(model.layers)
    return {
        "no_rope_layers": [int(n not in model.no_rope_layers) for n in layers],
        "moe_layers": [n for n in layers if n not in model.mlp_only_layers],
        "layer_types": _kinds(bool(model.attention_chunk), layers, model.no_rope_layers),
        "attn_temperature_tuning": bool(model.query_growth),
    }


LLAMA4 = ModelType(
    "llama4_text",
    "Llama4ForCausalLM",
    spellings=(_TENSORS,),
    keys={**llama.LLAMA.keys, "experts": "num_local_experts", "top_k": "num_experts_per_tok"}
    | {"dense_mlp": "intermediate_size_mlp", "attention_chunk": "attention_chunk_size", "unit_qk": "use_qk_norm"}
    | {"query_growth": "attn_scale", "query_period": "floor_scale"},
    always=_ROUTING,
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    | {"max_position_embeddings": 131072, "attention_bias": False, "intermediate_size_mlp": 16384}
    | {"num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "no_rope_layer_interval": 4}
    | {"attention_chunk_size": 8192, "use_qk_norm": True}
    | {"attn_temperature_tuning": True, "attn_scale": 0.1, "floor_scale": 8192},
    layer_types={"full_attention": None, "chunked_attention": None},
    read=_read,
    write=_write,
    rejects=lambda model: ["experts"] * (not model.experts),
    leaves_out=lambda found: {"vision_model.": "the vision tower"} | llama.BESIDE_THE_TEXT_MODEL,
    multimodal="llama4",
    in_multimodal=lambda name: f"language_model.{name}",
)

register(Family("llama4", build, Llama4, PRESETS, (LLAMA4,)))
