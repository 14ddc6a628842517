"""Nemotron-H and Nemotron 3 Nano: a layer is one block, of Mamba-2, attention, an MLP or experts."""

from typing import Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import model_validator

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelConfig, ModelType, deepseek, preset, register
from jaxtrain.huggingface.configs.balancing import OF_DEEPSEEK
from jaxtrain.huggingface.configs.predictors import PredictorNames
from jaxtrain.huggingface.configs.rope import NO_ROPE
from jaxtrain.huggingface.configs.values import shown
from jaxtrain.model import (
    Attention,
    Decoder,
    Embedding,
    Head,
    Layers,
    Mamba2,
    MixtureOfExperts,
    Operations,
    RMSNorm,
    Sizes,
    keep,
    weight,
)
from jaxtrain.model.operations import Projections
from jaxtrain.settings.model import Heads, Taps, check_divides
from jaxtrain.settings.section import Count, Length, Settings


class WithMamba(ModelConfig):
    """Some layers have Mamba-2."""

    mamba_heads: Heads = 16
    """Mamba-2's heads."""
    mamba_dim: Length = 16
    """Width of each."""
    mamba_groups: Heads = 1
    """The groups of heads that share B and C. `tp` must divide it, unless it is 1."""
    mamba_state: Length = 16
    """Width of B and C."""
    taps: Taps = 4
    """The tokens that its convolution spans."""
    conv_bias: bool = True
    """A bias after that convolution."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        check_divides(self, "mamba_groups", "mamba_heads")
        return self


class NemotronH(WithMamba):
    """A layer has Mamba-2, unless it is in one of three lists. MLPs and experts are a squared ReLU, with no gate."""

    attention_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that have attention. It has no positions."""
    mlp_layers: tuple[Count, ...] = ()
    """Those that have an MLP."""
    expert_layers: tuple[Count, ...] = ()
    """Those that have experts."""
    dense_mlp: Length = 384
    """Width of an MLP."""
    shared_mlp: Length = 256
    """Width of the expert that every token passes through."""

    @property
    def kinds(self) -> list[str]:
        """Each layer's group."""
        lists = {"attention": self.attention_layers, "dense": self.mlp_layers, "experts": self.expert_layers}
        listed = {layer: kind for kind, layers in lists.items() for layer in layers}
        return [listed.get(layer, "mamba") for layer in range(self.layers)]

    @model_validator(mode="after")
    def _check_kinds(self) -> Self:
        attention, dense, experts = map(set, (self.attention_layers, self.mlp_layers, self.expert_layers))
        if twice := attention & dense | (attention | dense) & experts:
            raise InputError(
                f"layer {min(twice)} is in two of model.attention_layers, mlp_layers and expert_layers. "
                "Take it out of one."
            )
        if bool(self.experts) != ("experts" in self.kinds):
            works = "model.experts=0" if self.experts else "model.expert_layers=[]"
            raise InputError(f"model.experts and a layer in model.expert_layers need each other. {works} would work.")
        return self


def mamba_of(sizes: Sizes) -> Mamba2:
    model = sizes.model
    shape = {"heads": model.mamba_heads, "head_dim": model.mamba_dim, "groups": model.mamba_groups}
    return Mamba2(sizes, **shape, state=model.mamba_state, taps=model.taps, conv_bias=model.conv_bias)


class SquaredReLU(nnx.Module):
    def __init__(self, sizes: Sizes, width: int, each: str = "") -> None:
        self.up = weight(sizes.where(mlp=width), f"{each} hidden mlp")
        self.down = weight(sizes.where(mlp=width), f"{each} mlp hidden", writes_residual=True)

    def __call__(self, x_bsd: Array, ops: Projections) -> Array:
        (up_bsf,) = ops.project_in(x_bsd, self.up)
        return ops.project_out(keep(jnp.maximum(up_bsf, 0) ** 2, "cheap"), self.down)


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, mixer: nnx.Module) -> None:
        self.norm, self.mixer = RMSNorm(sizes), mixer

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        return x_bsd + self.mixer(self.norm(x_bsd), ops)


