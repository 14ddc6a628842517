"""gpt-oss: attention sinks, a window in every other layer, biases everywhere, and experts with a clamped SwiGLU."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import model_validator

from jaxtrain.errors import InputError
from jaxtrain.families import Family, InputFirst, ModelConfig, ModelType, llama, preset, register
from jaxtrain.huggingface.configs.balancing import OF_TRANSFORMERS
from jaxtrain.huggingface.configs.model_types import read_layer_types, write_layer_types
from jaxtrain.model import Attention, Decoder, Embedding, Head, Layers, MixtureOfExperts, RMSNorm, Sizes, keep, weight
from jaxtrain.model.operations import Projections
from jaxtrain.settings.section import Positive


class GptOss(ModelConfig):
    """`qkv_bias` also gives the attention's output a bias."""

    swiglu_limit: Positive = 7.0
    """An expert's gate is clamped to at most this, and its other input to within ± this."""
    swiglu_alpha: Positive = 1.702
    """The slope inside the gate's sigmoid."""

    @model_validator(mode="after")
    def _check_has_experts(self) -> Self:
        if not self.experts:
            raise InputError(f"model.family={self.family} needs experts. model.experts=8 would work.")
        return self


class ClampedExperts(nnx.Module):
    """Gate and up alternate along one matrix's columns, as published, so `tp` keeps each pair together."""

    def __init__(self, sizes: Sizes) -> None:
        self.limit, self.alpha = sizes.model.swiglu_limit, sizes.model.swiglu_alpha
        pairs = sizes.where(mlp=2 * sizes["mlp"])
        self.gate_up = weight(pairs, "expert hidden mlp")
        self.gate_up_bias = weight(pairs, "expert mlp", "bias")
        self.down = weight(sizes, "expert mlp hidden", writes_residual=True)
        self.down_bias = weight(sizes, "expert hidden", "bias")

    def __call__(self, rows: Array, ops: Projections) -> Array:
        (both,) = ops.project_in(rows, self.gate_up)
        both = ops.add_bias_in(both, self.gate_up_bias).astype(jnp.float32)
        gate, up = jnp.unstack(both.reshape(*both.shape[:-1], -1, 2), axis=-1)
        gate, up = jnp.minimum(gate, self.limit), jnp.minimum(jnp.maximum(up, -self.limit), self.limit)
        gated = (gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)).astype(rows.dtype)
        return ops.project_out(keep(gated, "cheap"), self.down, bias=self.down_bias)


class BiasedRouting(MixtureOfExperts):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, ClampedExperts(sizes))
        self.router_bias = weight(sizes, "score")

    def logits(self, x_bsd: Array) -> Array:
        return super().logits(x_bsd) + self.router_bias[...]


def build(sizes: Sizes) -> Decoder:
    attention = Attention(sizes, sinks=True, out_bias=sizes.model.qkv_bias)
    return Decoder(
        embed=Embedding(sizes),
        layers=Layers(llama.Block(sizes, attention, BiasedRouting(sizes)), sizes.model.layers),
        final_norm=RMSNorm(sizes),
        head=Head(sizes),
    )


_published = functools.partial(
    preset,
    batch=(512, 4096),
    lr=3e-4,
    head_dim=64,
    qkv_bias=True,
    sliding_window=128,
    top_k=4,
    rope_base=150_000,
    rope_scaling={"type": "yarn", "factor": 32, "original_max_positions": 4096, "truncate": False},
)
PRESETS = {
    "tiny-gpt-oss": preset(
        (4, 128, 8, 4, 128, 257),
        (32, 128),
        3e-3,
        "fp32",
        experts=8,
        qkv_bias=True,
        sliding_window=32,
        global_layers=(1, 3),
    ),
    "gpt-oss-20b": _published((24, 2880, 64, 8, 2880, 201088), experts=32, global_layers=tuple(range(1, 24, 2))),
    "gpt-oss-120b": _published((36, 2880, 64, 8, 2880, 201088), experts=128, global_layers=tuple(range(1, 36, 2))),
}

_TENSORS = llama.TENSORS | {
    "attention.sinks": "self_attn.sinks",
    "mlp.router": "mlp.router.weight",
    "mlp.router_bias": "mlp.router.bias",
    **{f"mlp.experts.{name}": InputFirst(f"mlp.experts.{name}_proj") for name in ("gate_up", "down")},
    **{f"mlp.experts.{name}_bias": f"mlp.experts.{name}_proj_bias" for name in ("gate_up", "down")},
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
GPT_OSS = ModelType(
    "gpt_oss",
    "GptOssForCausalLM",
    spellings=(_TENSORS,),
    keys={"experts": "num_local_experts", "top_k": "num_experts_per_tok", "qkv_bias": "attention_bias"}
    | {"swiglu_limit": "swiglu_limit", "swiglu_alpha": "swiglu_alpha"},
    defaults={"num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
    | {"rope_theta": 150_000.0, "rope_parameters": _YARN, "sliding_window": 128, "attention_bias": True}
    | {"num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    read=lambda found: read_layer_types(found, is_global=lambda layer: layer % 2 == 1),
    write=write_layer_types,
    # At 0.9 the balance loss would outweigh the cross-entropy. The same files switch it off.
    balancing=dataclasses.replace(OF_TRANSFORMERS, placeholder=0.9),
)

register(Family("gpt-oss", build, GptOss, PRESETS, (GPT_OSS,)))
