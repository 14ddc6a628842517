"""Llama, and the models that differ from it only in their settings: Mistral, Qwen, Mixtral, SmolLM3 and Phi-3."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from flax import nnx
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.families import Family, ModelConfig, ModelType, preset, register
from jaxtrain.families.registry import TINY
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
    keep,
)
from jaxtrain.settings.section import Settings


class Block(nnx.Module):
    def __init__(
        self, sizes: Sizes, attention: nnx.Module, mlp: nnx.Module, norm: Callable[[Sizes], nnx.Module] = RMSNorm
    ) -> None:
        self.attention_norm = norm(sizes)
        self.attention = attention
        self.mlp_norm = norm(sizes)
        self.mlp = mlp

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd = keep(x_bsd + self.attention(self.attention_norm(x_bsd), ops), "costly")
        return x_bsd + self.mlp(self.mlp_norm(x_bsd), ops)


def groups_of(kinds: Sequence[str], dense: Collection[int], make: Callable[[str, bool], nnx.Module]) -> dict[str, Any]:
    """The layers of each kind that are `dense` among others with experts form a group `KIND_dense`."""
    names = [kind + "_dense" * (layer in dense) for layer, kind in enumerate(kinds)]
    return Layers.by_kind(names, lambda name: make(name.removesuffix("_dense"), name.endswith("_dense")))


def build(sizes: Sizes) -> Decoder:
    mlp = MixtureOfExperts(sizes) if sizes.model.experts else MLP(sizes)
    attention = Attention(sizes, out_bias=sizes.model.out_bias)
    return Decoder(
        embed=Embedding(sizes),
        layers=Layers(Block(sizes, attention, mlp), sizes.model.layers),
        final_norm=RMSNorm(sizes),
        head=Head(sizes),
    )


_qwen3_moe = functools.partial(preset, head_dim=128, rope_base=1e6, norm_eps=1e-6, qk_norm=True, experts=128, top_k=8)
# (layers, hidden, heads, kv_heads, mlp, vocab), (sequences a step, their length), learning rate
PRESETS = {
    "tiny": TINY,
    "tiny-moe": preset((4, 128, 8, 4, 128, 257), (32, 128), 3e-3, "fp32", experts=8, top_k=2),
    "small": preset((6, 384, 8, 4, 1024, 8192), (8, 256), 1e-3, "fp32"),
    "llama3-1b": preset((16, 2048, 32, 8, 8192, 128256), (256, 4096), 4e-4, tied=True, rope_base=5e5),
    "llama3-8b": preset((32, 4096, 32, 8, 14336, 128256), (512, 8192), 3e-4, rope_base=5e5),
    "llama3-70b": preset((80, 8192, 64, 8, 28672, 128256), (512, 8192), 1.5e-4, rope_base=5e5),
    "llama3-405b": preset((126, 16384, 128, 8, 53248, 128256), (2048, 8192), 8e-5, rope_base=5e5),
    "playbook-1b": preset((16, 2048, 32, 32, 8192, 131072), (256, 4096), 3e-4, tied=True),
    "playbook-3b": preset((28, 3072, 32, 32, 8192, 131072), (256, 4096), 3e-4, tied=True),
    "playbook-8b": preset((32, 4096, 32, 32, 14336, 131072), (256, 4096), 3e-4),
    "playbook-80b": preset((80, 8192, 64, 64, 28672, 131072), (256, 4096), 1.5e-4),
    "playbook-469b": preset((126, 16384, 128, 128, 53248, 131072), (256, 4096), 8e-5),
    "mixtral-8x7b": preset((32, 4096, 32, 8, 14336, 32000), (1024, 4096), 3e-4, rope_base=1e6, experts=8, top_k=2),
    "qwen3-30b-a3b": _qwen3_moe((48, 2048, 32, 4, 768, 151936), (1024, 4096), 3e-4),
    "qwen3-235b-a22b": _qwen3_moe((94, 4096, 64, 4, 1536, 151936), (4096, 4096), 2e-4),
}

# A layer's weights are named within their group, and their tensors within `model.layers.N`.
TENSORS = {
    "embed": "model.embed_tokens.weight",
    "attention_norm": "input_layernorm.weight",
    **{f"attention.{name}": f"self_attn.{name}_proj.weight" for name in "qkv"},
    **{f"attention.{name}_bias": f"self_attn.{name}_proj.bias" for name in "qkv"},
    **{f"attention.{name}_norm": f"self_attn.{name}_norm.weight" for name in "qk"},
    "attention.out": "self_attn.o_proj.weight",
    "attention.out_bias": "self_attn.o_proj.bias",
    "mlp_norm": "post_attention_layernorm.weight",
    **{f"mlp.{name}": f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
    "mlp.router": "mlp.gate.weight",
    **{f"mlp.experts.{name}": f"mlp.experts.{{expert}}.{name}_proj.weight" for name in ("gate", "up", "down")},
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
# As transformers 5 holds them in memory: all experts in one tensor, with gate above up.
FUSED_EXPERTS = {f"mlp.experts.{name}": "mlp.experts.gate_up_proj" for name in ("gate", "up")}
FUSED_EXPERTS["mlp.experts.down"] = "mlp.experts.down_proj"
MIXTRAL_TENSORS = {"mlp.router": "block_sparse_moe.gate.weight"} | {
    f"mlp.experts.{ours}": f"block_sparse_moe.experts.{{expert}}.{theirs}.weight"
    for ours, theirs in {"gate": "w1", "up": "w3", "down": "w2"}.items()
}
_PHI3_TENSORS = {f"attention.{name}": "self_attn.qkv_proj.weight" for name in "qkv"}
_PHI3_TENSORS |= {f"mlp.{name}": "mlp.gate_up_proj.weight" for name in ("gate", "up")}
_VISION = {"vision_tower.": "the vision tower", "multi_modal_projector.": "the projector of images"}
BESIDE_THE_TEXT_MODEL = {start + part: what for part, what in _VISION.items() for start in ("", "model.")}


def heads_not_dividing(model: ModelConfig) -> list[str]:
    return ["hidden", "heads"] if model.hidden % model.heads else []


def _read_mistral_window(found: Settings) -> Settings:
    """transformers takes a Mistral that lists its layers' types for a Ministral, and follows the list."""
    return read_layer_types(found, is_global=lambda layer: False)


