"""Qwen2-MoE: its shared expert has a width and a gate of its own, and any of its layers may be dense."""

import collections
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import model_validator

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelConfig, ModelType, llama, preset, register
from jaxtrain.huggingface.configs.model_types import layer_numbers, read_layer_types, write_layer_types
from jaxtrain.huggingface.configs.values import at_least, integers, positive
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
    Sizes,
    weight,
)
from jaxtrain.settings.section import Count, Length, Settings


class Qwen2MoE(ModelConfig):
    """Every token passes through one more expert, whose output is scaled by a sigmoid gate."""

    gated_mlp: Length = 256
    """Width of that expert."""
    mlp_only_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that are dense."""
    dense_mlp: Length = 384
    """Width of their SwiGLU block."""
    separate_runs: bool = False
    """Give each run of consecutive layers a group of its own (`dense`, `layers`, `dense_2`, …), which `train.freeze`
    and `lora.targets` can then name. Under `pp`, every stage sets aside room for all groups."""

    @model_validator(mode="after")
    def _check_has_experts(self) -> Self:
        if bool(self.experts) == (set(range(self.layers)) <= set(self.mlp_only_layers)):
            raise InputError(
                f"model.family={self.family} needs a layer with experts. "
                f"model.experts={self.experts or 8} model.mlp_only_layers=[] would work."
            )
        return self


class WithGatedExpert(MixtureOfExperts):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.gated = MLP(sizes.where(shared_mlp=sizes.model.gated_mlp), width="shared_mlp")
        self.gated_router = weight(sizes.where(score=1), "hidden score", "router")

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        gate_bs1 = jax.nn.sigmoid(jnp.dot(x_bsd.astype(jnp.float32), self.gated_router[...], precision="highest"))
        return super().__call__(x_bsd, ops) + (gate_bs1 * self.gated(x_bsd, ops)).astype(x_bsd.dtype)


def build(sizes: Sizes) -> Decoder:
    model, runs = sizes.model, collections.Counter[str]()
    mlps = {"dense": MLP(sizes.where(mlp=model.dense_mlp)), "layers": WithGatedExpert(sizes)}
    numbers, blocks = collections.defaultdict[str, list[int]](list), {}
    kinds = ["dense" if layer in model.mlp_only_layers else "layers" for layer in range(model.layers)]
    for kind, run in itertools.groupby(range(model.layers), kinds.__getitem__):
        runs[kind] += 1
        name = f"{kind}_{runs[kind]}" if model.separate_runs and runs[kind] > 1 else kind
        numbers[name] += run
        blocks[name] = llama.Block(sizes, Attention(sizes), mlps[kind])
    groups: dict[str, Any] = {name: Layers(blocks[name], len(at), at) for name, at in numbers.items()}
    return Decoder(embed=Embedding(sizes), final_norm=RMSNorm(sizes), head=Head(sizes), **groups)


PRESETS = {"tiny-qwen2-moe": preset((4, 128, 8, 4, 128, 257), (32, 128), 3e-3, "fp32", experts=8, qkv_bias=True)}

TENSORS = llama.TENSORS | {
    **{f"mlp.gated.{name}": f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")},
    "mlp.gated_router": "mlp.shared_expert_gate.weight",
}


def read_dense_layers(found: Settings) -> Settings:
    step, listed = positive(found, "decoder_sparse_step"), integers(found, "mlp_only_layers")
    return {"mlp_only_layers": tuple(n for n in layer_numbers(found) if n in listed or (n + 1) % step)}


def write_dense_layers(model: Any) -> Settings:
    return {"decoder_sparse_step": 1, "mlp_only_layers": list(model.mlp_only_layers)}


def _read(found: Settings) -> Settings:
    model = read_dense_layers(found)
    if len(model["mlp_only_layers"]) == found["num_hidden_layers"]:
        model["experts"] = 0
    if not found.get("use_sliding_window"):
        return model
    windowed = at_least(0, found, "max_window_layers")
    return model | read_layer_types(found, is_global=lambda layer: layer % 2 == 1 or layer >= windowed)


def _write(model: Qwen2MoE) -> Settings:
    return write_dense_layers(model) | {"use_sliding_window": any(model.windows)} | write_layer_types(model)


QWEN2_MOE = ModelType(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    spellings=(TENSORS, TENSORS | llama.FUSED_EXPERTS),
    keys={**llama.QWEN3_MOE.keys, "qkv_bias": "qkv_bias", "dense_mlp": "intermediate_size"}
    | {"gated_mlp": "shared_expert_intermediate_size"},
    defaults={**llama.QWEN2.defaults, "num_key_value_heads": 16, "qkv_bias": True, "decoder_sparse_step": 1}
    | {"num_experts_per_tok": 4, "norm_topk_prob": False},
    dropped=("decoder_sparse_step", "mlp_only_layers"),
    read=_read,
    write=_write,
)

register(Family("qwen2-moe", build, Qwen2MoE, PRESETS, (QWEN2_MOE,)))
