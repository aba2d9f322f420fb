"""Applies --hf-overrides to config.json, in whichever of its layouts the file and the overrides are written."""

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any

log = logging.getLogger(__name__)

Settings = dict[str, Any]

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_OUTER_KEYS = ("model_type", "architectures")
_KEPT_ACROSS_SCALINGS = ("rope_theta", "partial_rotary_factor")
_LAYER_TYPES = ("full_attention", "sliding_attention")


def overridden(settings: Settings, overrides: Mapping[str, Any], parse: Callable[[Settings], Any]) -> Settings:
    """Returns the changed settings. `parse` gives transformers' config, in which RoPE has one spelling."""
    settings = copy.deepcopy(settings)
    changes = dict(overrides)
    text = settings.get("text_config") or settings  # a multimodal checkpoint's decoder
    changes |= changes.pop("text_config", None) or {}
    given = set(text) | set(settings)
    for key, value in changes.items():
        if key not in _ROPE_KEYS:
            if key in settings:
                settings[key] = value
            if key not in _OUTER_KEYS:
                text[key] = value
    if not changes:
        return settings

    parsed = parse(settings).get_text_config()
    for key in changes.keys() - given - {*_ROPE_KEYS, *_OUTER_KEYS, *vars(type(parsed)())}:
        log.warning("--hf-overrides sets %r, which this model's config does not have; check its spelling", key)
    rope_changes = [(key, changes[key]) for key in _ROPE_KEYS if key in changes]
    if rope_changes:
        rope = getattr(parsed, "rope_parameters", None)
        if not rope:
            raise ValueError("--hf-overrides changes RoPE, which it does not use")
        for key, value in rope_changes:
            rope = _changed(rope, {key: value} if key == "rope_theta" else value)
            text.pop(key, None)
        text.pop("rope_scaling", None)
        text["rope_parameters"] = rope
    return settings


def _changed(rope: Settings, change: Settings | None) -> Settings:
    """Merges a change into RoPE's settings. A new kind of scaling drops the old kind's settings, but not theta."""
    if "full_attention" in rope:
        by_type = change if change and change.keys() <= set(_LAYER_TYPES) else {"full_attention": change}
        return rope | {kind: _changed(rope[kind], value) for kind, value in by_type.items()}
    kind = (change.get("rope_type") or change.get("type") or rope["rope_type"]) if change else "default"
    if kind == "default" and change and change.get("factor"):
        raise ValueError("--hf-overrides gives RoPE a factor, and must also give a rope_type, such as yarn")
    kept = {key: value for key, value in rope.items() if kind == rope["rope_type"] or key in _KEPT_ACROSS_SCALINGS}
    return {key: value for key, value in (kept | (change or {}) | {"rope_type": kind}).items() if value is not None}