def _read_qwen_window(found: Settings) -> Settings:
    """Only Qwen3-MoE gives its first `max_window_layers` layers a window too."""
    if not found.get("use_sliding_window"):
        return {}
    if found["model_type"] == "qwen3_moe":
        return {"sliding_window": found["sliding_window"]}
    return read_layer_types(found, is_global=lambda layer: layer < at_least(0, found, "max_window_layers"))


def _write_qwen_window(model: ModelConfig) -> Settings:
    if not model.sliding_window:
        return {"use_sliding_window": False}
    return {"use_sliding_window": True, "max_window_layers": 0} | write_layer_types(model)


def _qwen2_as_another_type(found: Settings) -> tuple[Settings, dict[str, int]]:
    """A Llama with biases, which most programs read. What Llama cannot hold becomes a Qwen2-MoE with no experts."""
    if not found["use_sliding_window"] and not found["hidden_size"] % found["num_attention_heads"]:
        found = {key: value for key, value in found.items() if "window" not in key and key != "layer_types"}
        biases = {f"model.layers.{n}.self_attn.o_proj.bias": found["hidden_size"] for n in layer_numbers(found)}
        return found | {"model_type": "llama", "architectures": [LLAMA.architecture], "attention_bias": True}, biases
    unused = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")
    dense = dict.fromkeys(unused, 1) | {"mlp_only_layers": list(layer_numbers(found)), "attention_bias": None}
    return found | dense | {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"]}, {}


def layers_without_rope(found: Settings) -> tuple[int, ...]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    layers, rotates = layer_numbers(found), integers(found, "no_rope_layers")
    rotates = rotates or [(layer + 1) % positive(found, "no_rope_layer_interval") for layer in layers]
    if len(rotates) < len(layers):
        raise InputError(f"no_rope_layers has {len(rotates)} entries, for num_hidden_layers={len(layers)}.")
    return tuple(layer for layer in layers if not rotates[layer])


def _read_smollm3(found: Settings) -> Settings:
    """Only the layers without RoPE may have a window."""
    unturned = layers_without_rope(found)
    windows = read_layer_types(found, is_global=lambda n: n not in unturned or not found.get("use_sliding_window"))
    return windows | {"no_rope_layers": unturned}


def _write_smollm3(model: ModelConfig) -> Settings:
    rotates = [int(layer not in model.no_rope_layers) for layer in range(model.layers)]
    return {"no_rope_layers": rotates, "use_sliding_window": any(model.windows)} | write_layer_types(model)


def _not_for_phi3(model: ModelConfig) -> list[str]:
    stretch = model.rope_scaling
    fits = not stretch or (stretch.type == "longrope" and model.head_dim == model.hidden // model.heads)
    return [] if fits else ["rope_scaling"]


LLAMA = ModelType(
    "llama",
    "LlamaForCausalLM",
    spellings=(TENSORS,),
    keys={"qkv_bias": "attention_bias", "out_bias": "attention_bias"},
    read=lambda found: {} if found.get("attention_bias") else {"qkv_bias": False, "out_bias": False},
    rejects=heads_not_dividing,
)
MISTRAL = ModelType(
    "mistral",
    "MistralForCausalLM",
    spellings=(TENSORS,),
    keys={"sliding_window": "sliding_window"},
    defaults={"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    read=_read_mistral_window,
)
QWEN2 = ModelType(
    "qwen2",
    "Qwen2ForCausalLM",
    spellings=(TENSORS,),
    always={"qkv_bias": True},
    defaults={
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "max_position_embeddings": 32768,
    },
    only={"attention_bias": (False, True)},  # It has its three biases, whatever this key says.
    read=_read_qwen_window,
    write=_write_qwen_window,
    imposed_tokenizer=("Qwen2Tokenizer", _qwen2_as_another_type),
)
QWEN3 = dataclasses.replace(
    QWEN2,
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    always={"qk_norm": True},
    defaults={**QWEN2.defaults, "head_dim": 128},
    only={},
    imposed_tokenizer=None,
)
MIXTRAL = ModelType(
    "mixtral",
    "MixtralForCausalLM",
    spellings=(TENSORS | MIXTRAL_TENSORS, TENSORS, TENSORS | FUSED_EXPERTS),
    keys={"sliding_window": "sliding_window", "experts": "num_local_experts", "top_k": "num_experts_per_tok"},
    defaults={**MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_experts_per_tok": 2},
)
QWEN3_MOE = dataclasses.replace(
    QWEN3,
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    spellings=(TENSORS, TENSORS | FUSED_EXPERTS),
    keys={
        "experts": "num_experts",
        "top_k": "num_experts_per_tok",
        "mlp": "moe_intermediate_size",
        "normalize_top_k": "norm_topk_prob",
    },
    defaults={**QWEN2.defaults, "num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
)
MINISTRAL = dataclasses.replace(MISTRAL, name="ministral", architecture="MinistralForCausalLM", write=write_layer_types)
SMOLLM3 = ModelType(
    "smollm3",
    "SmolLM3ForCausalLM",
    spellings=(TENSORS,),
    defaults={"num_key_value_heads": 4, "tie_word_embeddings": True, "max_position_embeddings": 32768}
    | {"rope_theta": 2e6, "no_rope_layer_interval": 4},
    read=_read_smollm3,
    write=_write_smollm3,
)
PHI3 = ModelType(
    "phi3",
    "Phi3ForCausalLM",
    spellings=(TENSORS | _PHI3_TENSORS,),
    keys={"sliding_window": "sliding_window", "rope_fraction": "partial_rotary_factor"},
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    only={"resid_pdrop": (0,), "embd_pdrop": (0,), "lm_head_bias": (False,)},
    dropped=("auto_map",),  # It names a copy of the code that transformers has since taken in.
    rejects=_not_for_phi3,
)

MODEL_TYPES = (LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE, MINISTRAL, SMOLLM3, PHI3)
register(Family("llama", build, presets=PRESETS, model_types=MODEL_TYPES))
