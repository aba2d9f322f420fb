"""A family of models as data: what its decoder computes, and what its checkpoints call their tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from baton.models.rope import Rope

Site = Literal["qkv", "attention_out", "up", "down"]  # a layer's matrices, with their parts fused


@dataclass(frozen=True)
class LayerSpec:
    attention_scale: float
    mlp_size: int  # the size of each expert, if the layer has experts
    rope: Rope | None
    window: int = 0  # how many positions a token sees, its own included; 0 for all
    experts: int = 0


@dataclass(frozen=True)
class ModelSpec:
    """What a decoder computes. The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm_epsilon: float
    tied_head: bool = False
    embedding_scale: float = 1
    learned_positions: bool = False  # a table of positions is added to the embeddings
    layer_norm: bool = False  # norms subtract the mean, and have a bias
    norm_offset: float = 0  # this is added to each norm's weight
    head_norms: bool = False  # each query and key is normalised
    output_norms: bool = False  # the attention's and the MLP's outputs are normalised
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    activation: Literal["silu", "gelu"] = "silu"  # gelu in its tanh form
    gated: bool = True
    attention_cap: float = 0  # x becomes cap * tanh(x / cap); 0 for none
    logit_cap: float = 0
    fits_float16: bool = True  # whether its activations stay within float16's range
    active_experts: int = 0
    renormalise_experts: bool = True  # the active experts' shares add up to 1

    def within(self, max_model_len: int) -> "ModelSpec":
        """Returns the spec as it is served with this context length."""
        layers = (replace(layer, rope=layer.rope and layer.rope.within(max_model_len)) for layer in self.layers)
        return replace(self, layers=tuple(layers))


def site_shapes(spec: ModelSpec) -> dict[tuple[int, Site], tuple[tuple[int, ...], int]]:
    """Maps each (layer, site) that an adapter can change to the outputs of each part, and the inputs."""
    hidden = spec.hidden_size
    queries = spec.heads * spec.head_dim
    keys = spec.kv_heads * spec.head_dim
    shapes: dict[tuple[int, Site], tuple[tuple[int, ...], int]] = {}
    for index, layer in enumerate(spec.layers):
        shapes[index, "qkv"] = (queries, keys, keys), hidden
        shapes[index, "attention_out"] = (hidden,), queries
        if not layer.experts:
            shapes[index, "up"] = (layer.mlp_size,) * (1 + spec.gated), hidden
            shapes[index, "down"] = (hidden,), layer.mlp_size
    return shapes


@dataclass(frozen=True)
class Naming:
    """A checkpoint's module names, without ".weight" or ".bias". In `qkv` and `up`, a single name is a fused tensor."""

    prefixes: tuple[str, ...] = ("model.", "")  # all but the head lies under one of these
    heads: tuple[str, ...] = ("lm_head",)  # the head has one of these names
    embedding: str = "embed_tokens"
    positions: str = "embed_positions"
    final_norm: str = "norm"
    layer: str = "layers.{}"
    # Within a layer:
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    output_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    mlp: str = "mlp"
    router: str = "mlp.gate"
    expert: str = "mlp.experts.{}"
    # Within an MLP or an expert:
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    spare: str = r"rotary_emb\.inv_freq$"  # a pattern for tensors that text does not need; any other extra is an error


@dataclass(frozen=True)
class Family:
    read: Callable[[Any], ModelSpec]  # takes transformers' config, and raises ValueError if it cannot be served
    naming: Naming = field(default_factory=Naming)
    config_as: str = ""  # the model_type as which transformers reads the config, if it does not know this one
