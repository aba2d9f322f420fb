"""Reads config.json with transformers, which knows its older spellings and defaults. Needs no torch."""

from typing import Any

from transformers import AutoConfig

from baton.core.errors import StartupError, first_line
from baton.models.folder import ModelFolder


def read_config(folder: ModelFolder) -> Any:
    settings = folder.read_json("config.json")
    if (model_type := settings.get("model_type")) != "llama":
        raise StartupError(f"{folder.name} has model_type {model_type!r}; Baton serves 'llama' models")
    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # its validators raise types of their own
        cause = first_line(error.__cause__ or error)
        raise StartupError(f"the config.json of {folder.name} is not valid: {cause}") from error