class TwoBlocks(nnx.Module):
    def __init__(self, first: Block, second: Block) -> None:
        self.first, self.second = first, second

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        return self.second(keep(self.first(x_bsd, ops), "costly"), ops)


def build(sizes: Sizes) -> Decoder:
    model = sizes.model
    mixers: dict[str, nnx.Module] = {"mamba": mamba_of(sizes), "attention": Attention(sizes, rotates=False)}
    mixers["dense"], shared = SquaredReLU(sizes, model.dense_mlp), SquaredReLU(sizes, model.shared_mlp)
    if model.experts:
        mixers["experts"] = MixtureOfExperts(sizes, SquaredReLU(sizes, model.mlp, "expert"), rated_by=2, shared=shared)
    groups = Layers.by_kind(model.kinds, lambda kind: Block(sizes, mixers[kind]))
    both = TwoBlocks(Block(sizes, mixers["attention"]), Block(sizes, mixers["experts" if model.experts else "dense"]))
    return Decoder(embed=Embedding(sizes), final_norm=RMSNorm(sizes), head=Head(sizes), mtp_block=both, **groups)


# The publisher writes a layer's kind as one letter, and transformers as a word.
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_LISTS = {"mamba": None, "linear_attention": None, "full_attention": "attention_layers"}
_LISTS |= {"attention": "attention_layers", "mlp": "mlp_layers", "moe": "expert_layers"}


def _lists_of(pattern: str) -> Settings:
    keys = [_LISTS[_LETTERS[letter]] for letter in pattern]
    return {key: tuple(n for n, its in enumerate(keys) if its == key) for key in keys if key}


_ROUTING: Settings = deepseek.ROUTING | {"shared_experts": 0}
PRESETS = {
    "tiny-nemotron": preset(
        (6, 128, 8, 4, 128, 257), (32, 128), 3e-3, "fp32", experts=8, **_ROUTING, **_lists_of("M-M*ME")
    ),
    "nemotron3-nano": preset(
        (52, 2688, 32, 2, 1856, 131072),
        (1024, 8192),
        1e-3,
        **_ROUTING,
        **_lists_of("MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"),
        head_dim=128,
        mamba_heads=64,
        mamba_dim=64,
        mamba_groups=8,
        mamba_state=128,
        experts=128,
        top_k=6,
        router_scale=2.5,
        dense_mlp=1856,
        shared_mlp=3712,
    ),
}


def mamba_tensors(ours: str, theirs: str) -> dict[str, str]:
    """From the names of the two mixers."""
    names = dict.fromkeys(("gate", "x", "b", "c", "step"), "in_proj.weight")
    names |= {f"{it}_conv": "conv1d.weight" for it in "xbc"} | {f"{it}_conv.bias": "conv1d.bias" for it in "xbc"}
    names |= {"forgetting.log_rate": "A_log", "forgetting.step_bias": "dt_bias", "skip": "D"}
    names |= {"norm": "norm.weight", "out": "out_proj.weight"}
    return {f"{ours}.{name}": f"{theirs}.{tensor}" for name, tensor in names.items()}


def _tensors(body: str, expert: str) -> dict[str, str]:
    layer = mamba_tensors("mamba.mixer", "mixer") | {"norm": "norm.weight"}
    layer |= {f"attention.mixer.{it}": f"mixer.{it[0]}_proj.weight" for it in ("q", "k", "v", "out")}
    layer |= {"mixer.router": "mixer.gate.weight", "mixer.balance_bias": "mixer.gate.e_score_correction_bias"}
    for it in "up", "down":
        layer[f"mixer.{it}"] = f"mixer.{it}_proj.weight"
        layer[f"mixer.shared.{it}"] = f"mixer.shared_experts.{it}_proj.weight"
        layer[f"mixer.experts.{it}"] = f"mixer.experts.{expert.replace('*', it)}"
    outer = {"embed": f"{body}.embeddings.weight", "final_norm": f"{body}.norm_f.weight", "head": "lm_head.weight"}
    return outer | {name: f"{body}.layers.{{layer}}.{tensor}" for name, tensor in layer.items()}


