"""Loads a model's tokenizer, and identifies its vocabulary. Needs no torch."""

import json

import xxhash
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from baton.core.errors import StartupError, first_line
from baton.models.config import read_config
from baton.models.folder import ModelFolder


def load_tokenizer(folder: ModelFolder) -> PreTrainedTokenizerFast:
    # Given none of these, transformers makes an empty tokenizer rather than failing.
    if not any((folder.path / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartupError(f"{folder.name} has no tokenizer.json")
    config = read_config(folder)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder.path, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise StartupError(f"cannot load the tokenizer of {folder.name}: {first_line(error)}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise StartupError(f"{folder.name} uses {type(tokenizer).__name__}; Baton needs a tokenizer.json")
    return tokenizer


def read_eos_tokens(folder: ModelFolder, tokenizer: PreTrainedTokenizerFast) -> frozenset[int]:
    """A model's files often disagree on its end-of-sequence tokens; any of them stops it."""
    settings = [folder.read_json(file).get("eos_token_id") for file in ("config.json", "generation_config.json")]
    listed = [ids if isinstance(ids, list) else [ids] for ids in (*settings, tokenizer.eos_token_id)]
    return frozenset(token for ids in listed for token in ids if isinstance(token, int) and 0 <= token < len(tokenizer))


def vocabulary_digest(tokenizer: PreTrainedTokenizerFast) -> str:
    """Equal for a router and a worker that mean the same text by each token id."""
    return xxhash.xxh3_128_hexdigest(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())
