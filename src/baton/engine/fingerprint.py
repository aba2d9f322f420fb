"""A model's fingerprint: the hash that two workers must share before KV or a request moves between them.

The text that is hashed is a contract between releases. If it changed for a model whose bits did not, a rolling upgrade
would split the fleet in two. So a new field goes last, with `omit_if`, and a renamed one keeps its label.
"""

import torch
import xxhash

from baton.core.encoding import Field, RecordWriter, flag, integer, optional, real, real_or_neutral, tuple_of, word
from baton.kernels.protocol import KvShape
from baton.models.spec import ModelSpec

ROPE = RecordWriter(
    "Rope",
    Field("frequencies", tuple_of(real)),
    Field("scale", str),  # 1 for plain RoPE and 1.0 for a GGUF file's factors; a test pins both
    Field("short_context", integer),
    Field("short_frequencies", tuple_of(real)),
)

LAYER = RecordWriter(
    "LayerSpec",
    Field("attention_scale", real),
    Field("mlp_size", integer),
    Field("rope", optional(ROPE)),
    Field("window", integer),
    Field("experts", integer),
)

MODEL = RecordWriter(
    "ModelSpec",
    Field("vocab_size", integer),
    Field("hidden_size", integer),
    Field("heads", integer),
    Field("kv_heads", integer),
    Field("head_dim", integer),
    Field("max_positions", integer),
    Field("layers", tuple_of(LAYER)),
    Field("norm_epsilon", real),
    Field("tied_head", flag),
    Field("embedding_scale", real_or_neutral),
    Field("learned_positions", flag),
    Field("layer_norm", flag),
    Field("norm_offset", real_or_neutral),
    Field("head_norms", flag),
    Field("output_norms", flag),
    Field("qkv_bias", flag),
    Field("attention_out_bias", flag),
    Field("mlp_bias", flag),
    Field("activation", word),
    Field("gated", flag),
    Field("attention_cap", real_or_neutral),
    Field("logit_cap", real_or_neutral),
    Field("fits_float16", flag),
    Field("active_experts", integer),
    Field("renormalise_experts", flag),
)

KV_SHAPE = RecordWriter(
    "KvShape",
    Field("layers", integer),
    Field("heads", integer),
    Field("block_tokens", integer),
    Field("head_dim", integer),
    Field("dtype", str),
)


def model_fingerprint(weights_digest: str, spec: ModelSpec, dtype: torch.dtype, kv_shape: KvShape) -> str:
    """`spec` and `kv_shape` are those of the whole model, however ranks divide it."""
    text = f"({word(weights_digest)}, {MODEL(spec)}, {dtype}, {KV_SHAPE(kv_shape)})"
    return xxhash.xxh3_128_hexdigest(text.encode())
