"""Grammars on a tokenizer, written as a router writes them and followed as a worker follows them."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

from baton.engine.grammars import GrammarCompiler
from baton.models.vocabulary import Vocabulary
from baton.router.text.grammar import write_grammar
from baton.v1 import inference_pb2 as pb
from tests.checkpoints import BIG_MODEL, sentence_piece_tokenizer, tiny_tokenizer

_REAL_EOS = {"smollm2": "<|im_end|>", "qwen3": "<|im_end|>", "gemma3": "<end_of_turn>"}
REAL = [pytest.param(name, marks=pytest.mark.real) for name in _REAL_EOS]


class Language:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.eos = tokenizer.eos_token_id
        self.grammars = GrammarCompiler(tokenizer, len(tokenizer), frozenset([self.eos]))

    def grammar(self, syntax=None, schema=None, **constraint):
        if schema is not None:
            constraint["json_schema"] = json.dumps(schema)
        return write_grammar(pb.Constraint(**constraint), syntax, self.vocabulary.added)

    def start(self, grammar, generated=()):
        return self.grammars.start(grammar, generated).result()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens):
        return b"".join(map(self.vocabulary.bytes_of, tokens)).decode()

    def accepts(self, grammar, answer):
        return self.continues(self.start(grammar), answer)

    def continues(self, matcher, answer):
        """Whether each token of a text or a list, and then the end, is in the mask when its turn comes."""
        for token in [*(self.encode(answer) if isinstance(answer, str) else answer), self.eos]:
            if not matcher.mask()[token // 8] >> token % 8 & 1:
                return False
            matcher.advance(token)
        return True

    def walk(self, grammar, rng, urges='"]},\\uü'):
        """A random answer, from a model that is fond of some texts."""
        urges = [self.encode(text) for text in urges]
        matcher, tokens, urge = self.start(grammar), [], []
        while self.eos not in tokens[-1:]:
            allowed = allowed_by(matcher)
            urge = urge or list(rng.choice(urges))
            token = urge.pop(0)
            if token not in allowed:
                token, urge = int(rng.choice(allowed)), []
            matcher.advance(token)
            tokens.append(token)
            assert len(tokens) < 5000, self.tokenizer.decode(tokens[:300])
        return self.decode(tokens[:-1])


def allowed_by(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little"))


@functools.cache
def language(name="tiny"):
    if name == "tiny":
        return Language(tiny_tokenizer())
    if name == "sentencepiece":
        return Language(sentence_piece_tokenizer())
    if name == "smollm2":
        file = hf_hub_download(BIG_MODEL, "tokenizer.json")
    else:
        file = Path(sys.prefix, "tokenizers", name, "tokenizer.json")  # make test-real puts them there
    return Language(PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token=_REAL_EOS[name]))
