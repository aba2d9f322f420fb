"""Weights that are not finite are refused as they are loaded, whatever their format."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader
from safetensors.torch import load_file

from baton.core.errors import StartupError
from baton.core.layout import Shard
from baton.kernels.shared_memory import SharedMemory, create_file
from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.loading import WeightFiles
from baton.models.source import ModelSource
from tests.checkpoints import save_tiny_model
from tests.kernels.backends import NATIVE, backend
from tests.models.gguf.editing import edited
from tests.models.gguf.originals import file_of
from tests.models.test_loading import NORM, edit_tensors, folder, identity  # noqa: F401

DOWN = "model.layers.0.mlp.down_proj"
READY_MADE = Path(__file__).parent / "ready_made"
NOT_FINITE = "holds a NaN or an infinity"


def load(path, kernels=NATIVE[0], dtype="auto", quantization="", shard=None):
    opened = open_model(ModelSource(str(path)))
    files = WeightFiles(opened, read_config(opened), quantization)
    division = files.divide(shard, exact=True) if shard else None
    files.load(backend(kernels), SharedMemory(create_file()), files.dtype(dtype), True, lambda: None, division)


def set_last_number(path, name, value):
    tensor = load_file(path / "model.safetensors")[name]
    numbers = tensor.float().clone()
    numbers.view(-1)[-1] = value
    edit_tensors(path, **{name: numbers.to(tensor.dtype)})


@pytest.mark.parametrize("kernels", [NATIVE[0], "reference"])
@pytest.mark.parametrize("quantization", ["", "int8", "int4"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        (NORM, torch.nan),
        ("model.embed_tokens.weight", torch.inf),
        ("model.layers.1.self_attn.k_proj.weight", torch.nan),
        ("lm_head.weight", -torch.inf),
    ],
)
def test_one_bad_number_is_refused_with_its_tensors_name(folder, kernels, quantization, name, value):  # noqa: F811
    set_last_number(folder, name, value)
    with pytest.raises(StartupError, match=f"the tensor {name} of {folder} {NOT_FINITE}"):
        load(folder, kernels, quantization=quantization)


def test_a_page_overwritten_by_0xff_is_refused(folder):  # noqa: F811
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-40_960, 2)
        file.write(b"\xff" * 4096)
    with pytest.raises(StartupError, match=f"the tensor model.layers.* {NOT_FINITE}"):
        identity(folder)


def test_a_draft_model_is_checked_too(tiny_model, folder):  # noqa: F811
    set_last_number(folder, f"{DOWN}.weight", torch.nan)
    with pytest.raises(StartupError, match=f"{DOWN}.weight of {folder} {NOT_FINITE}"):
        identity(tiny_model, speculative_config={"model": str(folder), "num_speculative_tokens": 2})


def test_the_rank_that_holds_the_number_refuses_it(folder):  # noqa: F811
    set_last_number(folder, name := "model.layers.0.self_attn.q_proj.weight", torch.nan)
    first, second = Shard(tensor=2).all_ranks()
    load(folder, shard=first)
    with pytest.raises(StartupError, match=f"{name} .* {NOT_FINITE}"):
        load(folder, shard=second)


def test_a_number_that_float16_cannot_hold_is_refused_with_the_way_out(tmp_path):
    path = Path(save_tiny_model(tmp_path, dtype=torch.float32))
    set_last_number(path, f"{DOWN}.weight", -65519)  # which rounds to the largest float16
    load(path)
    set_last_number(path, f"{DOWN}.weight", -65520)
    with pytest.raises(
        StartupError, match=f"{DOWN}.weight .* size 65520, which overflows float16; use --dtype bfloat16"
    ):
        load(path)
    load(path, dtype="bfloat16")


@pytest.mark.parametrize(
    ("model", "part"),
    [
        ("awq", "scales"),
        ("gptq-v2", "scales"),
        ("w4a16", "weight_scale"),
        ("w8a8", "weight_scale"),
        ("fp8", "weight"),
        ("fp8", "weight_scale"),
        ("fp8-block", "weight_scale"),
        ("vllm-fp8", "weight"),
    ],
)
def test_a_quantized_layer_is_refused_for_a_scale_or_an_fp8_number(tmp_path, model, part):
    path = shutil.copytree(READY_MADE / model, tmp_path / "model")
    set_last_number(path, f"{DOWN}.{part}", torch.nan)
    with pytest.raises(StartupError, match=f"{DOWN}.weight .* {NOT_FINITE}"):
        load(path)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q4_0", "Q8_0", "Q5_0", "Q4_1"])
def test_a_gguf_tensor_is_refused_for_a_number_or_a_blocks_scale(tmp_path, kind):
    kind, name = GGMLQuantizationType[kind], "blk.0.ffn_down.weight"
    inputs, outputs = next(t.shape.tolist() for t in GGUFReader(file_of("llama3")).tensors if t.name == name)
    weights, block_bytes = GGML_QUANT_SIZES[kind]
    data = np.zeros((outputs, inputs // weights * block_bytes), np.uint8)
    load(edited(file_of("llama3"), tmp_path / "sound.gguf", tensors={name: (data, kind)}))
    data[-1, -block_bytes:] = 0xFF
    with pytest.raises(StartupError, match=f"{DOWN}.weight .* {NOT_FINITE}"):
        load(edited(file_of("llama3"), tmp_path / "damaged.gguf", tensors={name: (data, kind)}))


def test_a_gguf_files_rope_factors_are_checked(tmp_path):
    factors = np.full(8, np.nan, np.float32), GGMLQuantizationType.F32
    with pytest.raises(StartupError, match=f"rope_freqs.weight {NOT_FINITE}"):
        load(edited(file_of("llama3"), tmp_path / "damaged.gguf", tensors={"rope_freqs.weight": factors}))
