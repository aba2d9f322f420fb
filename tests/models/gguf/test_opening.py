"""Naming a GGUF model, its settings, and what is refused."""

import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader

from baton.core.errors import StartupError
from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.gguf.choice import choose
from baton.models.source import ModelSource
from tests.models.gguf.editing import edited, metadata_of
from tests.models.gguf.originals import FILES, SPLIT, file_of
from tests.models.test_loading import identity

LLAMA = file_of("llama3")
ONES = (np.ones(32, np.float32), Type.F32)


def opened(name, **source):
    return open_model(ModelSource(str(name), **source))


def test_the_header_is_read_as_the_gguf_package_reads_it():
    header, reader = opened(LLAMA).gguf, GGUFReader(LLAMA)
    expected = metadata_of(reader) | {"llama.attention.layer_norm_rms_epsilon": 1e-6}
    assert header.metadata == expected
    assert {name: (t.offset, t.size, t.shape[::-1], t.type) for name, t in header.tensors.items()} == {
        t.name: (t.data_offset, t.n_bytes, tuple(t.shape), t.tensor_type) for t in reader.tensors
    }


LISTING = [
    *("m-BF16.gguf", "m-f16.gguf", "mmproj-m-f16.gguf", "imatrix.gguf", "._m-f16.gguf", "README.md"),
    *("m.Q4_0.gguf", "m-Q4_0-imat.gguf", "m-Q4_0_8_8.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-Q5_0-imat.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "m-Q6_K.gguf", "other-Q6_K.gguf"),
]


@pytest.mark.parametrize(
    ("wanted", "file"),
    [
        ("F16", "m-f16.gguf"),
        ("q4_0", "m.Q4_0.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q5_0", "m-Q5_0-imat.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("other-Q6_K.gguf", "other-Q6_K.gguf"),
    ],
)
def test_a_type_or_a_file_chooses_one_model(wanted, file):
    assert choose("org/m", LISTING, wanted) == file


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("", "has 11 GGUF models; choose with org/m:TYPE or org/m/FILE from Q8_0/m-Q8_0-00001-of-00002.gguf, m-BF16"),
        ("Q4_K", "has no GGUF models that match Q4_K; .* m-Q4_K_M.gguf"),
        ("Q6_K", "has 2 GGUF models that match Q6_K; .* from m-Q6_K.gguf, other-Q6_K.gguf$"),
    ],
)
def test_any_other_choice_lists_the_options(wanted, message):
    with pytest.raises(StartupError, match=message):
        choose("org/m", LISTING, wanted)


