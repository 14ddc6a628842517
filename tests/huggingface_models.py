"""Tiny random transformers models: the outside reference for logits and gradients."""

import copy

import torch
import transformers

from jaxtrain.families.registry import blueprint_of, find_family
from jaxtrain.huggingface.weights.tensor_names import TensorNames

# The other implementations leave out soft caps, or refuse odd sizes.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
SHAPE = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 256,
}
# Each family has what sets it apart switched on. Llama's three bands of frequencies are all in use at head_dim 8.
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}},
    "mistral": {"head_dim": 16, "sliding_window": 11},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
# Odd sizes, which `tp=2` and `ep=2` still divide, and every option away from its default.
ODD = {"hidden_size": 36, "intermediate_size": 26, "num_hidden_layers": 3, "num_attention_heads": 6}
ODD |= {"rms_norm_eps": 3e-3, "pad_token_id": None}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "rope_theta": 40.0, "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"beta_fast": 6.0, "beta_slow": 1.5}
# With 6 choices from 2 groups, a rating by the best 3 would differ from these models' rating by the best 2.
GROUPED = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 6, "n_shared_experts": 2}
GROUPED |= {"moe_intermediate_size": 10, "routed_scaling_factor": 1.7}
GEMMA = ODD | WINDOWS | {"head_dim": 10, "query_pre_attn_scalar": 3, "final_logit_softcapping": 2.5}
LONGROPE = {"rope_type": "longrope", "rope_theta": 300.0, "partial_rotary_factor": 0.7}
LONGROPE |= {"short_factor": [1.1, 1.4], "long_factor": [2.0, 5.0]}
NEWER = {
    "deepseek_v3": ODD
    | GROUPED
    | {"num_key_value_heads": 6, "first_k_dense_replace": 1, "q_lora_rank": 11, "kv_lora_rank": 13, "v_head_dim": 5}
    | {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "rope_parameters": YARN | {"mscale": 1.6, "mscale_all_dim": 0.7}},
    "gpt_oss": ODD
    | WINDOWS
    | {"head_dim": 10, "num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 0.8, "swiglu_alpha": 1.3}
    | {"rope_parameters": YARN | {"truncate": False}},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "tie_word_embeddings": False, "rope_parameters": PLAIN},
    "gemma3_text": GEMMA
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0},
            "sliding_attention": PLAIN | {"rope_theta": 20.0},
        }
    },
    "olmo2": ODD | {"tie_word_embeddings": True, "rope_parameters": PLAIN},
    "olmo3": ODD
    | WINDOWS
    | {"rope_parameters": {"full_attention": YARN | {"attention_factor": 1.3}, "sliding_attention": PLAIN}},
    "smollm3": ODD
    | WINDOWS
    | {"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "tie_word_embeddings": False, "rope_parameters": YARN},
    "phi3": ODD | {"sliding_window": 7, "original_max_position_embeddings": 64, "rope_parameters": LONGROPE},
    "glm4_moe": ODD
    | GROUPED
    | {"head_dim": 12, "first_k_dense_replace": 2, "attention_bias": True, "use_qk_norm": True, "norm_topk_prob": False}
    | {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.7}},
    "qwen2_moe": ODD
    | WINDOWS
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 10, "shared_expert_intermediate_size": 14}
    | {"norm_topk_prob": True, "mlp_only_layers": [1], "use_sliding_window": True, "rope_parameters": PLAIN},
    "ministral": ODD | WINDOWS | {"head_dim": 10, "rope_parameters": PLAIN},
}
LINEAR, FULL = "linear_attention", "full_attention"
DELTA = ODD | {
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 12,
    "attention_bias": True,
    "linear_conv_kernel_dim": 3,
}
DELTA |= {"linear_num_key_heads": 6, "linear_num_value_heads": 12, "linear_key_head_dim": 5, "linear_value_head_dim": 7}
DELTA |= {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]}}
GATED = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 10, "shared_expert_intermediate_size": 14}
MULTIPLIERS = ODD | {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "attention_multiplier": 0.3}
MULTIPLIERS |= {"logits_scaling": 1.5, "attention_bias": True, "tie_word_embeddings": True, "rope_parameters": PLAIN}
NEWER |= {
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA | GATED,
    "qwen3_next": DELTA
    | GATED
    | {"norm_topk_prob": False, "mlp_only_layers": [0], "rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    "kimi_linear": ODD
    | {"num_key_value_heads": 6, "q_lora_rank": 11, "kv_lora_rank": 13, "v_head_dim": 5, "qk_nope_head_dim": 6}
    | {"qk_rope_head_dim": 8, "num_experts": 12, "num_expert_group": 3, "topk_group": 2, "num_experts_per_token": 6}
    | {"num_shared_experts": 2, "moe_intermediate_size": 10, "routed_scaling_factor": 1.7, "moe_renormalize": False}
    | {
        "linear_attn_config": {"num_heads": 12, "head_dim": 5, "short_conv_kernel_size": 3}
        | {"kda_layers": [1, 3], "full_attn_layers": [2]}
    },
    "nemotron_h": ODD
    | GROUPED
    | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-*ME", "head_dim": 10, "layer_norm_epsilon": 3e-3}
    | {"mamba_num_heads": 12, "mamba_head_dim": 5, "n_groups": 6, "ssm_state_size": 7, "conv_kernel": 3}
    | {"use_conv_bias": False, "chunk_size": 8, "moe_shared_expert_intermediate_size": 14, "norm_topk_prob": False},
    "granite": MULTIPLIERS,
    "granitemoehybrid": MULTIPLIERS
    | {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope", "mamba_chunk_size": 8}
    | {"mamba_n_heads": 12, "attention_bias": False, "mamba_expand": 3, "mamba_d_state": 7, "mamba_d_conv": 5}
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "shared_intermediate_size": 14},
    "lfm2": ODD
    | {"full_attn_idxs": [1], "conv_L_cache": 4, "conv_bias": True, "norm_eps": 3e-3, "rope_parameters": PLAIN}
    | {"block_ffn_dim_multiplier": 1.3, "block_multiple_of": 6, "tie_word_embeddings": False},
    "ministral3": ODD
    | {"head_dim": 10, "sliding_window": 7}
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 4, "factor": 64.0, "llama_4_scaling_beta": 0.4}},
    "minimax_m2": ODD
    | {"head_dim": 12, "rotary_dim": 8, "num_local_experts": 6, "num_experts_per_tok": 3, "rope_parameters": PLAIN},
    "llama4_text": ODD
    | {"head_dim": 10, "no_rope_layers": [1, 0, 1], "moe_layers": [1, 2], "intermediate_size_mlp": 14}
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "attention_chunk_size": 5, "floor_scale": 4, "attn_scale": 0.4}
    | {"rope_parameters": FAMILIES["llama"]["rope_parameters"]},
    "gemma4_text": ODD
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "sliding_attention", FULL, "sliding_attention", FULL],
    }
    | {"sliding_window": 7, "head_dim": 10, "global_head_dim": 16, "num_global_key_value_heads": 6}
    | {"attention_k_eq_v": True, "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 2.5}
    | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 257, "tie_word_embeddings": False}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 10}
    | {
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.4, "factor": 2.0},
            "sliding_attention": PLAIN,
        }
    },
    "glm4_moe_lite": NEWER["deepseek_v3"] | {"mlp_layer_types": ["dense", "dense", "sparse"], "rope_interleave": False},
}


