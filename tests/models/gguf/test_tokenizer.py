"""Tokenizers rebuilt from GGUF files, against those that the files were made from."""

import json
import types

import pytest
from gguf import GGUFReader, TokenType
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.gguf.settings import generation_settings
from baton.models.gguf.tokenizer import build_tokenizer
from baton.models.source import ModelSource
from baton.models.tokenizer import load_tokenizer, read_eos_tokens
from tests.checkpoints import PROSE, REAL_MODEL, TINY_TOKENS
from tests.models.gguf.editing import edited, metadata_of, write
from tests.models.gguf.originals import FILES, file_of, original_of

AWKWARD = [
    *("", " ", "  two spaces", "trailing  ", "\n\n\t\ttabs\r\n \n", "a\u00a0b\u200b\x00"),
    "I'LL say it's McDonald's iPhone//\n, we'Ve 1234567 and 3.14159, ½ ٣٤  5",
    "cafe\u0301 café 你好，世界 🦙👩\u200d👩\u200d👧 Здравствуй",  # noqa: RUF001
    "<s>user: a <table> b</s> c</s><|im_start|>d <|endoftext|>\n<unk>",
    "def f(x):\n        return {'a': [x ** 2]}  # ...",
    PROSE[:1500],
]


def tokenizer_of(file, **source):
    folder = open_model(ModelSource(str(file), **source))
    return load_tokenizer(folder, read_config(folder))


def assert_alike(ours, original):
    assert ours.get_vocab() == original.get_vocab()
    for text in AWKWARD:
        assert (ids := ours.encode(text)) == original.encode(text), text
        assert ours.backend_tokenizer.decode(ids) == original.backend_tokenizer.decode(ids), text


@pytest.mark.parametrize(("name", "kind"), [("llama3", AutoTokenizer), ("mistral", LlamaTokenizer)])
def test_a_converted_tokenizer_and_its_template_are_the_originals(name, kind):
    ours, original = tokenizer_of(file_of(name)), kind.from_pretrained(original_of(name))
    assert_alike(ours, original)
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.apply_chat_template(chat, tokenize=False) == original.apply_chat_template(chat, tokenize=False)
    assert len(ours) == TINY_TOKENS  # the file has a made-up token for each spare row


