"""Reads how a checkpoint is quantized, and refuses by name what Baton cannot read. Needs no torch."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.models.folder import ModelFolder
from baton.models.spec import Naming

Settings = dict[str, Any]

_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' first spelling
_FORMAT_KEYS = ("checkpoint_format", "format", "version")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_EVERY_LAYER = re.compile("")


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized. A tile of `outputs` by `inputs` weights shares a scale; 0 stands for all."""

    bits: int
    outputs: int
    inputs: int
    symmetric: bool = True
    is_float: bool = False
    act_order: bool = False  # groups are not runs of inputs, so the checkpoint must list them


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's format. Its tensors show which layers are quantized, since configs differ in how they say."""

    format: str  # awq, gptq, gptq_v2, compressed-tensors or fp8
    rules: tuple[tuple[re.Pattern[str], Scheme], ...]  # patterns for a module's name, the most specific first
    quantizes_activations: bool = False
    quantizes_kv: bool = False

    @property
    def bits(self) -> int:
        """The fewest bits that any layer has."""
        return min((scheme.bits for _, scheme in self.rules), default=0)

    def scheme(self, module: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self.rules if pattern.match(module)), None)


def read_quantization(folder: ModelFolder, config: Settings, naming: Naming) -> Quantization | None:
    """`config` is config.json. Raises a ValueError for what cannot be read."""
    _refuse_modelopt(folder)
    parts = (config, config.get("text_config") or {})
    in_config = _object(
        "quantization_config", next((part[key] for part in parts for key in _KEYS if part.get(key)), {})
    )
    settings = _with_side_file(folder, in_config)
    if not settings:
        return None
    method = _one_of(settings, "quant_method", tuple(_READERS))
    try:
        return _READERS[method](settings, naming)
    except ValueError as error:
        raise ValueError(f"in its {method} quantization, {error}") from None


def _refuse_modelopt(folder: ModelFolder) -> None:
    """NVIDIA's ModelOpt often leaves config.json as it was, and says what it did in a file of its own."""
    settings = folder.read_json("hf_quant_config.json")
    scheme = _object("quantization", settings.get("quantization")) or settings
    if key := next((key for key in ("quant_algo", "kv_cache_quant_algo") if scheme.get(key)), None):
        raise ValueError(
            f"hf_quant_config.json says that ModelOpt has quantized it ({key} {scheme[key]!r}), which is not "
            f"supported; serve the model that it was made from, or one in {', '.join(_READERS)}"
        )


def _with_side_file(folder: ModelFolder, in_config: Settings) -> Settings:
    """Older quantizers put their settings only in a file of their own."""
    if not in_config:
        awq = folder.read_json("quant_config.json")
        if "w_bit" in awq:
            return {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq.get("q_group_size")} | awq
    elif in_config.get("quant_method") != "gptq":
        return in_config
    side_file = folder.read_json("quantize_config.json")
    if not side_file:
        return in_config
    formats = {_format(each, "") for each in (in_config, side_file)} - {""}
    if len(formats) > 1:
        raise ValueError(f"it and quantize_config.json disagree on the format: {' or '.join(sorted(formats))}")
    # The order of `dynamic` matters, and only the side file keeps it: config.json is saved with its keys sorted.
    return (
        {"quant_method": "gptq"}
        | side_file
        | in_config
        | {"dynamic": side_file.get("dynamic") or in_config.get("dynamic")}
    )


def _awq(settings: Settings, naming: Naming) -> Quantization:
    _one_of({"version": _format(settings, "gemm")}, "version", ("gemm",))
    if str(settings.get("backend")).lower() == "llm-awq":
        raise ValueError("backend 'llm-awq' is not supported; Baton reads AutoAWQ's gemm")

    def scheme(layer: Settings) -> Scheme:
        return Scheme(_one_of(layer, "bits", (4,)), 1, _group(layer), symmetric=False)

    return _with_exceptions("awq", settings, scheme)


def _gptq(settings: Settings, naming: Naming) -> Quantization:
    stored = "marlin" if settings.get("is_marlin_format") else _format(settings, "gptq")

    def scheme(layer: Settings) -> Scheme:
        bits = _one_of(layer, "bits", (4, 8))
        group = _group(layer)
        return Scheme(bits, 1, group, layer.get("sym") is True, act_order=bool(group and layer.get("desc_act")))

    return _with_exceptions(_one_of({"format": stored}, "format", ("gptq", "gptq_v2")), settings, scheme)


def _with_exceptions(stored: str, settings: Settings, scheme: Callable[[Settings], Scheme]) -> Quantization:
    """GPTQModel's `dynamic` changes the settings of the layers that a pattern matches, or with "-:" skips them."""
    _refuse(settings, "rotation", "adapter")
    _one_of(settings, "pack_dtype", ("int32",), "int32")
    rules = [
        (_pattern(pattern.removeprefix("+:")), scheme(settings | _object(pattern, changes)))
        for pattern, changes in _object("dynamic", settings.get("dynamic")).items()
        if not pattern.startswith("-:")
    ]
    return Quantization(stored, (*rules, (_EVERY_LAYER, scheme(settings))), bool(settings.get("activation")))


