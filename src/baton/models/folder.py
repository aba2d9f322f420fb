"""Finds a model's files, on disk or on the Hugging Face hub. Needs no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton.core.errors import StartupError, first_line

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class ModelFolder:
    name: str  # as the user gave it
    path: Path
    on_hub: bool

    def read_json(self, file: str) -> dict[str, Any]:
        """A settings file's content; empty if the model has no such file."""
        if not (self.path / file).exists():
            return {}
        try:
            content = json.loads((self.path / file).read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {self.path / file}: {error}") from error
        if not isinstance(content, dict):
            raise StartupError(f"{self.path / file} does not hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """The checkpoint's files, downloaded first if need be."""
        index = self.read_json("model.safetensors.index.json")
        names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        for name in names:
            if self.on_hub and not (self.path / name).exists():
                with _explaining_hub_errors(self.name), suppress(hub_errors.RemoteEntryNotFoundError):
                    huggingface_hub.hf_hub_download(self.name, name, revision=self.path.name)  # a snapshot's commit
            if not (self.path / name).exists():
                raise StartupError(f"{self.name} has no {name}; Baton reads weights from safetensors files only")
        return [self.path / name for name in names]


def open_model(name: str) -> ModelFolder:
    """Open a folder, or fetch all but the weights of a hub model."""
    path = Path(name).expanduser()
    if path.is_dir():
        folder = ModelFolder(name, path, on_hub=False)
    elif path.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{name} is not a folder; give a model's folder or its Hugging Face id")
    else:
        with _explaining_hub_errors(name), disable_progress_bars():
            snapshot = huggingface_hub.snapshot_download(name, allow_patterns=_SMALL_FILES)
        folder = ModelFolder(name, Path(snapshot), on_hub=True)
    if not folder.read_json("config.json"):
        raise StartupError(f"{name} has no config.json, so it is not a model in Hugging Face's format")
    return folder


@contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise StartupError(
            f"{name} is neither a folder nor a model on Hugging Face; check the name, or set HF_TOKEN if it is private"
        ) from error
    except OSError as error:
        cause = first_line(error.__cause__ or error)
        raise StartupError(f"{name} is not a folder, and cannot be fetched from Hugging Face: {cause}") from error
