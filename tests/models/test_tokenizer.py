"""The oracles are the tokenizers library for tokenizer.json, and transformers for the files beside it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from baton.core.errors import StartupError
from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.source import ModelSource
from baton.models.tokenizer import load_tokenizer
from tests.checkpoints import REAL_MODEL, TINY_TOKENS
from tests.models.gguf.originals import FILES

TEXT = "the License of the Work,  12 copies\n\tof café 你好🙂"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def load(model, tokenizer=None):
    opened = open_model(ModelSource(str(model), tokenizer=tokenizer))
    return load_tokenizer(opened, read_config(opened))


def edit_settings(folder, **changes):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer", "Own"])
def test_the_class_that_the_config_names_changes_nothing(folder, declared):
    edit_settings(folder, tokenizer_class=declared, legacy=True)
    tokenizer = load(folder)
    token_ids = tokenizer.encode(TEXT)
    assert token_ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == TEXT


def test_tokens_that_only_the_config_lists_are_added(folder):
    added = {
        TINY_TOKENS + 1: {"content": "<plain>", "special": False},
        TINY_TOKENS: {"content": "<end>", "special": True},
    }
    edit_settings(folder, added_tokens_decoder=added, eos_token={"__type": "AddedToken", "content": "<end>"})
    ours, theirs = load(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.encode("<plain><end>") == theirs.encode("<plain><end>") == [1, TINY_TOKENS + 1, TINY_TOKENS]
    assert ours.decode([TINY_TOKENS + 1, TINY_TOKENS], skip_special_tokens=True) == "<plain>"
    assert ours.eos_token_id == TINY_TOKENS


def test_an_older_folder_lists_and_names_tokens_in_files_of_their_own(folder):
    (folder / "added_tokens.json").write_text(json.dumps({"<end>": TINY_TOKENS, "<turn>": TINY_TOKENS + 1}))
    names = {"eos_token": {"content": "<end>"}, "additional_special_tokens": ["<turn>"]}
    (folder / "special_tokens_map.json").write_text(json.dumps(names))
    tokenizer = load(folder)
    assert tokenizer.encode("<turn><end>") == [1, TINY_TOKENS + 1, TINY_TOKENS]
    assert tokenizer.decode([TINY_TOKENS + 1, TINY_TOKENS], skip_special_tokens=True) == ""
    assert tokenizer.eos_token_id == TINY_TOKENS


@pytest.mark.parametrize("token_id", [5, TINY_TOKENS + 3])
def test_files_that_disagree_on_an_id_are_refused(folder, token_id):
    edit_settings(folder, added_tokens_decoder={token_id: {"content": "<end>"}})
    with pytest.raises(StartupError, match=f"give '<end>' the id {token_id}, and tokenizer.json does not"):
        load(folder)


def test_templates_see_every_named_token(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }} {{ eos_token }} {{ boi_token }} {{ image_token }}")
    edit_settings(folder, boi_token="<pad>", extra_special_tokens={"image_token": "</s>"}, add_bos_token=True)
    assert load(folder).apply_chat_template([{"role": "user"}], tokenize=False) == "<s> </s> <pad> </s>"


def test_config_json_names_the_tokens_that_the_tokenizers_config_leaves_out(folder):
    (folder / "tokenizer_config.json").write_text('{"bos_token": null}')
    tokenizer = load(folder)
    assert (tokenizer.bos_token, tokenizer.eos_token) == (None, "</s>")


def test_settings_with_no_bos_token_get_none_from_config_json(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}|{{ eos_token }}")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')
    for tokenizer in (load(folder), AutoTokenizer.from_pretrained(folder)):
        assert tokenizer.apply_chat_template([{"role": "user"}], tokenize=False) == "|</s>"


@pytest.mark.parametrize("setting", [{"num_image_token": 256}, {"add_bos_token": 1}, {"stop_token": ["</s>"]}])
def test_a_setting_that_is_only_named_like_a_token_is_passed_over(folder, setting):
    edit_settings(folder, **setting)
    assert load(folder).get_vocab() == AutoTokenizer.from_pretrained(folder).get_vocab()


def test_templates_see_the_tokens_that_are_particular_to_a_model(folder):
    (folder / "chat_template.jinja").write_text("{{ image_token }}")
    edit_settings(folder, model_specific_special_tokens={"image_token": "<pad>"})
    assert load(folder).apply_chat_template([{"role": "user"}], tokenize=False) == "<pad>"


def test_an_end_of_turn_that_was_added_as_a_plain_token_is_special(folder):
    added = {TINY_TOKENS: {"content": "<end>", "special": False, "rstrip": True}}
    edit_settings(folder, added_tokens_decoder=added, eos_token="<end>")
    tokenizer = load(folder)
    assert tokenizer.encode("<end> ") == [1, TINY_TOKENS]
    assert tokenizer.added_tokens_decoder[TINY_TOKENS].special
    assert tokenizer.decode([TINY_TOKENS], skip_special_tokens=True) == ""


def test_several_templates_by_name(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    assert load(folder).chat_template == AutoTokenizer.from_pretrained(folder).chat_template
    shutil.rmtree(folder / "additional_chat_templates")
    (folder / "chat_template.jinja").unlink()
    edit_settings(folder, chat_template=[{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}])
    assert load(folder).chat_template == {"default": "a", "tool_use": "b"}


def test_a_vocabulary_and_merges_saved_on_windows_are_converted(folder):
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_settings(folder, tokenizer_class="GPT2Tokenizer")
    for name in ("vocab.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig")
    assert load(folder).encode(TEXT, add_special_tokens=False) == stored.encode(TEXT, add_special_tokens=False).ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False, "pad_token": None}),
        ("llama", {"bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": True}}),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
        ("phi3", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("gemma", {"tokenizer_class": "GemmaTokenizer", "bos_token": "<s>", "boi_token": "<table>"}),
        ("gpt2", {}),
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "</s>", "unk_token": None}),
        ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizer"}),
        ("llama", {"tokenizer_class": "UnheardOfTokenizer"}),
    ],
)
def test_a_folder_without_tokenizer_json_is_read_as_transformers_reads_it(
    folder, tmp_path, model_type, settings, encoding
):
    (older := tmp_path / "older").mkdir()
    if model_type in ("gpt2", "qwen2"):
        stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
        stored.model.save(str(older))
        size = stored.get_vocab_size()
    else:
        size = SentencePieceProcessor(model_file=shutil.copy(FILES / "tokenizer.model", older)).vocab_size()
    files = {
        "config.json": {"model_type": model_type},
        "tokenizer_config.json": settings,
        "added_tokens.json": {"<turn>": size, "<plain>": size + 1},
        "special_tokens_map.json": {"eos_token": {"content": "<turn>", "rstrip": False}},
    }
    for name, content in files.items():
        (older / name).write_text(json.dumps(content))
    theirs = AutoTokenizer.from_pretrained(older)
    for file in [*older.glob("*.json"), *older.glob("*.txt")]:
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    ours = load(folder, str(older))
    assert json.loads(ours.backend_tokenizer.to_str()) == json.loads(theirs.backend_tokenizer.to_str())
    assert ours.special_tokens_map == theirs.special_tokens_map


@pytest.mark.real
@pytest.mark.parametrize("name", ["qwen3", "gemma3", REAL_MODEL])
def test_real_tokenizers_agree_with_transformers(tiny_model, name):
    place = name if name == REAL_MODEL else str(Path(sys.prefix, "tokenizers", name))
    ours, theirs = load(tiny_model, place), AutoTokenizer.from_pretrained(place)
    assert ours.get_vocab() == theirs.get_vocab() and ours.eos_token_id == theirs.eos_token_id
    # transformers drops the rule in SmolLM2's file that sets digits apart, which shows where spaces precede one.
    chat = [{"role": "user", "content": TEXT.replace("  12", "12")}]
    assert ours.apply_chat_template(chat)["input_ids"] == theirs.apply_chat_template(chat)["input_ids"]
