import random

import pytest
import sentencepiece
from transformers import AutoTokenizer, GemmaTokenizer

from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.source import ModelSource
from baton.models.tokenizer import load_tokenizer
from baton.models.vocabulary import Vocabulary
from baton.router.text.detokenizer import Detokenizer
from tests.checkpoints import PROSE, REAL_MODEL, sentence_piece_tokenizer, tiny_tokenizer

WORDS = ["the", "License", " ", " ", "  ", "\n", "\t", "wörld", "你好", "🙂", "👍🏽", "\u00ad", ",", " .", "'s", "</s>"]


def gemma_style():
    """SentencePiece without the space before a text."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "▁t"]
    return GemmaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[("▁", "t")])


def pieces_of(vocabulary, token_ids, strip_leading_space):
    detokenizer = Detokenizer(vocabulary, vocabulary.special, strip_leading_space)
    return "".join([*map(detokenizer.add, token_ids), detokenizer.flush()])


def check_against_its_own_decoding(tokenizer):
    rng = random.Random(0)
    vocabulary = Vocabulary(tokenizer)
    prompt = tokenizer.encode("the")
    for _ in range(500):
        answer = tokenizer.encode("".join(rng.choices(WORDS, k=rng.randrange(8))), add_special_tokens=False)
        alone, continued = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (answer, prompt + answer))
        assert pieces_of(vocabulary, answer, strip_leading_space=True) == alone
        assert "the" + pieces_of(vocabulary, answer, strip_leading_space=False) == continued


@pytest.mark.parametrize("name", [REAL_MODEL, "openai-community/gpt2"])
def test_real_byte_level_tokenizers(name):
    check_against_its_own_decoding(AutoTokenizer.from_pretrained(name))


@pytest.mark.parametrize("make", [sentence_piece_tokenizer, gemma_style])
def test_sentence_piece_styles_with_byte_fallback_and_leading_spaces(make):
    check_against_its_own_decoding(make())


def test_a_tokenizer_that_sentencepiece_itself_saved(tiny_model, tmp_path):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentences = iter(PROSE.split(". "))
    prefix = str(tmp_path / "tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=prefix, vocab_size=400, **options
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    folder = open_model(ModelSource(tiny_model, tokenizer=str(tmp_path)))
    tokenizer = load_tokenizer(folder, read_config(folder))
    text = "Licensed to 你🙂"
    token_ids = sentencepiece.SentencePieceProcessor(f"{prefix}.model").encode(text)
    assert tokenizer.encode(text, add_special_tokens=False) == token_ids
    assert pieces_of(Vocabulary(tokenizer), token_ids, strip_leading_space=True) == text
    check_against_its_own_decoding(tokenizer)


def test_any_byte_level_tokens_decode_as_the_tokenizer_decodes_them():
    tokenizer = tiny_tokenizer()
    rng = random.Random(0)
    vocabulary = Vocabulary(tokenizer)
    for _ in range(500):
        token_ids = rng.choices(range(len(tokenizer) + 5), k=12)
        assert pieces_of(vocabulary, token_ids, True) == tokenizer.decode(token_ids, skip_special_tokens=True)
