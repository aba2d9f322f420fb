"""The kinds of value that flags take."""

import contextlib
import json
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from baton.router.config import LoraModule
from baton.rpc.keys import MAX_KEY_CHARACTERS, fits_in_header

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ArgumentTypeError(f"{text!r} is neither true nor false")
    return _TRUTHS[text.lower()]


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a share above 0 and at most 1, such as 0.9")


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= float(text) <= 1e6:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number from 0.000001 to 1000000")


def seconds(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := float(text.removesuffix("s"))) <= 1_000_000:
                return value
        raise ArgumentTypeError(f"{text!r} is not a number of seconds from {least:g} to 1000000")

    return parse


def size(text: str) -> int:
    """As in vLLM, k, m and g are powers of 1000, and K, M and G powers of 1024."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text.replace("_", "")):
        number, suffix = match.groups()
        unit = (1024 if suffix.isupper() else 1000) ** " kmg".index(suffix.lower() or " ")
        if total := int(float(number) * unit):
            return total
    raise ArgumentTypeError(f"{text!r} is not a positive size, such as 4096, 32K or 1.5G")


def token_count(text: str) -> int:
    return whole_number(1, 1 << 20)(str(size(text)))


def length_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else size(text)


def quantization(text: str) -> str | None:
    """Beside ours, vLLM's names for the checkpoints that Baton reads."""
    ready_made = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "gguf", "fp8")
    if text.lower() not in ("none", "int8", "int4", *ready_made):
        raise ArgumentTypeError(f"Baton lacks {text!r}; it has int8 and int4, and reads {', '.join(ready_made)}")
    return None if text.lower() == "none" else text.lower()


def address(text: str) -> str:
    if not re.fullmatch(r"\S+:\d{1,5}", text) or text.startswith(("http://", "https://")):
        raise ArgumentTypeError(f"{text!r} is not the HOST:PORT of a gRPC service")
    return text


def addresses(text: str) -> list[str]:
    return [address(each.strip()) for each in text.split(",")]


def address_list(text: str) -> str:
    return ",".join(addresses(text))


def key(text: str) -> str:
    if not fits_in_header(text.strip()):
        raise ArgumentTypeError(f"a key has 1 to {MAX_KEY_CHARACTERS} printable ASCII characters, and no spaces")
    return text.strip()


def limits_storage(text: str) -> str | None:
    if text in ("memory", "memory://"):
        return None
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("redis", "rediss") and url.hostname and url.port != 0 and re.fullmatch(r"/?\d*", url.path):
            return text
    raise ArgumentTypeError("give memory, or redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB], percent-encoded")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def lora_module(text: str) -> LoraModule:
    """vLLM's JSON may have a base_model_name, which is only a label."""
    if text.lstrip().startswith("{"):
        parts = {key: value for key, value in json_object(text).items() if key != "base_model_name" and value}
    else:
        parts = {key: value for key, value in zip(("name", "path"), text.split("=", 1), strict=False) if value}
    if parts.keys() - {"revision"} != {"name", "path"} or not all(isinstance(part, str) for part in parts.values()):
        raise ArgumentTypeError(f"{text!r} is neither NAME=PATH, nor JSON with a name, a path and perhaps a revision")
    return LoraModule(**parts)


def spelled(**other_names: str) -> Callable[[str], str]:
    return lambda text: other_names.get(text, text)


def path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:  # there is no such user
        return Path(text)


def merged(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    """JSON objects are merged key by key."""
    both = {
        key for key in weaker.keys() & stronger if isinstance(weaker[key], dict) and isinstance(stronger[key], dict)
    }
    return weaker | stronger | {key: merged(weaker[key], stronger[key]) for key in both}