def save_model(folder, family="llama", *, seed=0, dtype=torch.float32, max_shard_size="40KB", **changes):
    """Saves a model in several shards and returns it. `changes` are keys of its config.json."""
    settings = copy.deepcopy(SHAPE | (FAMILIES | NEWER).get(family, {}) | changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # Scales of one and biases of zero would hide a weight that is dropped or misplaced.
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name or name.endswith("scale") else 0.0, 0.15, generator=generator)
            weight.copy_(weight.to(dtype))
        for name, bias in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                bias.normal_(0.0, 0.1, generator=generator)
            if name.endswith("layer_scalar"):
                bias.normal_(1.0, 0.1, generator=generator)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return model.eval() if dtype == torch.float32 else load_model(folder)


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER)


def to_ours(tensors, model, model_type=None):
    """Torch weights or gradients by transformers' names, as numpy arrays under the names of our `model` config."""
    arrays = {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
    kinds = find_family(model.family).model_types
    kinds = [kind for kind in kinds if kind.name == model_type] or kinds
    candidates = (TensorNames.found_in(model, arrays, kind) for kind in kinds)
    names = min(candidates, key=lambda names: len(names.shapes.keys() ^ arrays.keys()))
    return {name: names.read(name, arrays) for name in blueprint_of(model).weights}


def gradients_of(reference, model):
    """The gradients that `backward` left on a transformers model, under our names."""
    tensors = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in reference.named_parameters()}
    untrained = {name: torch.zeros_like(value) for name, value in reference.state_dict().items()}
    return to_ours(untrained | tensors, model, reference.config.model_type)
