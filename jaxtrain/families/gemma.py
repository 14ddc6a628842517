"""Gemma 2 and the text model of Gemma 3: a norm before and after each block, GELU, soft caps and windows."""

import dataclasses
import functools
import math

import jax
from flax import nnx
from jax import Array

from jaxtrain.families import Family, ModelConfig, ModelType, llama, preset, register
from jaxtrain.huggingface.configs.model_types import read_layer_types, write_layer_types
from jaxtrain.huggingface.configs.values import positive
from jaxtrain.model import MLP, Attention, Decoder, Embedding, Head, Layers, Operations, RMSNorm, Sizes, keep
from jaxtrain.settings.section import Positive, Settings, Size

# Gemma stores how far a norm's scale is from 1.
norm = functools.partial(RMSNorm, offset=1.0)


class Gemma(ModelConfig):
    """Gemma 2 has the two caps. Gemma 3 has `qk_norm` and `local_rope_base` in their place."""

    query_scalar: Size = 256
    """Attention's scores are divided by the square root of this."""
    attention_cap: Positive | None = None
    """Bounds attention's scores, with a tanh."""
    logit_cap: Positive | None = None
    """Bounds the logits, with a tanh."""


class SandwichBlock(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        model = sizes.model
        self.attention_norm = norm(sizes)
        self.attention = Attention(sizes, norm=norm, scale=model.query_scalar**-0.5, soft_cap=model.attention_cap)
        self.attention_out_norm = norm(sizes)
        self.mlp_norm = norm(sizes)
        self.mlp = MLP(sizes, jax.nn.gelu)
        self.mlp_out_norm = norm(sizes)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd = keep(x_bsd + self.attention_out_norm(self.attention(self.attention_norm(x_bsd), ops)), "cheap")
        return x_bsd + self.mlp_out_norm(self.mlp(self.mlp_norm(x_bsd), ops))


def build(sizes: Sizes) -> Decoder:
    return Decoder(
        embed=Embedding(sizes, scale=math.sqrt(sizes["hidden"])),
        layers=Layers(SandwichBlock(sizes), sizes.model.layers),
        final_norm=norm(sizes),
        head=Head(sizes, soft_cap=sizes.model.logit_cap),
    )


_gemma3 = functools.partial(preset, tied=True, qk_norm=True, norm_eps=1e-6, rope_base=1e6, local_rope_base=1e4)
PRESETS = {
    "tiny-gemma": _gemma3(
        (4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32", query_scalar=16, sliding_window=32, global_layers=(3,)
    ),
    "gemma3-27b": _gemma3(
        (62, 5376, 32, 16, 21504, 262208),
        (512, 8192),
        2e-4,
        head_dim=128,
        query_scalar=168,
        sliding_window=1024,
        global_layers=tuple(range(5, 62, 6)),
        rope_scaling={"type": "linear", "factor": 8},
    ),
}

TENSORS = llama.TENSORS | {
    "attention_out_norm": "post_attention_layernorm.weight",
    "mlp_norm": "pre_feedforward_layernorm.weight",
    "mlp_out_norm": "post_feedforward_layernorm.weight",
}
_KEYS = {"query_scalar": "query_pre_attn_scalar", "logit_cap": "final_logit_softcapping"}
# A multimodal folder's file gives only the sizes that differ from these.
_DEFAULTS: Settings = (
    {"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    | {"tie_word_embeddings": True, "sliding_window": 4096, "max_position_embeddings": 8192}
)
_GELU = "gelu_pytorch_tanh"


def _read_pattern(found: Settings) -> Settings:
    period = positive(found, "sliding_window_pattern")
    return read_layer_types(found, is_global=lambda layer: layer % period == period - 1)


GEMMA2 = ModelType(
    "gemma2",
    "Gemma2ForCausalLM",
    spellings=(TENSORS,),
    keys=_KEYS | {"attention_cap": "attn_logit_softcapping"},
    defaults=_DEFAULTS | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    only={"hidden_activation": (_GELU,), "hidden_act": (_GELU, "gelu"), "use_bidirectional_attention": (False,)},
    read=lambda found: read_layer_types(found, is_global=lambda layer: layer % 2 == 1),
    write=write_layer_types,
    rejects=llama.heads_not_dividing,
)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    keys=_KEYS | {"local_rope_base": "rope_local_base_freq"},
    always={"qk_norm": True},
    defaults=_DEFAULTS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    dropped=("attn_logit_softcapping",),  # transformers applies none in Gemma 3, whatever this key says.
    read=_read_pattern,
    multimodal="gemma3",
    leaves_out=lambda found: llama.BESIDE_THE_TEXT_MODEL,
)

register(Family("gemma", build, Gemma, PRESETS, (GEMMA2, GEMMA3)))