def with_vocabulary_of(original, pre, file):
    added, ids = original.added_tokens_decoder, range(len(original))
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    vocabulary = {
        "model": "gpt2",
        "pre": pre,
        "tokens": original.convert_ids_to_tokens(ids),
        "token_type": [int(TokenType.CONTROL if index in added else TokenType.NORMAL) for index in ids],
        "merges": [" ".join(pair) for pair in merges],
    }
    write(file, {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": v for key, v in vocabulary.items()})
    return open_model(ModelSource(str(file_of("llama3")), tokenizer=str(file))).other_tokenizer.gguf


@pytest.mark.real
@pytest.mark.parametrize(("name", "pre"), [(REAL_MODEL, "smollm"), ("openai-community/gpt2", "gpt-2")])
def test_real_vocabularies(tmp_path, name, pre):
    """As tokenizer.json has them. AutoTokenizer would drop the step in which SmolLM2 sets digits apart."""
    original = PreTrainedTokenizerFast(tokenizer_file=hf_hub_download(name, "tokenizer.json"))
    assert_alike(build_tokenizer(with_vocabulary_of(original, pre, tmp_path / "vocabulary.gguf")), original)
    assert_alike(tokenizer_of(name), original)


def pieces(backend, text):
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return backend.pre_tokenizer.pre_tokenize_str(text)


def test_qwen_and_llama_3_cut_text_as_they_do_in_transformers(tmp_path):
    qwen, llama = (
        tokenizer_of(edited(file_of("llama3"), tmp_path / "model.gguf", {"tokenizer.ggml.pre": pre})).backend_tokenizer
        for pre in ("qwen2", "llama-bpe")
    )
    split = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    for text in AWKWARD:
        assert pieces(qwen, text) == pieces(Qwen2Tokenizer().backend_tokenizer, text)
        assert [span for _, span in pieces(llama, text)] == [span for _, span in split.pre_tokenize_str(text)]
    assert llama.model.ignore_merges and not qwen.model.ignore_merges


def test_gemma_puts_no_space_first_and_phi_puts_one_after_each_special_token():
    gemma, phi = tokenizer_of(file_of("gemma2")), tokenizer_of(file_of("phi3"))
    original = SentencePieceProcessor(model_file=str(FILES / "tokenizer.model"))
    for text in (text for text in AWKWARD if "<" not in text):
        assert phi.encode(text) == [1, *original.encode(text)]
        assert gemma.encode(f" {text}!") == [1, *original.encode(f"{text}!")]
    assert gemma.encode(" a <table> b") == [1, *original.encode("a <table> b")]
    assert gemma.decode(gemma.encode("the")) == "<s>the" and gemma.tokenize("the")[0][0] == "t"
    assert phi.encode("<end_of_turn>\nthe") == [1, original.piece_to_id("<end_of_turn>"), *original.encode("the")]


def test_gemmas_runs_of_spaces_are_whole_tokens(tmp_path):
    metadata = metadata_of(GGUFReader(file_of("gemma2")))
    metadata["tokenizer.ggml.tokens"][400:402] = ["  ", "   "]
    metadata["tokenizer.ggml.token_type"][400:402] = [int(TokenType.USER_DEFINED)] * 2
    tokenizer = tokenizer_of(edited(file_of("gemma2"), tmp_path / "model.gguf", metadata))
    assert tokenizer.tokenize("a     b") == ["a", "▁▁▁", "▁▁", "b"]


@pytest.mark.parametrize(
    ("name", "settings", "ids"),
    [
        ("llama3", {"add_bos_token": None}, []),
        ("llama3", {"add_bos_token": None, "pre": "llama-bpe"}, [1]),
        ("llama3", {"add_bos_token": False, "pre": "llama-bpe"}, []),
        ("gemma2", {"add_bos_token": None}, [1]),
        ("gemma2", {"add_bos_token": False, "add_eos_token": True}, [2]),
    ],
)
def test_bos_is_added_if_the_file_says_so_or_else_as_llama_cpp_does(tmp_path, name, settings, ids):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    assert tokenizer_of(edited(file_of(name), tmp_path / "model.gguf", metadata)).encode("") == ids


def test_every_ending_stops_a_sequence(tmp_path):
    file = edited(file_of("gemma2"), tmp_path / "model.gguf", {"tokenizer.ggml.eom_token_id": 300})
    config = read_config(folder := open_model(ModelSource(str(file))))
    tokenizer = load_tokenizer(folder, config)
    assert read_eos_tokens(folder, config, tokenizer) == {2, 300, tokenizer.convert_tokens_to_ids("<end_of_turn>")}


@pytest.mark.parametrize(("kind", "ends"), [(TokenType.CONTROL, [1]), (TokenType.USER_DEFINED, [])])
def test_a_tag_of_html_ends_nothing(kind, ends):
    metadata = {"tokenizer.ggml.tokens": ["a", "</s>"], "tokenizer.ggml.token_type": [TokenType.NORMAL, kind]}
    assert generation_settings(types.SimpleNamespace(metadata=metadata))["eos_token_id"] == ends


def test_named_templates_are_kept(tmp_path):
    metadata = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    templates = tokenizer_of(edited(file_of("llama3"), tmp_path / "model.gguf", metadata)).chat_template
    assert templates == {"default": tokenizer_of(file_of("llama3")).chat_template, "tool_use": "tools"}


def test_another_tokenizer_stands_in_for_one_that_is_refused(tmp_path):
    file = edited(file_of("llama3"), tmp_path / "model.gguf", {"tokenizer.ggml.pre": "falcon"})
    other = original_of("mistral")
    assert_alike(tokenizer_of(file, tokenizer=other), AutoTokenizer.from_pretrained(other))


def test_the_tokenizer_flag_may_name_the_files_beside_a_gguf_file(tmp_path):
    edited(file_of("llama3"), tmp_path / "model.gguf", {"tokenizer.ggml.pre": "falcon"})
    (original := AutoTokenizer.from_pretrained(original_of("llama3"))).save_pretrained(tmp_path)
    assert_alike(tokenizer_of(tmp_path, tokenizer=str(tmp_path)), original)
