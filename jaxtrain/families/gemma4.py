"""The text model of Gemma 4: wider heads in its global layers, keys that later layers share, and embeddings by layer.

The stream holds the residual, each layer's further embedding, and the latest keys and values of either kind of layer.
In the names, b is batch, s sequence, d hidden, h heads, k their width, l layers and p a layer's embedding.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import Field, model_validator

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelConfig, ModelType, gemma, llama, preset, register
from jaxtrain.huggingface.configs.model_types import layer_numbers, read_layer_types, write_layer_types
from jaxtrain.huggingface.configs.rope import FRACTION, FULL, SLIDING, flat
from jaxtrain.huggingface.configs.values import at_least, positive, refuse_unimplemented, shown
from jaxtrain.model import (
    MLP,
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
from jaxtrain.model.decoder import Zeros
from jaxtrain.model.operations import Lookup
from jaxtrain.model.parts import unit_rms
from jaxtrain.model.rotary import frequencies
from jaxtrain.settings.model import Heads, check_divides
from jaxtrain.settings.section import Count, Length, Positive, Settings

Stream = dict[str, Array]


class Gemma4(ModelConfig):
    """Layers with no window are global. With experts, each layer has a dense MLP beside them."""

    global_head_dim: Length = 32
    """Width of a global layer's heads."""
    global_kv_heads: Heads = 4
    """Its key/value heads; must divide `heads`."""
    global_rope_fraction: Positive = Field(0.25, le=1)
    """The share of its pairs that turn, at the frequencies that they would have if all did."""
    keys_are_values: bool = False
    """Whether one matrix makes both its keys and its values."""
    shared_keys: Count = 0
    """How many of the last layers take the keys and values of the latest earlier layer of their kind."""
    sharing_doubles_mlp: bool = False
    """Whether those have an MLP of twice the width."""
    layer_embedding: Count = Field(0, le=2**16)
    """Width of a further embedding for each layer; 0 for none."""
    dense_mlp: Length = 384
    """With experts, the width of the dense MLP."""
    logit_cap: Positive | None = None
    """Bounds the logits, with a tanh."""

    @property
    def kinds(self) -> list[str]:
        """Each layer's group."""
        first_sharing = self.layers - self.shared_keys
        return [("layers" if it else "global") + "_sharing" * (n >= first_sharing) for n, it in enumerate(self.windows)]

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        check_divides(self, "global_kv_heads", "heads")
        if self.global_head_dim % 2:
            raise InputError(
                f"model.global_head_dim is odd, and RoPE rotates pairs. {self.global_head_dim + 1} would work."
            )
        if {kind.removesuffix("_sharing") for kind in self.kinds} - set(self.kinds):
            raise InputError(
                f"model.shared_keys={self.shared_keys} leaves a kind of layer with no earlier one to share keys "
                "with. model.shared_keys=0 would work."
            )
        return self


