"""Turns the flags of vLLM's that Baton has under another name into Baton's."""

import argparse
import json
from collections.abc import Iterator

from baton.cli import values
from baton.cli.flag import Given, UsageError

_SYNONYMS = {
    "device-memory-utilization": "gpu-memory-utilization",
    "max-num-queued-reqs": "max-requests",
    "structured-outputs-config.reasoning_parser": "reasoning-parser",
}
# Each is short for a key of --speculative-config.
_SPECULATION_KEYS = {
    "ngram-prompt-lookup-max": "prompt_lookup_max",
    "ngram-prompt-lookup-min": "prompt_lookup_min",
    "num-speculative-tokens": "num_speculative_tokens",
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": "num_speculative_tokens",
    "speculative-model": "model",
    "speculative-model-quantization": "quantization",
}
_STRUCTURED_OUTPUTS = "structured-outputs-config"

NAMES = {*_SYNONYMS, *_SPECULATION_KEYS, _STRUCTURED_OUTPUTS}


def renamed(given: Given) -> Iterator[Given]:
    """Any other flag comes back as it is."""
    if given.name not in NAMES:
        yield given
        return
    if len(given.values) != 1:
        raise UsageError(f"argument --{given.name}: expected one argument")
    (text,) = given.values
    if text in ("", "None"):  # how vLLM's users leave a flag unset
        return
    if given.name in _SYNONYMS:
        yield Given(_SYNONYMS[given.name], [text])
    elif given.name in _SPECULATION_KEYS:
        key = _SPECULATION_KEYS[given.name]
        is_count = text.isdecimal() and key != "model"
        yield Given("speculative-config", [json.dumps({key: int(text) if is_count else text})])
    else:
        yield from _structured_outputs(text)


def _structured_outputs(text: str) -> Iterator[Given]:
    """Each key is judged as a flag of its own, under its dotted name."""
    try:
        settings = values.json_object(text)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"argument --{_STRUCTURED_OUTPUTS}: {error}") from error
    for key, value in settings.items():
        yield from renamed(Given(f"{_STRUCTURED_OUTPUTS}.{key}", [str(value)]))