def _predictor_tensors() -> dict[str, str]:
    names = {"token_norm": "0.enorm.weight", "state_norm": "0.hnorm.weight", "join": "0.eh_proj.weight"}
    for name, tensor in _tensors("", "{expert}.*_proj.weight").items():
        if tensor.startswith(layer := ".layers.{layer}."):
            names[f"first.{name.removeprefix('attention.')}"] = tensor.replace(layer, "0.")
            names[f"second.{name}"] = tensor.replace(layer, "1.")
    return {name: f"layers.{it}" for name, it in (names | {"out_norm": "1.final_layernorm.weight"}).items()}


# transformers 5 saves an infinity as an object.
NO_STEP_LIMIT = [0, float("inf")], [0, {"__float__": "Infinity"}]
_OLDER = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_OLDER["mamba_dt_limit"] = "time_step_limit"


def _respell(found: Settings) -> Settings:
    kinds = found.get("layer_types") or found.get("layers_block_type")
    if not kinds and isinstance(pattern := found.get("hybrid_override_pattern", "ME*-"), str):
        kinds = [_LETTERS.get(letter, letter) for letter in pattern]
    if not isinstance(kinds, list):
        raise InputError(f"layers_block_type is {shown(kinds)}. Give it as a list, or hybrid_override_pattern as text.")
    older = {new: found[old] for old, new in _OLDER.items() if old in found}
    return older | {"layer_types": kinds, "num_hidden_layers": len(kinds)}


def _write(model: NemotronH) -> Settings:
    letters = dict(zip(("mamba", "attention", "dense", "experts"), _LETTERS, strict=True))
    pattern = {"hybrid_override_pattern": "".join(map(letters.__getitem__, model.kinds))}
    return pattern | ({"mtp_hybrid_override_pattern": "*E" if model.experts else "*-"} if model.mtp_layers else {})


def _read(found: Settings) -> Settings:
    return NO_ROPE | ({} if "moe" in found["layer_types"] else {"experts": 0})


NEMOTRON_H = ModelType(
    "nemotron_h",
    "NemotronHForCausalLM",
    spellings=(_tensors("backbone", "{expert}.*_proj.weight"), _tensors("model", "*_proj")),
    keys={key: it for key, it in deepseek.GLM4_MOE.keys.items() if key in ("mlp", "dense_mlp", "experts", "top_k")}
    | {"expert_groups": "n_group", "top_groups": "topk_group", "normalize_top_k": "norm_topk_prob"}
    | {"router_scale": "routed_scaling_factor", "shared_mlp": "moe_shared_expert_intermediate_size"}
    | {"mamba_heads": "mamba_num_heads", "mamba_dim": "mamba_head_dim", "mamba_groups": "n_groups"}
    | {"mamba_state": "ssm_state_size", "taps": "conv_kernel", "conv_bias": "use_conv_bias"}
    | {"norm_eps": "layer_norm_epsilon"},
    always={"router": "sigmoid"},
    defaults={"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5}
    | {"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4}
    | {"use_conv_bias": True, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "norm_topk_prob": True}
    | {"routed_scaling_factor": 1.0, "num_nextn_predict_layers": 1},
    only={"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",), "use_bias": (False,), "moe_latent_size": ()}
    | {"time_step_limit": NO_STEP_LIMIT, "hidden_dropout": (0,)},
    dropped=("auto_map", "layers_block_type", *_OLDER),
    layer_types=_LISTS,
    respell=_respell,
    read=_read,
    write=_write,
    rejects=deepseek.groups_too_small,
    predictors=PredictorNames("num_nextn_predict_layers", "mtp.", _predictor_tensors(), weight=0.3),
    peft_refuses=("out_proj",),
    balancing=OF_DEEPSEEK,
)

register(Family("nemotron-h", build, NemotronH, PRESETS, (NEMOTRON_H,)))