class Gemma4Attention(nnx.Module):
    def __init__(self, sizes: Sizes, kind: str) -> None:
        model, is_global, shares = sizes.model, kind.startswith("global"), kind.endswith("_sharing")
        self.head_dim, kv_heads = (
            (model.global_head_dim, model.global_kv_heads) if is_global else (model.head_dim, model.kv_heads)
        )
        self.windows, self.eps, self.carried = model.windows, model.norm_eps, kind.removesuffix("_sharing")
        local = frequencies(model.head_dim, model.local_rope_base or model.rope_base, None)
        whole, pairs = Rotary.of(model, model.global_head_dim), model.global_head_dim // 2
        turning = tuple(it * (n + 1 <= model.global_rope_fraction * pairs) for n, it in enumerate(whole.frequencies))
        self.rotary = Rotary(turning, whole.magnitude) if is_global else Rotary(tuple(local))
        sizes = sizes.where(
            head_dim=self.head_dim, heads=model.heads * self.head_dim, kv_heads=kv_heads * self.head_dim
        )
        self.q, self.q_norm = weight(sizes, "hidden heads"), RMSNorm(sizes, "head_dim")
        self.k = None if shares else weight(sizes, "hidden kv_heads")
        self.k_norm = None if shares else RMSNorm(sizes, "head_dim")
        self.v = None if (model.keys_are_values and is_global) or shares else weight(sizes, "hidden kv_heads")
        self.out = weight(sizes, "heads hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, stream: Stream, ops: Operations) -> tuple[Array, Stream]:
        projected = ops.project_in(x_bsd, *(it for it in (self.q, self.k, self.v) if it is not None))
        names = f"{self.carried} keys", f"{self.carried} values"
        given = projected + [stream[name] for name in names if self.k_norm is None]
        q, k, *others = (it.reshape(*it.shape[:2], -1, self.head_dim) for it in given)
        v = others[0] if others else k
        if self.k_norm is not None:
            k, v = self.rotary(self.k_norm(k), ops.positions), keep(unit_rms(v, self.eps), "cheap")
        out_bshk = ops.attend(self.rotary(self.q_norm(q), ops.positions), k, v, window=self.windows, scale=1.0)
        latest = {
            name: it.reshape(stream[name].shape) for name, it in zip(names, (k, v), strict=True) if name in stream
        }
        return ops.project_out(out_bshk.reshape(*out_bshk.shape[:2], -1), self.out), stream | latest


class Experts(MixtureOfExperts):
    """They and their router each normalise the residual in their own way."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, MLP(sizes, jax.nn.gelu, each="expert"))
        self.router_norm, self.norm, self.out_norm, self.dense_norm = (RMSNorm(sizes) for _ in range(4))
        self.scales = weight(sizes, "score", "norm")

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        chosen_bsc, gates_bsc = self.route(self.logits(self.router_norm(x_bsd)) * x_bsd.shape[2] ** -0.5, ops)
        scales_bsc = jnp.where(chosen_bsc[..., None] == jnp.arange(self.model.experts), self.scales[...], 0).sum(-1)
        normed_bsd = keep(self.norm(x_bsd), "cheap")
        out_bsd = ops.run_experts(self.experts, normed_bsd, chosen_bsc, gates_bsc * scales_bsc)
        return self.out_norm(out_bsd if self.shared is None else out_bsd + self.shared(normed_bsd, ops))


class LayerEmbedding(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        sizes = sizes.where(own=sizes.model.layer_embedding)
        self.gate, self.out = weight(sizes, "hidden own"), weight(sizes, "own hidden", writes_residual=True)
        self.norm = RMSNorm(sizes)

    def __call__(self, x_bsd: Array, all_bslp: Array, ops: Operations) -> Array:
        own_bsp = jax.lax.dynamic_index_in_dim(all_bslp, ops.of_this_layer(range(all_bslp.shape[2])), 2, False)
        return self.norm(ops.project(jax.nn.gelu(ops.project(x_bsd, self.gate)) * own_bsp, self.out))


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, kind: str) -> None:
        model = sizes.model
        width = (model.dense_mlp if model.experts else model.mlp) << (model.sharing_doubles_mlp and "sharing" in kind)
        self.attention_norm, self.attention = RMSNorm(sizes), Gemma4Attention(sizes, kind)
        self.attention_out_norm, self.mlp_norm = RMSNorm(sizes), RMSNorm(sizes)
        self.mlp, self.mlp_out_norm = MLP(sizes.where(mlp=width), jax.nn.gelu), RMSNorm(sizes)
        self.sparse = Experts(sizes) if model.experts else None
        self.own = LayerEmbedding(sizes) if model.layer_embedding else None
        self.scale = weight(sizes.where(one=1), "one", "norm", trains=False)

    def __call__(self, stream: Stream, ops: Operations) -> Stream:
        attended_bsd, stream = self.attention(self.attention_norm(stream["x"]), stream, ops)
        x_bsd = keep(stream["x"] + self.attention_out_norm(attended_bsd), "cheap")
        out_bsd = self.mlp(self.mlp_norm(x_bsd), ops)
        if self.sparse is not None:
            out_bsd = self.sparse.dense_norm(out_bsd) + self.sparse(x_bsd, ops)
        x_bsd += self.mlp_out_norm(out_bsd)
        if self.own is not None:
            x_bsd += self.own(x_bsd, stream["by layer"], ops)
        return stream | {"x": x_bsd * self.scale[...]}


class Embeddings(Embedding):
    """A layer's embedding is the mean of a table's row and of a projection of the token's main embedding."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, scale=sizes["hidden"] ** 0.5)
        self.width = width = sizes.model.layer_embedding
        sizes = sizes.where(own=width, all=sizes.model.layers * width)
        self.by_layer = weight(sizes, "vocab all", "embedding") if width else None
        self.projection = weight(sizes, "hidden all") if width else None
        self.norm = RMSNorm(sizes, "own") if width else None

    def __call__(self, ops: Lookup) -> Stream:
        x_bsd = super().__call__(ops)
        if self.by_layer is None or self.projection is None or self.norm is None:
            return {"x": x_bsd}
        both = ops.look_up(self.by_layer) * self.width**0.5, x_bsd @ self.projection[...] / self.scale
        looked_up, projected = (it.reshape(*it.shape[:2], -1, self.width) for it in both)
        return {"x": x_bsd, "by layer": (looked_up + self.norm(projected)) * 0.5**0.5}


class FinalNorm(RMSNorm):
    def __call__(self, stream: Stream) -> Array:  # type: ignore[override]
        return super().__call__(stream["x"])


def build(sizes: Sizes) -> Decoder:
    model = sizes.model
    widths = {"layers": sizes["kv_heads"], "global": model.global_kv_heads * model.global_head_dim}
    shared = {kind: width for kind, width in widths.items() if f"{kind}_sharing" in model.kinds}

    def enter(stream: Stream, zeros: Zeros) -> Stream:
        return stream | {
            f"{kind} {it}": zeros("kv_heads", shared[kind]) for kind in shared for it in ("keys", "values")
        }

    groups = Layers.by_kind(model.kinds, functools.partial(Block, sizes))
    head = Head(sizes, soft_cap=model.logit_cap)
    return Decoder(embed=Embeddings(sizes), enter=enter, final_norm=FinalNorm(sizes), head=head, **groups)


_TINY: Settings = {"sliding_window": 32, "global_layers": (1, 3), "shared_keys": 2, "layer_embedding": 16}
PRESETS = {
    "tiny-gemma4": preset(
        (4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32", tied=True, rope_base=1e6, local_rope_base=1e4, **_TINY
    )
}

_TENSORS = gemma.TENSORS | {
    "embed.by_layer": "model.embed_tokens_per_layer.weight",
    "embed.projection": "model.per_layer_model_projection.weight",
    "embed.norm": "model.per_layer_projection_norm.weight",
    "own.gate": "per_layer_input_gate.weight",
    "own.out": "per_layer_projection.weight",
    "own.norm": "post_per_layer_input_norm.weight",
    "scale": "layer_scalar",
    "sparse.router": "router.proj.weight",
    "sparse.router_norm": "router.scale",
    "sparse.scales": "router.per_expert_scale",
    "sparse.norm": "pre_feedforward_layernorm_2.weight",
    "sparse.dense_norm": "post_feedforward_layernorm_1.weight",
    "sparse.out_norm": "post_feedforward_layernorm_2.weight",
    **{name.replace("mlp", "sparse"): it.removeprefix("mlp.") for name, it in llama.FUSED_EXPERTS.items()},
}
_ROPE = {SLIDING: {"rope_theta": 1e4}, FULL: {"rope_type": "proportional", FRACTION: 0.25, "rope_theta": 1e6}}
_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def _global_sizes(found: Settings, kinds: list[str]) -> Settings:
    """The publisher gives them once, and transformers saves them for each layer."""
    if (by_layer := found.get("per_layer_config")) is None:
        heads = found.get("num_global_key_value_heads") if found["attention_k_eq_v"] else None
        return {"num_global_key_value_heads": heads or found["num_key_value_heads"]}
    listed = {str(n).lstrip("0"): it for n, it in by_layer.items()} if isinstance(by_layer, dict) else {"": by_layer}
    own = listed.get(str(len(kinds) - 1).lstrip("0"), {})
    alike = {str(n).lstrip("0"): own for n, kind in enumerate(kinds) if kind == FULL and own}
    if not isinstance(own, dict) or own.keys() - _GLOBAL_KEYS.keys() or listed != alike:
        raise InputError(
            f"per_layer_config={shown(by_layer)} is not implemented. Only one size of head for all global layers is."
        )
    return {ours: own.get(key, found[key]) for key, ours in _GLOBAL_KEYS.items()} | {"per_layer_config": {}}


def _respell(found: Settings) -> Settings:
    kinds = found.get("layer_types") or [SLIDING if (n + 1) % 6 else FULL for n in layer_numbers(found)]
    if not isinstance(kinds, list) or not isinstance(rope := found.get("rope_parameters") or _ROPE, dict):
        return {}
    kinds, whole = [*kinds[:-1], FULL], flat(rope.get(FULL) or {}, f"rope_parameters.{FULL}")
    refuse_unimplemented(whole, {"rope_type": ("proportional", "default")})
    given = whole if whole.get("rope_type") == "proportional" else {}
    stretch = {"rope_type": "default" if given.get("factor", 1) == 1 else "linear", FRACTION: 1}
    rope = {"rope_parameters": rope | {FULL: whole | stretch}, "rope_scaling": None}
    return rope | {"layer_types": kinds, "global_rotary_factor": given.get(FRACTION, 1)} | _global_sizes(found, kinds)


def _read(found: Settings) -> Settings:
    if found["hidden_size_per_layer_input"]:
        refuse_unimplemented(found, {"vocab_size_per_layer_input": (found["vocab_size"],)})
    model = read_layer_types(found, is_global=lambda layer: True)
    if not found.get("enable_moe_block"):
        return model
    sparse = {"experts": "num_experts", "top_k": "top_k_experts", "mlp": "moe_intermediate_size"}
    return model | {ours: positive(found, it) for ours, it in (sparse | {"dense_mlp": "intermediate_size"}).items()}


def _write(model: Gemma4) -> Settings:
    whole = {"rope_type": "proportional", "rope_theta": model.rope_base, FRACTION: model.global_rope_fraction}
    whole |= {"factor": model.rope_scaling.factor} if model.rope_scaling else {}
    rope = {FULL: whole, SLIDING: {"rope_type": "default", "rope_theta": model.local_rope_base or model.rope_base}}
    found = {"rope_parameters": rope, "rope_scaling": rope, "vocab_size_per_layer_input": model.vocab}
    sparse = {"num_experts": model.experts, "top_k_experts": model.top_k, "moe_intermediate_size": model.mlp}
    sparse["intermediate_size"] = model.dense_mlp
    return (
        found | write_layer_types(model) | {"enable_moe_block": bool(model.experts)} | (sparse if model.experts else {})
    )


def _unused_tensors(found: Settings) -> dict[str, Any]:
    layers = layer_numbers(found)
    sharing = layers[len(layers) - at_least(0, found, "num_kv_shared_layers") :]
    starts = (
        f"{body}layers.{n}.self_attn.{it}_"
        for body in ("model.", "model.language_model.")
        for n in sharing
        for it in "kv"
    )
    senses = {
        f"model.{part}.": f"the {it} tower" for it in ("vision", "audio") for part in (f"{it}_tower", f"embed_{it}")
    }
    return dict.fromkeys(starts, "keys and values that a layer never makes") | senses


GEMMA4 = ModelType(
    "gemma4_text",
    "Gemma4ForCausalLM",
    spellings=(_TENSORS,),
    keys={"global_head_dim": "global_head_dim", "global_kv_heads": "num_global_key_value_heads"}
    | {"global_rope_fraction": "global_rotary_factor", "local_rope_base": "rope_local_base_freq"}
    | {"keys_are_values": "attention_k_eq_v", "layer_embedding": "hidden_size_per_layer_input"}
    | {"shared_keys": "num_kv_shared_layers", "sharing_doubles_mlp": "use_double_wide_mlp"}
    | {"logit_cap": "final_logit_softcapping"},
    defaults={"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": True}
    | {"sliding_window": 512, "max_position_embeddings": 131072, "rope_local_base_freq": 1e4}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144, "attention_k_eq_v": False}
    | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False},
    only={**gemma.GEMMA2.only, "use_bidirectional_attention": ("vision", False)},
    dropped=("per_layer_config",),
    respell=_respell,
    read=_read,
    write=_write,
    leaves_out=_unused_tensors,
    multimodal="gemma4",
)

register(Family("gemma4", build, Gemma4, PRESETS, (GEMMA4,)))
