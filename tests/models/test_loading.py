import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.core.errors import StartupError
from baton.engine.assembly import load_engine
from baton.engine.config import EngineConfig
from baton.kernels import native
from baton.kernels.shared_memory import SharedMemory, create_file
from tests.checkpoints import save_tiny_model

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def identity(folder, **settings):
    return load_engine(EngineConfig(str(folder), **settings), SharedMemory(create_file()), samples=True).identity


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


def test_settings_saved_on_windows_are_the_same_model(tiny_model, folder):
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert identity(folder) == identity(tiny_model)


FAULTS = {
    "model_type 'mamba'": lambda f: edit_config(f, model_type="mamba"),
    "sets mlp_bias to True": lambda f: edit_config(f, mlp_bias=True),
    "sets quantization_config": lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
    "RoPE scaling 'dynamic'": lambda f: edit_config(f, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "config.json .* is not valid": lambda f: edit_config(f, hidden_size="wide"),
    "cannot read .*config.json": lambda f: (f / "config.json").write_text("{"),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "has no tokenizer": lambda f: (f / "tokenizer.json").unlink(),
    "cannot load the tokenizer": lambda f: (f / "tokenizer.json").write_text("{}"),
    "has no model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "cut short": lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
    f"lacks the tensor {NORM}": lambda f: edit_tensors(f, **{NORM: None}),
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
