"""The text model of Ministral 3: Llama, with queries that grow with their position, to keep long contexts sharp."""

import jax.numpy as jnp
from jax import Array

from jaxtrain.families import Family, ModelConfig, ModelType, llama, preset, register
from jaxtrain.huggingface.configs.rope import ORIGINAL, write_rope
from jaxtrain.model import MLP, Attention, Decoder, Embedding, Head, Layers, Operations, RMSNorm, Sizes
from jaxtrain.settings.section import NonNegative, Settings, Size


class Ministral3(ModelConfig):
    """A query is multiplied by 1 + `query_growth` × ln(1 + ⌊its position / `query_period`⌋)."""

    query_growth: NonNegative = 0.1
    """How fast queries grow."""
    query_period: Size = 16384
    """The positions between one rise and the next. With `rope_scaling`, an export needs its original length here."""


class SharpenedAttention(Attention):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.growth, self.period = sizes.model.query_growth, sizes.model.query_period

    def heads(self, x_bsd: Array, ops: Operations) -> list[Array]:
        q_bshk, k_bshk, v_bshk = super().heads(x_bsd, ops)
        scale_bs = 1 + self.growth * jnp.log1p(ops.positions // self.period)
        return [(q_bshk * scale_bs[..., None, None]).astype(q_bshk.dtype), k_bshk, v_bshk]


def build(sizes: Sizes) -> Decoder:
    layers = Layers(llama.Block(sizes, SharpenedAttention(sizes), MLP(sizes)), sizes.model.layers)
    return Decoder(embed=Embedding(sizes), layers=layers, final_norm=RMSNorm(sizes), head=Head(sizes))


PRESETS = {"tiny-ministral3": preset((4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32", query_period=32)}

_GROWTH = "llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384, _GROWTH: 0.1}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}


def _respell(found: Settings) -> Settings:
    """The file keeps the two among RoPE's settings."""
    key = "rope_scaling" if found.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := found.get(key) or _YARN, dict):
        return {}
    return {key: rope | {_GROWTH: None}, _GROWTH: rope.get(_GROWTH), ORIGINAL: rope.get(ORIGINAL)}


def _write(model: Ministral3) -> Settings:
    rope = write_rope(model, {}, _YARN, 0)["rope_scaling"] | {"rope_theta": model.rope_base}
    return {"rope_scaling": {ORIGINAL: model.query_period} | rope | {_GROWTH: model.query_growth}}


MINISTRAL3 = ModelType(
    "ministral3",
    "Ministral3ForCausalLM",
    spellings=(llama.TENSORS,),
    keys={"sliding_window": "sliding_window", "query_growth": _GROWTH, "query_period": ORIGINAL},
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144},
    respell=_respell,
    write=_write,
    leaves_out=lambda found: llama.BESIDE_THE_TEXT_MODEL,
    multimodal="mistral3",
)

register(Family("ministral3", build, Ministral3, PRESETS, (MINISTRAL3,)))
