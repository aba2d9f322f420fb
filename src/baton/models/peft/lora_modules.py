"""Matches each of an adapter's A and B matrices to a module of the decoder, and checks that they fit it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from baton.core.errors import StartupError
from baton.models.config import ModelConfig
from baton.models.peft.files import TensorEntry
from baton.models.peft.options import LoraOptions, Modules
from baton.models.peft.patterns import first_matches
from baton.models.spec import Site, site_shapes

T = TypeVar("T")

_WRAPPERS = re.compile(r"(?<![^.])(base_model\.model|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_FACTOR = re.compile(r"(.+)\.lora_([AB])(\.default)?\.weight")
_ANOTHER_MODEL = "it was made for another model"


@dataclass(frozen=True)
class TargetModule:
    """A linear layer of transformers' model, and its place in Baton's decoder."""

    layer: int
    site: Site
    inputs: int
    parts: Mapping[int, int]  # the parts of the site that it computes, in order, each with its number of outputs


@dataclass(frozen=True)
class LoraMatrices:
    """The A and B matrices that adapt one module."""

    target: TargetModule
    a: TensorEntry
    b: TensorEntry
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def description(self) -> str:
        """Everything that the module's results depend on, apart from the tensors' bytes."""
        module = self.target
        place = (module.layer, module.site, module.inputs, list(module.parts.items()))
        return repr((*place, self.rank, self.a.dtype, self.b.dtype, self.scale))


def find_lora_modules(entries: Sequence[TensorEntry], options: LoraOptions, model: ModelConfig) -> list[LoraMatrices]:
    """Returns the adapter's modules in the decoder's order."""
    factors = _by_module(entries, model)
    first = min(factors)
    naming = model.naming
    prefix = next((each for each in naming.prefixes if first.startswith(each + naming.layer.format(""))), "")
    modules = {prefix + name: module for name, module in _modules(model)}
    if unknown := factors.keys() - modules.keys():
        raise StartupError(_why_no_place(min(unknown), model))
    _check_targets(options, modules, factors)

    names = [name for name in modules if name in factors]
    ranks = _by_pattern("rank_pattern", options.ranks, names)
    alphas = _by_pattern("alpha_pattern", options.alphas, names)
    found = []
    for name in names:
        rank = ranks.get(name, options.rank)
        alpha = alphas.get(name, options.alpha)
        a, b = _checked_factors(name, factors[name], modules[name], rank)
        found.append(LoraMatrices(modules[name], a, b, alpha / (math.sqrt(rank) if options.rslora else rank)))
    return found


def _by_module(entries: Sequence[TensorEntry], model: ModelConfig) -> dict[str, dict[str, TensorEntry]]:
    factors: dict[str, dict[str, TensorEntry]] = {}
    for entry in entries:
        name = _WRAPPERS.sub("", entry.name)
        if re.search(model.naming.spare, name):
            continue
        match = _FACTOR.fullmatch(name)
        if not match:
            raise StartupError(_unsupported(name, model) or f"it holds {name}, which is not a LoRA's A or B")
        module, letter = match.group(1, 2)
        if factors.setdefault(module, {}).setdefault(letter, entry) is not entry:
            raise StartupError(f"it holds lora_{letter} of {module} twice")
    if not factors:
        raise StartupError("it holds no weights for the language model; was it saved from one shard of a training run?")
    return factors


def _modules(model: ModelConfig) -> Iterator[tuple[str, TargetModule]]:
    naming = model.naming
    names: dict[Site, Sequence[str]] = {
        "qkv": naming.qkv,
        "attention_out": [naming.attention_out],
        "up": [f"{naming.mlp}.{name}" for name in naming.up],
        "down": [f"{naming.mlp}.{naming.down}"],
    }
    for (layer, site), (outputs, inputs) in site_shapes(model.spec).items():
        for part, name in enumerate(names[site]):
            parts = {part: outputs[part]} if len(names[site]) > 1 else dict(enumerate(outputs))
            yield f"{naming.layer.format(layer)}.{name}", TargetModule(layer, site, inputs, parts)


def _unsupported(name: str, model: ModelConfig) -> str:
    naming = model.naming
    words = set(name.split("."))
    if words & {naming.embedding, naming.positions, naming.heads[-1]}:
        return f"it changes {name}; embeddings and lm_head cannot be adapted, so merge it into the model with PEFT"
    if words & {"experts", naming.router.rpartition(".")[2]}:
        return f"it changes {name}; experts and their routers cannot be adapted, so merge it into the model with PEFT"
    return ""


def _why_no_place(name: str, model: ModelConfig) -> str:
    kind = f"{model.settings['model_type']} of {len(model.spec.layers)} layers"
    return _unsupported(name, model) or f"it adapts {name}, which this {kind} lacks; {_ANOTHER_MODEL}"


def _check_targets(options: LoraOptions, modules: Mapping[str, TargetModule], factors: Mapping[str, object]) -> None:
    """PEFT goes by the config and Baton by the tensors, so they must agree. This catches a shallower base too."""
    if options.targets is None or options.targets == "all-linear":  # PEFT writes out what these stand for
        return
    names = list(modules)
    targeted = _chosen("target_modules", options.targets, names) - _chosen("exclude_modules", options.excluded, names)
    if options.layers and not isinstance(options.targets, str):
        targeted = {name for name in targeted if modules[name].layer in options.layers or name in options.targets}
    for name in names:
        if name in targeted and name not in factors:
            raise StartupError(f"it targets {name}, but has no weights for it; {_ANOTHER_MODEL}, or is incomplete")
        if name in factors and name not in targeted:
            raise StartupError(
                f"it has weights for {name}, which its target_modules, exclude_modules or layers_to_transform leave out"
            )


def _chosen(option: str, choice: Modules, names: Sequence[str]) -> set[str]:
    if isinstance(choice, str):
        return set(first_matches(option, [choice], names))
    ends = set(choice)
    return {name for name in names if any(name.split(".", i)[-1] in ends for i in range(name.count(".") + 1))}


def _by_pattern(option: str, patterns: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    values = list(patterns.values())
    matches = first_matches(option, [rf"(.*\.)?({end})" for end in patterns], names)
    return {name: values[index] for name, index in matches.items()}


def _checked_factors(
    name: str, factors: Mapping[str, TensorEntry], module: TargetModule, rank: int
) -> tuple[TensorEntry, TensorEntry]:
    if lacking := {"A", "B"} - factors.keys():
        raise StartupError(f"it lacks lora_{min(lacking)} of {name}")
    a = factors["A"]
    b = factors["B"]
    outputs = sum(module.parts.values())
    if len(a.shape) != 2 or len(b.shape) != 2:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise StartupError(f"A and B of {name} have shapes {shapes}; was it saved from one shard of a training run?")
    if (a.shape[1], b.shape[0]) != (module.inputs, outputs):
        raise StartupError(
            f"its {name} has {a.shape[1]} inputs and {b.shape[0]} outputs, "
            f"and the model's has {module.inputs} and {outputs}; {_ANOTHER_MODEL}"
        )
    if (a.shape[0], b.shape[1]) != (rank, rank):
        raise StartupError(
            f"A and B of {name} have ranks {a.shape[0]} and {b.shape[1]}, but its r and rank_pattern give {rank}"
        )
    return a, b
