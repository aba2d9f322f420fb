import random

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from baton.router.detokenizer import Detokenizer
from baton.router.vocabulary import Vocabulary
from tests.checkpoints import REAL_MODEL, tiny_tokenizer

TEXT = "Hello,  wörld!\n\t你好 🙂👍🏽 \u00ad end"


def sentence_piece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "e", "n", "d", "▁e", "nd"]
    return LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[("▁", "e"), ("n", "d")])


def pieces_of(vocabulary, token_ids):
    detokenizer = Detokenizer(vocabulary, vocabulary.special)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@pytest.mark.parametrize("make", [tiny_tokenizer, sentence_piece, lambda: AutoTokenizer.from_pretrained(REAL_MODEL)])
def test_pieces_continue_the_prompt_and_never_split_a_character(make):
    tokenizer = make()
    first, *rest = tokenizer.encode("e " + TEXT, add_special_tokens=False)
    pieces = pieces_of(Vocabulary(tokenizer), rest)
    assert tokenizer.decode([first]) + "".join(pieces) == "e " + TEXT


def test_any_tokens_decode_as_the_tokenizer_decodes_them():
    tokenizer, rng = tiny_tokenizer(), random.Random(0)
    vocabulary = Vocabulary(tokenizer)
    for _ in range(500):
        token_ids = rng.choices(range(len(tokenizer) + 5), k=12)
        assert "".join(pieces_of(vocabulary, token_ids)) == tokenizer.decode(token_ids, skip_special_tokens=True)
