"""Small random models of each family, with every detail switched on."""

import functools
import tempfile

import torch

from tests.checkpoints import save_tiny_model

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 16.0, "rope_theta": 1000.0, **ORIGINAL}
WINDOWS = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
GEMMA2 = {"sliding_window": 37, "query_pre_attn_scalar": 9}
GEMMA3 = GEMMA2 | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    },
}
PHI = {"hidden_size": 72, "head_dim": None}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 4.0, 9.0]}
UNUSED_BY_GPT2 = dict.fromkeys(("intermediate_size", "num_key_value_heads", "head_dim"))

# name: (model_type, settings, the details that it must not do without)
VARIANTS = {
    "Llama 2": ("llama", {"num_key_value_heads": 6, "rms_norm_eps": 0.1}, "epsilon"),
    "Llama 3": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"rope_theta": 5000.0}},
        "rope_scaling",
    ),
    "Llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32, "shard_size": "200KB"},
        "qkv_bias out_bias mlp_bias",
    ),
    "Llama with YaRN's options": (
        "llama",
        {
            "rope_parameters": YARN
            | {"beta_fast": 4.0, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
        },
        "rope_scaling rope_sharpness",
    ),
    "Mistral": ("mistral", {"sliding_window": 37}, "window"),
    "Mixtral": ("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 2}, "second_expert renormalising"),
    "Qwen2": (
        "qwen2",
        WINDOWS | {"rope_parameters": YARN},
        "qkv_bias window windows_by_layer rope_scaling rope_sharpness",
    ),
    "Qwen3": ("qwen3", {"sliding_window": 37, "tie_word_embeddings": True}, "head_norms"),
    "Qwen3-MoE": (
        "qwen3_moe",
        {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 27, "mlp_only_layers": [1]},
        "head_norms second_expert renormalising",
    ),
    "Qwen3-MoE renormalised": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 27,
            "norm_topk_prob": True,
            "decoder_sparse_step": 3,
        },
        "renormalising",
    ),
    "Gemma": ("gemma", {"num_key_value_heads": 1, "hidden_act": "gelu"}, "embedding_scale norm_offset gelu"),
    "Gemma 2": (
        "gemma2",
        GEMMA2 | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0},
        "attention_cap logit_cap output_norms attention_scale window windows_by_layer gelu embedding_scale norm_offset",
    ),
    "Gemma 3": ("gemma3_text", GEMMA3, "head_norms output_norms window windows_by_layer second_theta attention_scale"),
    "Gemma 3 multimodal": ("gemma3", GEMMA3 | {"shard_size": "100KB"}, "second_theta"),
    "Phi-3": (
        "phi3",
        PHI | {"sliding_window": 37, "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}},
        "window partial_rotary",
    ),
    "Phi-4 mini": (
        "phi3",
        PHI | ORIGINAL | {"tie_word_embeddings": True, "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}},
        "rope_scaling rope_sharpness",
    ),
    "GPT-2": (
        "gpt2",
        UNUSED_BY_GPT2 | {"n_inner": 101, "scale_attn_by_inverse_layer_idx": True},
        "positions layer_norm qkv_bias out_bias mlp_bias gelu attention_scale",
    ),
}


@functools.cache
def _saved(name):
    folder, (model_type, settings, _) = tempfile.TemporaryDirectory(), VARIANTS[name]
    save_tiny_model(folder.name, model_type, **settings)
    return folder


def folder_of(name):
    return _saved(name).name
