"""A model's architecture as data, read from its Hugging Face config."""

from dataclasses import dataclass

from baton.core.errors import StartupError
from baton.models.config import read_config
from baton.models.folder import ModelFolder
from baton.models.rope import rope_frequencies


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]  # radians per position, for each pair of a head's dimensions
    max_positions: int
    tied_head: bool


def read_spec(folder: ModelFolder) -> ModelSpec:
    """Refuses by name whatever the decoder would get wrong."""
    config = read_config(folder)
    supported = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}
    for key, expected in supported.items():
        if (value := getattr(config, key, expected)) != expected:
            raise StartupError(f"{folder.name} sets {key} to {value!r}, which Baton does not support")
    if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise StartupError(f"{folder.name} needs an even head_dim, and num_key_value_heads to divide its heads")
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=rope_frequencies(config.rope_parameters, config.head_dim),
        max_positions=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
    )
