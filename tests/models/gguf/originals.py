"""The small random models that the GGUF files in files/ were converted from. write_files.py converts them.

Their weights are numbers that the file's type holds exactly, so each file is the same model as its original.
"""

import functools
import json
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from safetensors.torch import load_file, save_file

from tests.checkpoints import TINY_TEMPLATE, save_tiny_model
from tests.models.families import LLAMA3, ORIGINAL, UNUSED_BY_GPT2, YARN

FILES = Path(__file__).with_name("files")

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
_TIED = {"tie_word_embeddings": True}
_GEMMA = {"sliding_window": 37, "query_pre_attn_scalar": 16}
_GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 4.0, 9.0]}
_PHI = _TIED | ORIGINAL | {"head_dim": None, "sliding_window": 37}
_SENTENCE_PIECE = ("mistral", "mixtral", "gemma", "gemma2", "gemma3_text", "phi3")

# name: (model_type, the type of its matrices, settings)
VARIANTS = {
    "llama3": ("llama", "Q4_0", {"rope_parameters": LLAMA3 | {"rope_theta": 5000.0}}),
    "llama-biases": ("llama", "F16", _TIED | {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1}),
    "mistral": ("mistral", "Q8_0", _TIED | {"sliding_window": None, "rms_norm_eps": 0.1}),
    "mixtral": ("mixtral", "Q4_0", _TIED | {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", "Q4_0", _TIED | {"rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False}}),
    "qwen3": ("qwen3", "BF16", _TIED | {"num_hidden_layers": 1}),
    "qwen3-moe": (
        "qwen3_moe",
        "Q4_0",
        _TIED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma": ("gemma", "Q4_0", {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", "Q4_0", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", "Q4_0", _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPES}),
    "phi3": ("phi3", "Q4_0", _PHI | {"rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.75}}),
    "gpt2": ("gpt2", "Q8_0", UNUSED_BY_GPT2 | {"max_position_embeddings": 128, "n_ctx": 128}),
}
SPLIT = "mistral"  # is in two files


def file_of(name):
    return min(FILES.glob(f"{name}-{VARIANTS[name][1]}*.gguf"))


def original_of(name):
    return _saved(name).name


@functools.cache
def _saved(name):
    folder, (model_type, kind, settings) = tempfile.TemporaryDirectory(), VARIANTS[name]
    path = Path(save_tiny_model(folder.name, model_type, dtype=torch.float32, **_SIZES | settings))
    tensors = load_file(path / "model.safetensors")
    tensors = {key: _weights(key, tensor.shape, GGMLQuantizationType[kind]) for key, tensor in tensors.items()}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    if model_type in _SENTENCE_PIECE:
        (path / "tokenizer.json").unlink()
        shutil.copy(FILES / "tokenizer.model", path)
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TINY_TEMPLATE}
        # As Gemma's lists them. The converter does not find user-defined pieces in tokenizer.model.
        config["added_tokens_decoder"] = {"4": {"content": "<table>", "special": False, "normalized": False}}
        (path / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def _weights(name, shape, kind):
    """From the one generator whose numbers NumPy promises never to change."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.4, 0.4, shape).astype(np.float32)
    if len(shape) == 1:
        is_norm = name.endswith("weight")
        return torch.from_numpy(np.round(values * 256) / 256 + is_norm)
    transposed = ".c_" in name  # GPT-2's
    rounded = quants.dequantize(quants.quantize(values.T.copy() if transposed else values, kind), kind)
    return torch.from_numpy(rounded.T.copy() if transposed else rounded)
