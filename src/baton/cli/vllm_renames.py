"""Translates the vLLM flags that Baton has under another name."""

import json
from collections.abc import Iterator

from baton.cli.errors import UsageError
from baton.cli.raw_flag import RawFlag
from baton.flags.values import JSON_OBJECT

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


def renamed(raw: RawFlag) -> Iterator[RawFlag]:
    """Any other flag comes back as it is."""
    if raw.name not in NAMES:
        yield raw
        return
    if len(raw.words) != 1:
        raise UsageError(f"argument --{raw.name}: expected one argument")
    (text,) = raw.words
    if text in ("", "None"):  # this is how vLLM's users leave a flag unset
        return
    if raw.name in _SYNONYMS:
        yield RawFlag(_SYNONYMS[raw.name], [text])
    elif raw.name in _SPECULATION_KEYS:
        key = _SPECULATION_KEYS[raw.name]
        is_count = text.isdecimal() and key != "model"
        yield RawFlag("speculative-config", [json.dumps({key: int(text) if is_count else text})])
    else:
        yield from _structured_outputs(text)


def _structured_outputs(text: str) -> Iterator[RawFlag]:
    """Each key is judged as a flag of its own, under its dotted name."""
    try:
        settings = JSON_OBJECT.parse(text)
    except ValueError as error:
        raise UsageError(f"argument --{_STRUCTURED_OUTPUTS}: {error}") from error
    for key, value in settings.items():
        yield from renamed(RawFlag(f"{_STRUCTURED_OUTPUTS}.{key}", [str(value)]))
