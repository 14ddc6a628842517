"""MiniMax-M2: experts with a sigmoid router, and OLMo's norms across all heads' queries and keys."""

from jaxtrain.families import Family, ModelType, llama, olmo, preset, register
from jaxtrain.huggingface.configs.values import positive
from jaxtrain.model import MLP, Decoder, Embedding, Head, Layers, MixtureOfExperts, RMSNorm, Sizes
from jaxtrain.settings.section import Settings


def build(sizes: Sizes) -> Decoder:
    block = llama.Block(
        sizes, olmo.NormedAttention(sizes), MixtureOfExperts(sizes) if sizes.model.experts else MLP(sizes)
    )
    layers = Layers(block, sizes.model.layers)
    return Decoder(embed=Embedding(sizes), layers=layers, final_norm=RMSNorm(sizes), head=Head(sizes))


PRESETS = {
    "tiny-minimax": preset(
        (4, 128, 8, 4, 128, 257), (32, 128), 3e-3, "fp32", experts=8, router="sigmoid", rope_fraction=0.5
    )
}

_TENSORS = llama.TENSORS | olmo.NORMS_ACROSS_HEADS | {"mlp.balance_bias": "mlp.e_score_correction_bias"}
_PUBLISHED = _TENSORS | llama.MIXTRAL_TENSORS | {"mlp.balance_bias": "block_sparse_moe.e_score_correction_bias"}


def _respell(found: Settings) -> Settings:
    if found.get("partial_rotary_factor") or found.get("rotary_dim") is None:
        return {}
    return {"partial_rotary_factor": positive(found, "rotary_dim") / positive(found, "head_dim")}


MINIMAX_M2 = ModelType(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    spellings=(_PUBLISHED, _TENSORS | llama.FUSED_EXPERTS),
    keys={"experts": "num_local_experts", "top_k": "num_experts_per_tok", "rope_fraction": "partial_rotary_factor"},
    always={"router": "sigmoid"},
    defaults={"num_key_value_heads": 8, "head_dim": 128, "num_experts_per_tok": 8, "rope_theta": 5e6}
    | {"max_position_embeddings": 196608},
    only={"scoring_func": ("sigmoid",), "use_qk_norm": (True,), "qk_norm_type": ("per_layer",)}
    | {"use_routing_bias": (True,), "shared_intermediate_size": (0,)},
    dropped=("auto_map",),
    respell=_respell,
    write=lambda model: {"rotary_dim": model.rope_width},
)

register(Family("minimax", build, presets=PRESETS, model_types=(MINIMAX_M2,)))
