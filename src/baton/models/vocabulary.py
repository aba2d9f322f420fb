"""The bytes that each token stands for."""

import json
import re

from transformers import PreTrainedTokenizerFast

from baton.core.errors import StartupError

# Byte-level BPE writes the printable Latin-1 bytes as themselves, and the others, in order, from U+0100 up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        backend = tokenizer.backend_tokenizer
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": "none"}
        kinds = {step["type"] for step in decoder.get("decoders", [decoder])}
        if not kinds & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise StartupError(
                f"the tokenizer's decoder ({', '.join(sorted(kinds))}) is not byte-level or SentencePiece"
            )
        spell = _byte_level if "ByteLevel" in kinds else _sentence_piece
        self._bytes = {token_id: spell(token) for token, token_id in tokenizer.get_vocab().items()}
        self.special = frozenset(
            token_id for token_id, added in tokenizer.added_tokens_decoder.items() if added.special
        )
        self.added = {added.content: token_id for token_id, added in tokenizer.added_tokens_decoder.items()}
        self._backend = backend
        self._drops_first_space = "ByteLevel" not in kinds
        self.longest_token_bytes = max(map(len, self._bytes.values()))

    def bytes_of(self, token_id: int) -> bytes:
        """Returns b"" for an id that only pads the embedding table."""
        return self._bytes.get(token_id, b"")

    def bytes_at_start_of_text(self, token_id: int) -> bytes:
        """Returns a token's bytes at the start of a text, without the space that SentencePiece puts there."""
        spelled = self.bytes_of(token_id)
        if not spelled.startswith(b" ") or not self._drops_first_space:
            return spelled
        return str(self._backend.decode([token_id], skip_special_tokens=False)).encode()


def _byte_level(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # an added token, which is written as it reads
        return token.encode()


def _sentence_piece(token: str) -> bytes:
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("\u2581", " ").encode()
