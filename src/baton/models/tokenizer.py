"""Loads a model's tokenizer, and identifies its vocabulary. Needs no torch.

tokenizer.json alone says how text is split and joined. transformers would rebuild the tokenizer from the class that
its config names, with a result that depends on its own version and on what else is installed.
"""

import codecs
import json
import tempfile
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from baton.core.errors import StartupError, first_line
from baton.models.config import ModelConfig
from baton.models.folder import TOKENIZER_FILES, ModelFolder, has_tokenizer
from baton.models.gguf.tokenizer import build_tokenizer

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class _StoredTokenizer(PreTrainedTokenizerFast):
    """Gives a tokenizer transformers' chat templates. The base class would copy it, which takes Gemma's two seconds."""

    def __init__(self, backend: Tokenizer, **options: Any) -> None:
        self._tokenizer = backend
        super().__init__(**options)  # type: ignore[no-untyped-call]


def load_tokenizer(model: ModelFolder, config: ModelConfig) -> PreTrainedTokenizerFast:
    folder = model.other_tokenizer or model
    if folder.gguf:
        return build_tokenizer(folder.gguf)
    if not has_tokenizer([file.name for file in folder.path.glob("*") if file.exists()]):
        raise StartupError(f"{folder.name} has no tokenizer.json; name a model or folder that has with --tokenizer")
    try:
        if (folder.path / "tokenizer.json").exists():
            tokenizer = _read_tokenizer_json(folder)
        else:
            tokenizer = _convert_older_files(folder, None if model.other_tokenizer else config.original)
        tokenizer.chat_template = _read_chat_templates(folder)
    except StartupError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise StartupError(f"cannot load the tokenizer of {folder.name}: {first_line(error)}") from error
    return tokenizer


def _read_tokenizer_json(folder: ModelFolder) -> PreTrainedTokenizerFast:
    """The other files may only add tokens, and name them."""
    backend = Tokenizer.from_str((folder.path / "tokenizer.json").read_text(encoding="utf-8-sig"))
    settings = _read_settings(folder, backend)
    _add_tokens(backend, {int(token_id): token for token_id, token in settings["added_tokens_decoder"].items()})
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in _listed_tokens(settings) if text not in known])

    named = _default_named_tokens(backend, folder.read_json("config.json")) | _named_tokens(settings)
    standard = {name: named.pop(name, None) for name in PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES}
    return _StoredTokenizer(
        backend,
        split_special_tokens=bool(settings.get("split_special_tokens")),
        extra_special_tokens={name: text for name, text in named.items() if text},
        **standard,
    )


def _read_settings(folder: ModelFolder, backend: Tokenizer) -> dict[str, Any]:
    """tokenizer_config.json, with the parts that older folders keep in two more files."""
    settings = folder.read_json("tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    settings |= folder.read_json("special_tokens_map.json")
    special = {*_named_tokens(settings).values(), *_listed_tokens(settings)}
    settings["added_tokens_decoder"] = {
        token_id: {"content": text, "special": text in special}
        for text, token_id in folder.read_json("added_tokens.json").items()
        if backend.token_to_id(text) is None
    }
    return settings


def _add_tokens(backend: Tokenizer, tokens: dict[int, dict[str, Any]]) -> None:
    """A new token gets the next free id, which must be the one that the model knows it by."""
    in_order = sorted(tokens.items())
    backend.add_tokens(
        [
            AddedToken(token["content"], **{option: token[option] for option in _TOKEN_OPTIONS if option in token})
            for _, token in in_order
        ]
    )
    for token_id, token in in_order:
        text = token["content"]
        if backend.token_to_id(text) != token_id and backend.id_to_token(token_id) != text:
            raise ValueError(f"its settings give {text!r} the id {token_id}, and tokenizer.json does not; mend either")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str | None]:
    """The text of `bos_token`, `eos_token` and the like, which templates use. None says that there is no such token."""
    extra = settings.get("extra_special_tokens")
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    tokens |= extra if isinstance(extra, dict) else {}
    # Switches such as add_bos_token end the same way.
    return {name: _text_of(token) if token else None for name, token in tokens.items() if not isinstance(token, bool)}


def _listed_tokens(settings: dict[str, Any]) -> list[str]:
    """The special tokens that have no name."""
    lists = [settings.get("additional_special_tokens"), settings.get("extra_special_tokens")]
    return [_text_of(token) for tokens in lists if isinstance(tokens, list) for token in tokens]


def _default_named_tokens(backend: Tokenizer, model_settings: dict[str, Any]) -> dict[str, str | None]:
    """Some tokenizers, such as GPT-2's, name these two only by their ids in config.json."""
    token_ids = {name: model_settings.get(f"{name}_id") for name in ("bos_token", "eos_token")}
    added = backend.get_added_tokens_decoder()
    return {name: added[id_].content for name, id_ in token_ids.items() if isinstance(id_, int) and id_ in added}


def _text_of(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _convert_older_files(folder: ModelFolder, model_config: Any) -> PreTrainedTokenizerFast:
    """From tokenizer.model, or vocab.json and merges.txt.

    transformers is given copies. It fails on a byte order mark, and other files in the folder could lead it astray.
    """
    with tempfile.TemporaryDirectory() as copies:
        for name in ("config.json", *TOKENIZER_FILES):
            if (file := folder.path / name).is_file():
                Path(copies, name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        tokenizer = AutoTokenizer.from_pretrained(copies, trust_remote_code=False, config=model_config)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise StartupError(f"{folder.name} uses {type(tokenizer).__name__}; Baton needs a tokenizer.json")
    return tokenizer


def _read_chat_templates(folder: ModelFolder) -> str | dict[str, str] | None:
    """One template, or several by name. Files come before the tokenizer's config, and that before the processor's."""
    files = {file.stem: file for file in folder.path.glob("additional_chat_templates/*.jinja")}
    if (default := folder.path / "chat_template.jinja").exists():
        files["default"] = default
    templates = {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
    if templates:
        return templates["default"] if templates.keys() == {"default"} else templates
    stored: str | list[dict[str, str]] | None = folder.read_json("tokenizer_config.json").get("chat_template")
    stored = stored or folder.read_json("chat_template.json").get("chat_template")
    return {each["name"]: each["template"] for each in stored} if isinstance(stored, list) else stored


def read_eos_tokens(folder: ModelFolder, config: ModelConfig, tokenizer: PreTrainedTokenizerFast) -> frozenset[int]:
    """A model's files often disagree on its end-of-sequence tokens; any of them stops it."""
    parts = (config.settings, config.settings.get("text_config") or {}, folder.read_json("generation_config.json"))
    settings = [part.get("eos_token_id") for part in parts]
    listed = [ids if isinstance(ids, list) else [ids] for ids in (*settings, tokenizer.eos_token_id)]
    return frozenset(token for ids in listed for token in ids if isinstance(token, int) and 0 <= token < len(tokenizer))


def vocabulary_digest(vocabulary: dict[str, int]) -> str:
    """Equal for a router and a worker that mean the same text by each token id."""
    return xxhash.xxh3_128_hexdigest(json.dumps(vocabulary, sort_keys=True).encode())
