"""Where a model comes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.flags.declare import flag, json_flag, required
from baton.flags.values import text


@dataclass(frozen=True)
class ModelSource:
    HEADING = "Model"

    model: str = required("a Hugging Face id, a folder or a GGUF file; it needs no flag before it", text("MODEL"))
    revision: str | None = flag(None, "a branch, tag or commit of a model on Hugging Face", text("NAME"))
    tokenizer: str | None = flag(None, "take the tokenizer and chat template from this id or folder", text("MODEL"))
    tokenizer_revision: str | None = flag(None, "a branch, tag or commit of --tokenizer", text("NAME"))
    hf_overrides: Mapping[str, Any] = json_flag("changes to the model's config.json")
