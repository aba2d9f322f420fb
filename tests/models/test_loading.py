import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.core.errors import StartupError
from baton.engine.config import EngineConfig
from baton.engine.startup import load_engine
from baton.kernels import native
from baton.kernels.shared_memory import SharedMemory, create_file
from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.source import ModelSource
from baton.models.tokenizer import load_tokenizer
from tests.checkpoints import TINY_TEMPLATE, save_tiny_model
from tests.kernels.backends import backend
from tests.models.families import folder_of
from tests.models.forward import Model

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def identity(folder, **settings):
    return load_engine(
        EngineConfig(str(folder), device="cpu", **settings), SharedMemory(create_file()), makes_tokens=True
    ).identity


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors"
    )


def test_the_fingerprint_follows_content_not_packaging(tiny_model, folder, tmp_path):
    original = identity(tiny_model).fingerprint
    assert identity(save_tiny_model(tmp_path / "shards", shard_size="100KB"), max_model_len=64).fingerprint == original
    assert identity(tiny_model, dtype="float16").fingerprint != original
    edit_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 10001.0})
    assert identity(folder).fingerprint != original

    shutil.copy(f"{tiny_model}/config.json", folder)
    weight = load_file(folder / "model.safetensors")[NORM].clone()
    weight[5] += 0.01
    edit_tensors(folder, **{NORM: weight})
    assert identity(folder).fingerprint != original


def test_both_spellings_of_rope_settings_are_one_model(folder):
    edit_config(folder, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    nested = identity(folder).fingerprint
    edit_config(folder, rope_parameters=None, rope_theta=500.0, rope_scaling={"type": "linear", "factor": 2.0})
    assert identity(folder).fingerprint == nested


def test_files_saved_on_windows_are_the_same_model(tiny_model, folder):
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert identity(folder) == identity(tiny_model) and template_of(folder) == TINY_TEMPLATE


def template_of(path):
    folder = open_model(ModelSource(str(path)))
    return load_tokenizer(folder, read_config(folder)).chat_template


def test_a_template_file_beats_the_tokenizers_config_which_beats_the_processors(folder):
    (folder / "chat_template.json").write_text('{"chat_template": "of the processor"}')
    plain = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(plain | {"chat_template": "of the config"}))
    assert template_of(folder) == TINY_TEMPLATE
    (folder / "chat_template.jinja").unlink()
    assert template_of(folder) == "of the config"
    (folder / "tokenizer_config.json").write_text(json.dumps(plain))
    assert template_of(folder) == "of the processor"


def test_stray_files_beside_shards_with_and_without_an_index(tiny_model, tmp_path):
    original, other = identity(tiny_model).fingerprint, save_tiny_model(tmp_path / "other", seed=1)
    folder = Path(save_tiny_model(tmp_path / "shards", shard_size="100KB"))
    for name in ("consolidated", "adapter_model", "._model", "model"):
        shutil.copy(f"{other}/model.safetensors", folder / f"{name}.safetensors")
    assert identity(folder).fingerprint == original
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").unlink()
    assert identity(folder).fingerprint == original
    min(folder.glob("model-*")).unlink()
    with pytest.raises(StartupError, match="lacks the tensor"):
        identity(folder)


def test_float32_weights_are_narrowed_to_the_configs_dtype_which_beats_torch_dtype(tmp_path):
    folder = Path(save_tiny_model(tmp_path, dtype=torch.float32))
    assert identity(folder) == identity(folder, dtype="float16")
    edit_config(folder, dtype="bfloat16", torch_dtype="float16")
    assert identity(folder) == identity(folder, dtype="bfloat16")


def test_a_tied_head_that_is_stored_too_is_used_only_if_it_differs(folder):
    untied, tensors = identity(folder), load_file(folder / "model.safetensors")
    before = Model(folder, backend("reference")).logits([5, 6])
    edit_config(folder, tie_word_embeddings=True)
    assert torch.equal(Model(folder, backend("reference")).logits([5, 6]), before)
    edit_tensors(folder, **{"lm_head.weight": tensors["model.embed_tokens.weight"]})
    stored_twice = identity(folder)
    edit_tensors(folder, **{"lm_head.weight": None})
    assert identity(folder) == stored_twice != untied


def test_gemma_3_in_its_first_spelling(tmp_path):
    folder = shutil.copytree(folder_of("Gemma 3"), tmp_path / "model")
    edit_config(folder, rope_parameters=None, layer_types=None, _sliding_window_pattern=None, sliding_window_pattern=2)
    edit_config(
        folder, rope_theta=5000.0, rope_local_base_freq=100.0, rope_scaling={"rope_type": "linear", "factor": 8.0}
    )
    assert identity(folder) == identity(folder_of("Gemma 3"))


def write_index(folder, file):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: file}}))


FAULTS = {
    "model_type 'mamba'; Baton serves llama, mistral": lambda f: edit_config(f, model_type="mamba"),
    "lacks the tensor .*gate_proj.bias": lambda f: edit_config(f, mlp_bias=True),
    "LlamaForSequenceClassification does not": lambda f: edit_config(
        f, architectures=["LlamaForSequenceClassification"]
    ),
    "the activation 'relu'": lambda f: edit_config(f, hidden_act="relu"),
    "type 'chunked_attention'": lambda f: edit_config(f, layer_types=["chunked_attention"] * 3),
    "RoPE scaling 'dynamic'": lambda f: edit_config(f, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "RoPE setting mrope_section": lambda f: edit_config(
        f, rope_parameters={"rope_type": "default", "mrope_section": [1]}
    ),
    "partial_rotary_factor is not": lambda f: edit_config(f, partial_rotary_factor=0.5),
    "4 KV heads do not divide": lambda f: edit_config(f, num_key_value_heads=4),
    "config.json .* cannot be served": lambda f: edit_config(f, hidden_size="wide"),
    "cannot read .*config.json": lambda f: (f / "config.json").write_text("{"),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "has no tokenizer": lambda f: (f / "tokenizer.json").unlink(),
    "cannot load the tokenizer": lambda f: (f / "tokenizer.json").write_text("{}"),
    "never unpickles": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "cut short": lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
    "git lfs pull": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
    "lacks part.safetensors, which its index lists": lambda f: write_index(f, "part.safetensors"),
    "must name safetensors files of that folder": lambda f: write_index(f, "../model/model.safetensors"),
    f"lacks the tensor {NORM}": lambda f: edit_tensors(f, **{NORM: None}),
    "holds model.norm.bias, which config.json has no place": lambda f: edit_tensors(
        f, **{"model.norm.bias": torch.ones(84)}
    ),
    "holds model.layers.2.": lambda f: edit_config(f, num_hidden_layers=2),
    r"has shape \[3\], but config.json implies \[84\]": lambda f: edit_tensors(f, **{NORM: torch.ones(3)}),
    "is I8": lambda f: edit_tensors(f, **{NORM: torch.ones(84, dtype=torch.int8)}),
    "the weights need .* GiB": lambda f: edit_config(f, intermediate_size=2**33),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_folder_is_refused_in_one_line(folder, cause):
    FAULTS[cause](folder)
    with pytest.raises(StartupError, match=cause) as refusal:
        identity(folder)
    assert "\n" not in str(refusal.value)


def test_without_native_kernels_the_reference_serves_and_says_so(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(native, "builds", list)
    assert not identity(tiny_model).exact
    assert "native kernels were not built" in caplog.text
