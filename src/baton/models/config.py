"""Reads config.json with transformers, which knows its older spellings and defaults. Needs no torch."""

import copy
import importlib.metadata
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from baton.core.errors import StartupError, first_line
from baton.models.families import FAMILIES
from baton.models.folder import ModelFolder
from baton.models.overrides import overridden
from baton.models.quantization.schemes import Quantization, read_quantization
from baton.models.spec import Family, ModelSpec, Naming

ENTRY_POINTS = "baton.families"

# Settings that any family's config may carry, and that the decoder would get wrong.
_UNSUPPORTED = (
    "use_bidirectional_attention",
    "add_cross_attention",
    "dual_chunk_attention_config",
    "per_layer_config",
)
_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")


@dataclass(frozen=True)
class ModelConfig:
    spec: ModelSpec
    naming: Naming
    settings: dict[str, Any]  # config.json, with any overrides
    original: Any  # transformers' config object
    stored_bits: int = 0  # the bits of each of the layers' weights, if the checkpoint is quantized
    quantization: Quantization | None = None  # how a safetensors checkpoint is quantized


def read_config(folder: ModelFolder) -> ModelConfig:
    """Reads a model's config, and refuses by name any setting that the decoder would get wrong."""
    settings = folder.read_json("config.json")
    family = _find_family(folder, folder.overrides.get("model_type", settings.get("model_type")))

    def parse(given: dict[str, Any]) -> Any:
        return AutoConfig.for_model(**copy.deepcopy(given) | {"model_type": family.config_as or given["model_type"]})

    try:
        settings = overridden(settings, folder.overrides, parse)
        _check_settings(settings)
        quantization = read_quantization(folder, settings, family.naming)
        original = parse(settings)
        spec = family.read(original)
        _check_sizes(spec)
    except Exception as error:  # transformers' validators raise types of their own
        is_bare_key = isinstance(error, KeyError) and " " not in str(error)
        cause = f"it lacks {error}" if is_bare_key else first_line(error.__cause__ or error).strip('"')
        raise StartupError(f"the config.json of {folder.name} cannot be served: {cause}") from error
    bits = quantization.bits if quantization else folder.stored_bits
    return ModelConfig(spec, family.naming, settings, original, bits, quantization)


def _find_family(folder: ModelFolder, model_type: object) -> Family:
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    plugins = {entry.name: entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    entry = plugins.get(str(model_type))
    if not entry:
        known = ", ".join([*FAMILIES, *plugins])
        raise StartupError(
            f"{folder.name} has model_type {model_type!r}; Baton serves {known}, and a package can add more"
        )
    try:
        family = entry.load()
    except Exception as error:
        raise StartupError(f"cannot load the family {entry.name} from {entry.value}: {first_line(error)}") from error
    if not isinstance(family, Family):
        raise StartupError(f"{entry.value}, the entry point for {entry.name}, is not a Family")
    return family


def _check_settings(settings: dict[str, Any]) -> None:
    for part in (settings, settings.get("text_config") or {}):
        for key in _UNSUPPORTED:
            if part.get(key):
                raise ValueError(f"{key} is not supported")
        if part.get("is_causal") is False:
            raise ValueError("is_causal is false, so it does not generate text")
    for architecture in settings.get("architectures") or ():
        if not architecture.endswith(_GENERATIVE):
            raise ValueError(f"its architecture {architecture} does not generate text")


def _check_sizes(spec: ModelSpec) -> None:
    sizes = {name: getattr(spec, name) for name in ("vocab_size", "hidden_size", "heads", "kv_heads", "head_dim")}
    sizes |= {"context": spec.max_positions, "layer count": len(spec.layers)}
    sizes["MLP size"] = min((layer.mlp_size for layer in spec.layers), default=1)
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"its {name} is {size}")
    if spec.heads % spec.kv_heads:
        raise ValueError(f"its {spec.kv_heads} KV heads do not divide its {spec.heads} heads")
    for layer in spec.layers:
        if layer.window < 0:
            raise ValueError(f"its sliding window is {layer.window}")
        if layer.experts and (spec.mlp_bias or not 0 < spec.active_experts <= layer.experts):
            raise ValueError(f"{spec.active_experts} of {layer.experts} experts cannot be active, nor have biases")
