"""OLMo 2 and 3: a norm after each block and none before, and one over all heads' queries, and all heads' keys."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxtrain.families import Family, ModelType, llama, preset, register
from jaxtrain.huggingface.configs.model_types import read_layer_types, write_layer_types
from jaxtrain.model import MLP, Attention, Decoder, Embedding, Head, Layers, Operations, RMSNorm, Sizes, keep, weight
from jaxtrain.model.operations import SplitAxis


class NormAcrossHeads(nnx.Module):
    """RMSNorm over an axis that `tp` splits."""

    def __init__(self, sizes: Sizes, axis: SplitAxis) -> None:
        self.axis, self.width, self.eps = axis, sizes[axis], sizes.model.norm_eps
        self.weight = weight(sizes, axis, "norm")

    def __call__(self, x_bshk: Array, ops: Operations) -> Array:
        x_bsf = x_bshk.reshape(*x_bshk.shape[:2], -1).astype(jnp.float32)
        mean_square = ops.sum_over(self.axis, (x_bsf * x_bsf).sum(-1, keepdims=True)) / self.width
        normed_bsf = x_bsf * lax.rsqrt(mean_square + self.eps) * self.weight[...]
        return normed_bsf.astype(x_bshk.dtype).reshape(x_bshk.shape)


class NormedAttention(Attention):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, norm=None)
        self.queries_norm = NormAcrossHeads(sizes, "heads")
        self.keys_norm = NormAcrossHeads(sizes, "kv_heads")

    def heads(self, x_bsd: Array, ops: Operations) -> list[Array]:
        q_bshk, k_bshk, v_bshk = super().heads(x_bsd, ops)
        return [self.queries_norm(q_bshk, ops), self.keys_norm(k_bshk, ops), v_bshk]


class PostNormBlock(nnx.Module):
    def __init__(self, sizes: Sizes) -> None:
        self.attention = NormedAttention(sizes)
        self.attention_out_norm = RMSNorm(sizes)
        self.mlp = MLP(sizes)
        self.mlp_out_norm = RMSNorm(sizes)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd = keep(x_bsd + self.attention_out_norm(self.attention(x_bsd, ops)), "cheap")
        return x_bsd + self.mlp_out_norm(self.mlp(x_bsd, ops))


def build(sizes: Sizes) -> Decoder:
    return Decoder(
        embed=Embedding(sizes),
        layers=Layers(PostNormBlock(sizes), sizes.model.layers),
        final_norm=RMSNorm(sizes),
        head=Head(sizes),
    )


PRESETS = {"tiny-olmo": preset((4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32", rope_base=5e5)}

NORMS_ACROSS_HEADS = {
    "attention.queries_norm": "self_attn.q_norm.weight",
    "attention.keys_norm": "self_attn.k_norm.weight",
}
_TENSORS = llama.TENSORS | {
    **NORMS_ACROSS_HEADS,
    "attention_out_norm": "post_attention_layernorm.weight",
    "mlp_out_norm": "post_feedforward_layernorm.weight",
}
OLMO2 = ModelType("olmo2", "Olmo2ForCausalLM", spellings=(_TENSORS,), defaults={"rms_norm_eps": 1e-5})
OLMO3 = dataclasses.replace(
    OLMO2,
    name="olmo3",
    architecture="Olmo3ForCausalLM",
    keys={"local_rope_base": "rope_theta"},  # Its windowed layers have the same base, but are not stretched.
    defaults={**OLMO2.defaults, "rope_theta": 5e5, "sliding_window": 4096},
    read=lambda found: read_layer_types(found, is_global=lambda layer: layer % 4 == 3),
    write=write_layer_types,
)

register(Family("olmo", build, presets=PRESETS, model_types=(OLMO2, OLMO3)))