def test_a_folder_serves_its_gguf_file_unless_it_has_safetensors(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copy(LLAMA, folder)
    assert [read_config(opened(name)).spec.hidden_size for name in (folder, f"{folder}:Q4_0")] == [84, 32]
    (folder / "model.safetensors").unlink()
    assert identity(folder) == identity(LLAMA) == identity(shutil.copy(LLAMA, tmp_path / "sha256-0123"))


def test_any_part_names_a_split_model_and_all_are_needed(tmp_path):
    first, second = (shutil.copy(file, tmp_path) for file in sorted(FILES.glob(f"{SPLIT}-*")))
    assert identity(first) == identity(second) == identity(tmp_path)
    edited(second, second, {}, {"output_norm.weight": None})
    with pytest.raises(StartupError, match="hold 19 of its 20 tensors"):
        opened(first)
    shutil.move(first, tmp_path / "whole.gguf")
    with pytest.raises(StartupError, match="lacks its part mistral-Q8_0-00001-of-00002"):
        opened(second)
    with pytest.raises(StartupError, match="is one of 2 parts"):
        opened(tmp_path / "whole.gguf")


def spec_of(name, tmp_path, metadata, tensors=None, **source):
    return read_config(opened(edited(file_of(name), tmp_path / "model.gguf", metadata, tensors), **source)).spec


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemmas_27b_models_scale_attention_by_the_hidden_size(tmp_path, name, layers):
    spec = spec_of(name, tmp_path, {f"{name}.block_count": layers}, {f"blk.{layers - 1}.attn_norm.weight": ONES})
    assert spec.layers[0].attention_scale == (32 / 4) ** -0.5


def test_mistrals_window_comes_from_the_file_or_from_overrides(tmp_path):
    overrides = {"model_type": "mistral", "sliding_window": 9}
    assert spec_of("llama3", tmp_path, {"llama.attention.sliding_window": 9}).layers[0].window == 9
    assert spec_of("llama3", tmp_path, {}, hf_overrides=overrides).layers[0].window == 9


def test_yarns_ambiguous_factor_is_refused_until_overrides_say_which_it_is(tmp_path):
    metadata = {"qwen2.rope.scaling.yarn_attn_factor": 0.5}
    with pytest.raises(StartupError, match="yarn_attn_factor"):
        spec_of("qwen2", tmp_path, metadata)
    overrides = {"rope_scaling": {"yarn_attn_factor": None, "attention_factor": 0.5}}
    assert spec_of("qwen2", tmp_path, metadata, hf_overrides=overrides).layers[0].rope.scale == 0.5


def test_a_router_reads_a_file_and_its_sampling_defaults_without_torch(tmp_path):
    file = edited(LLAMA, tmp_path / "model.gguf", {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    script = f"""
import sys
sys.modules["torch"] = None
from baton.models.folder import open_model
from baton.router.config import RouterConfig
from baton.router.text.model_text import ModelText
text = ModelText(open_model(config := RouterConfig({str(file)!r})), config)
print(round(text.sampling.temperature, 6), text.sampling.top_k, set(text.eos_tokens), text.chats, text.commit)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "0.6 20 {2} True None\n", result.stderr


def patched(old, new):
    return lambda file: file.write_bytes(LLAMA.read_bytes().replace(old, new, 1))


def changed(metadata=None, tensors=None):
    return lambda file: edited(LLAMA, file, metadata, tensors)


NORM_ENTRY = b"output_norm.weight" + struct.pack("<IQ", 1, 32)
FAULTS = {
    "is not a folder or a GGUF file": lambda file: None,
    "is not a GGUF file; download it again": lambda file: file.touch(),
    "git lfs pull": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"),
    "cut short .it ends within its header": lambda file: file.write_bytes(LLAMA.read_bytes()[:3000]),
    r"cut short .it has \d+ of its \d+ bytes": lambda file: file.write_bytes(LLAMA.read_bytes()[:-40]),
    "damaged .* a length of": patched(
        b"tokens\x09\0\0\0\x08\0\0\0\xa5\x01\0\0", b"tokens\x09\0\0\0\x08\0\0\0\xa5\x01\0\1"
    ),
    "is version 1 of GGUF": patched(b"GGUF\3", b"GGUF\1"),
    "is big-endian": patched(b"GGUF\3\0\0\0", b"GGUF\0\0\0\3"),
    "is of type 31, which the gguf package does not know": patched(NORM_ENTRY + b"\0", NORM_ENTRY + b"\x1f"),
    "holds I32 tensors": changed(tensors={"output_norm.weight": (np.ones(32, np.int32), Type.I32)}),
    "architecture is 'mamba'; from GGUF, Baton has llama, qwen2": changed({"general.architecture": "mamba"}),
    "its type is 'adapter'": changed({"general.type": "adapter"}),
    "makes embeddings": changed({"llama.pooling_type": 3}),
    "it lacks llama.context_length": changed({"llama.context_length": None}),
    "llama.attention.head_count_kv is not one positive": changed({"llama.attention.head_count_kv": [2, 1]}),
    "keys and values differ": changed({"llama.attention.value_length": 8}),
    "setting llama.attention.clamp_kqv is not supported": changed({"llama.attention.clamp_kqv": 8.0}),
    "partial_rotary_factor is not supported": changed({"llama.rope.dimension_count": 8}),
    "RoPE scaling 'yarn' is not supported with": changed({"llama.rope.scaling.type": "yarn"}),
    "RoPE cannot be made from rope_freqs.weight and": changed(tensors={"rope_factors_long.weight": ONES}),
    "has 9999999 layers": changed({"llama.block_count": 9999999}),
    "lacks the tensor token_embd": changed(tensors={"token_embd.weight": None}),
    "lacks the tensor .*layers.1.mlp.up_proj": changed(tensors={"blk.1.ffn_up.weight": None}),
    "holds the tensor blk.0.attn_sinks.weight": changed(tensors={"blk.0.attn_sinks.weight": ONES}),
    r"blk.0.ffn_gate.weight has shape \[64, 32\], but": changed({"llama.feed_forward_length": 96}),
    "pre-tokenizer 'falcon' is not one that Baton knows; .* --tokenizer": changed({"tokenizer.ggml.pre": "falcon"}),
    "names no pre-tokenizer; .* --tokenizer": changed({"tokenizer.ggml.pre": None}),
    "of the kind 'bert'": changed({"tokenizer.ggml.model": "bert"}),
    "normalizer.lowercase is not supported": changed({"tokenizer.ggml.normalizer.lowercase": True}),
    "has no merges": changed({"tokenizer.ggml.merges": None}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_file_is_refused_in_one_line(tmp_path, cause):
    FAULTS[cause](file := tmp_path / "model.gguf")
    with pytest.raises(StartupError, match=cause) as refusal:
        identity(file)
    assert "\n" not in str(refusal.value)
