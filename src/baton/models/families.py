"""The families that Baton comes with, by their model_type. docs/models.md says how to add one."""

import math
from dataclasses import replace
from typing import Any, Literal

from baton.models.rope import read_rope
from baton.models.spec import Family, LayerSpec, ModelSpec, Naming

_ACTIVATIONS: dict[str, Literal["silu", "gelu"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
}


def read_decoder(config: Any, windowed: bool = True, partial_rotary: bool = False, **differences: Any) -> ModelSpec:
    """Read the keys that most families share with Llama. `differences` are fields of ModelSpec."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = (getattr(config, "sliding_window", None) or 0) if windowed else 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layers of the type {min(unknown)!r} are not supported")
    scale = getattr(config, "query_pre_attn_scalar", head_dim) ** -0.5
    ropes = {kind: config.rope_parameters.get(kind, config.rope_parameters) for kind in kinds}
    if not partial_rotary and any(rope.get("partial_rotary_factor") not in (None, 1) for rope in ropes.values()):
        raise ValueError("partial_rotary_factor is not supported in this family")
    layers = {
        kind: LayerSpec(
            attention_scale=scale,
            mlp_size=config.intermediate_size,
            rope=read_rope(rope, head_dim, config.max_position_embeddings),
            window=window if kind == "sliding_attention" else 0,
        )
        for kind, rope in ropes.items()
    }
    # Qwen's instructions for a longer context add YaRN, and leave max_position_embeddings as it was.
    yarns = [rope for rope in ropes.values() if rope["rope_type"] == "yarn"]
    stretched = [int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)) for rope in yarns]
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_positions=max([config.max_position_embeddings, *stretched]),
        layers=tuple(layers[kind] for kind in kinds),
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        qkv_bias=getattr(config, "attention_bias", False),
        attention_out_bias=getattr(config, "attention_bias", False),
        mlp_bias=getattr(config, "mlp_bias", False),
    )
    if "activation" not in differences:
        differences["activation"] = _activation(config.hidden_act)
    return replace(spec, **differences)


def _activation(name: str) -> Literal["silu", "gelu"]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported; Baton has {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _mixtral(config: Any) -> ModelSpec:
    spec = read_decoder(config, active_experts=config.num_experts_per_tok)
    return replace(spec, layers=tuple(replace(layer, experts=config.num_local_experts) for layer in spec.layers))


def _qwen3_moe(config: Any) -> ModelSpec:
    routing = {"active_experts": config.num_experts_per_tok, "renormalise_experts": config.norm_topk_prob}
    spec = read_decoder(config, head_norms=True, **routing)
    layers = [
        layer
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        else replace(layer, experts=config.num_experts, mlp_size=config.moe_intermediate_size)
        for index, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=tuple(layers))


def _gemma(config: Any, **differences: Any) -> ModelSpec:
    return read_decoder(config, embedding_scale=math.sqrt(config.hidden_size), norm_offset=1, **differences)


def _gemma1(config: Any) -> ModelSpec:
    """Gemma's first checkpoints say "gelu", but were trained with the tanh form."""
    activation = "gelu" if config.hidden_act == "gelu" else _activation(config.hidden_act)
    return _gemma(config, windowed=False, activation=activation)


def _gemma2(config: Any) -> ModelSpec:
    caps = {"attention_cap": config.attn_logit_softcapping or 0, "logit_cap": config.final_logit_softcapping or 0}
    return _gemma(
        config, activation=_activation(config.hidden_activation), output_norms=True, fits_float16=False, **caps
    )


def _gemma3(config: Any) -> ModelSpec:
    spec = _gemma2(config.get_text_config())
    # transformers ignores these settings, so there is nothing to check them against.
    if spec.attention_cap:
        raise ValueError("attn_logit_softcapping is not supported in Gemma 3")
    if spec.logit_cap and config.get_text_config() is not config:
        raise ValueError("final_logit_softcapping is not supported in multimodal Gemma 3")
    return replace(spec, head_norms=True, tied_head=config.tie_word_embeddings)


def _gpt2(config: Any) -> ModelSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1
    divisors = range(1, 1 + config.n_layer) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        max_positions=config.n_positions,
        layers=tuple(LayerSpec(scale / divisor, config.n_inner or 4 * config.n_embd, None) for divisor in divisors),
        norm_epsilon=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        learned_positions=True,
        layer_norm=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        activation=_activation(config.activation_function),
        gated=False,
    )


_GEMMA2_NAMES = Naming(mlp_norm="pre_feedforward_layernorm")
_GEMMA3_NAMES = replace(
    _GEMMA2_NAMES,
    prefixes=("language_model.model.", "model.language_model.", "model.", ""),
    heads=("language_model.lm_head", "lm_head"),
    spare=r"(^|\.)(vision_tower|multi_modal_projector)\.",
)
_MIXTRAL_NAMES = Naming(
    router="block_sparse_moe.gate", expert="block_sparse_moe.experts.{}", up=("w1", "w3"), down="w2"
)
_PHI_NAMES = Naming(qkv=("self_attn.qkv_proj",), up=("gate_up_proj",))
_GPT2_NAMES = Naming(
    prefixes=("transformer.", ""),
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up=("c_fc",),
    down="c_proj",
    transposed=True,
    spare=r"\.attn\.(masked_)?bias$",  # the causal mask
)

FAMILIES = {
    "llama": Family(lambda config: read_decoder(config, windowed=False)),
    "mistral": Family(read_decoder),
    "mixtral": Family(_mixtral, _MIXTRAL_NAMES),
    "qwen2": Family(lambda config: read_decoder(config, qkv_bias=True, attention_out_bias=False)),
    "qwen3": Family(lambda config: read_decoder(config, head_norms=True)),
    "qwen3_moe": Family(_qwen3_moe),
    "gemma": Family(_gemma1),
    "gemma2": Family(_gemma2, _GEMMA2_NAMES),
    "gemma3_text": Family(_gemma3, _GEMMA3_NAMES),
    "gemma3": Family(_gemma3, _GEMMA3_NAMES),
    "phi3": Family(lambda config: read_decoder(config, partial_rotary=True), _PHI_NAMES),
    "gpt2": Family(_gpt2, _GPT2_NAMES),
}