def _fp8(settings: Settings, naming: Naming) -> Quantization:
    _refuse(settings, "weight_scale_semantics")  # GPTQModel's FP8 has the same names, and divides by its scales
    _one_of(settings, "expert_dtype", ("fp8",), "fp8")
    tile = _block(settings, "weight_block_size") if settings.get("weight_block_size") else (0, 0)
    rules = ((_EVERY_LAYER, Scheme(8, *tile, is_float=True)),)
    return Quantization("fp8", rules, quantizes_activations=True, quantizes_kv=bool(settings.get("kv_cache_scheme")))


def _compressed_tensors(settings: Settings, naming: Naming) -> Quantization:
    _refuse(settings, "transform_config")
    sparsity = _object("sparsity_config", settings.get("sparsity_config")).get("format")
    _one_of({"sparsity format": sparsity}, "sparsity format", ("dense",), "dense")  # "dense" stores its zeros
    groups = [_object(*entry) for entry in _object("config_groups", settings.get("config_groups")).items()]
    targets: dict[str, Scheme] = {}
    for group in filter(lambda group: group.get("weights"), groups):
        _one_of(group, "format", _COMPRESSED_FORMATS, settings.get("format"))
        names = group.get("targets")
        if not isinstance(names, list):
            raise ValueError(f"targets is {names!r}, not a list")
        targets |= dict.fromkeys(map(str, names), _compressed_scheme(group))
    schemes = set(targets.values())
    if len(schemes) == 1:  # targets name transformers' modules, and the tensors may be named otherwise
        targets = {"Linear": schemes.pop()}
    tables = "|".join(map(re.escape, (naming.embedding, naming.positions)))
    classes = {"Embedding": re.compile(rf"(.*\.)?({tables})$"), "Linear": _EVERY_LAYER}
    rules = tuple(
        (classes.get(name) or _pattern(name[3:] if name.startswith("re:") else f"{re.escape(name)}$"), targets[name])
        for name in sorted(targets, key=lambda name: (name in classes, name.startswith("re:"), name))
    )
    quantizes_activations = any(group.get("input_activations") or group.get("output_activations") for group in groups)
    return Quantization("compressed-tensors", rules, quantizes_activations, bool(settings.get("kv_cache_scheme")))


def _compressed_scheme(group: Settings) -> Scheme:
    weights = _object("weights", group["weights"])
    _refuse(weights, "dynamic")
    is_float = _one_of(weights, "type", ("int", "float"), "int") == "float"
    bits = _one_of(weights, "num_bits", (8,) if is_float else (4, 8), 8)
    symmetric = weights.get("symmetric", True)
    if bits == 4 and group.get("input_activations"):
        raise ValueError("W4A8 and W4A4 are not supported; Baton reads W4A16, W8A16, W8A8 and FP8")
    if is_float and not symmetric:
        raise ValueError("FP8 with zero points is not supported")
    implied = "tensor" if weights.get("group_size") is None else "group"
    match _one_of(weights, "strategy", ("tensor", "channel", "group", "block"), implied):
        case "tensor":
            tile = (0, 0)
        case "channel":
            tile = (1, 0)
        case "group":
            tile = (1, _group(weights))
        case _:
            tile = _block(weights, "block_structure")
    return Scheme(bits, *tile, bool(symmetric), is_float, weights.get("actorder") in (True, "group", "dynamic"))


_READERS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors, "fp8": _fp8}


def _one_of(settings: Settings, key: str, known: tuple[Any, ...], default: object = None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, str):
        value = value.lower()
    if value not in known:
        fault = f"{key} is missing" if value is None else f"{key} {value!r} is not supported"
        raise ValueError(f"{fault}; Baton reads {', '.join(map(str, known))}")
    return known[known.index(value)]


def _refuse(settings: Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise ValueError(f"{key} is not supported; serve the model that it was made from")


def _format(settings: Settings, default: str) -> str:
    return next((str(settings[key]).lower() for key in _FORMAT_KEYS if settings.get(key)), default)


def _group(settings: Settings) -> int:
    size = settings.get("group_size")
    if type(size) is not int or (size < 1 and size != -1):
        raise ValueError(f"group_size is {size!r}, not a positive whole number or -1")
    return max(size, 0)


def _block(settings: Settings, key: str) -> tuple[int, int]:
    sides = re.fullmatch(r"\[?([1-9]\d*)(?:x|, )([1-9]\d*)\]?", str(settings.get(key)))  # [128, 128] or "128x128"
    if not sides:
        raise ValueError(f"{key} is {settings.get(key)!r}, not two positive whole numbers")
    return int(sides[1]), int(sides[2])


def _object(name: str, value: object) -> Settings:
    if value and not isinstance(value, dict):
        raise ValueError(f"{name} is {value!r}, not a JSON object")
    return value if isinstance(value, dict) else {}


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"the pattern {text!r} cannot be read: {error}") from None
