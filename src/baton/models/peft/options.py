"""Reads adapter_config.json. Each option is applied, is known to be harmless at inference, or is refused."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton.core.errors import StartupError

_MAX_ALPHA = 1e6

# These options are only notes, or matter only in training or together with an option that is refused.
_HARMLESS = {
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("fan_in_fan_out", "layers_pattern"),  # the family tells both; A and B are stored alike either way
    "merge_weights",  # early versions of PEFT wrote it
}
_MERGE = "merge it into the model with PEFT's merge_and_unload, and serve that"
_REFUSED = {
    "use_dora": f"DoRA is not supported; {_MERGE}",
    "modules_to_save": f"whole modules cannot be replaced; {_MERGE}",
    "lora_bias": f"biases cannot be adapted; {_MERGE}",
    "trainable_token_indices": f"embeddings cannot be adapted; {_MERGE}",
    "target_parameters": f"experts and other bare parameters cannot be adapted; {_MERGE}",
    "alora_invocation_tokens": "aLoRA is not supported",
    "layer_replication": "layers cannot be repeated",
    "use_qalora": "QA-LoRA is not supported",
    "use_bdlora": "BD-LoRA is not supported",
    "arrow_config": "Arrow is not supported",
    "kasa_config": "KaSA is not supported",
    "velora_config": "VeLoRA is not supported",
    "monteclora_config": "MonteCLoRA is not supported",
}
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")  # they leave the base as it is
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION")  # the last is for a model without its head

Modules = str | Sequence[str]  # a regular expression, or the ends of names


@dataclass(frozen=True)
class LoraOptions:
    base: str
    rank: int
    alpha: float
    rslora: bool
    ranks: Mapping[str, int]  # by a regular expression for the end of a module's name; the first that matches wins
    alphas: Mapping[str, float]
    targets: Modules | None
    excluded: Modules
    layers: Sequence[int]  # empty for all


def read_options(config: Mapping[str, Any]) -> LoraOptions:
    rest = {key: value for key, value in config.items() if key not in _HARMLESS}

    def take(key: str, default: Any, is_valid: Callable[[Any], bool], otherwise: str) -> Any:
        value = rest.pop(key, None)
        if value is None:
            value = default
        if not is_valid(value):
            raise _refusal(key, value, otherwise)
        return value

    take("peft_type", None, lambda kind: kind == "LORA", "Baton serves only PEFT's LORA")
    take("task_type", None, _TASKS.__contains__, "it does not generate text")
    take("bias", "none", lambda bias: bias == "none", _REFUSED["lora_bias"])
    take(
        "init_lora_weights",
        True,
        lambda init: (init.lower() if isinstance(init, str) else init) in _PLAIN_INITS,
        "it was trained on altered base weights; have PEFT convert it to a plain LoRA, or merge it into the model",
    )
    whole = "a whole number above 0"
    number = f"a number of at most {_MAX_ALPHA:.0f} in size"
    modules = "it must be a list of names, or a regular expression"
    layers = take("layers_to_transform", [], _is_layers, "it must be a layer's number, or a list of them")
    options = LoraOptions(
        base=take("base_model_name_or_path", "", lambda name: isinstance(name, str), "it must be text"),
        rank=take("r", 8, _is_rank, f"it must be {whole}"),
        alpha=take("lora_alpha", 8, _is_alpha, f"it must be {number}"),
        rslora=take("use_rslora", False, (True, False).__contains__, "it must be true or false"),
        ranks=take("rank_pattern", {}, _is_map_of(_is_rank), f"it must give each pattern {whole}"),
        alphas=take("alpha_pattern", {}, _is_map_of(_is_alpha), f"it must give each pattern {number}"),
        targets=take("target_modules", None, lambda names: names is None or _is_modules(names), modules),
        excluded=take("exclude_modules", [], _is_modules, modules),
        layers=layers if isinstance(layers, list) else [layers],
    )
    for key, value in rest.items():
        if value:
            raise _refusal(key, value, _REFUSED.get(key, "Baton does not know it; remove it if only training needs it"))
    return options


def _is_rank(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _MAX_ALPHA


def _is_map_of(is_valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


def _is_modules(value: object) -> bool:
    return isinstance(value, str | list) and all(isinstance(name, str) for name in value)


def _is_layers(value: object) -> bool:
    return all(type(layer) is int for layer in (value if isinstance(value, list) else [value]))


def _refusal(key: str, value: object, cause: str) -> StartupError:
    return StartupError(f"its {key[:80]} is {json.dumps(value)[:120]}: {cause}")
