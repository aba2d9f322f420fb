"""Has each format's own library write checkpoints, load them again, and say what they hold.

Run it in an environment that has the library, which need not have Baton:

    python -m tests.models.ready_made.write autoawq                    # its tiny checkpoints, beside this file
    python -m tests.models.ready_made.write autoawq --real FOLDER awq  # SmolLM2-135M, for `compare`

On two cores, GPTQModel needs GPTQMODEL_CPU_WORKERS=2.
A folder's expected.safetensors has the logits of the library's model, and a hash of each weight as it dequantizes it.
"""

import argparse
import hashlib
import importlib.metadata
import json
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tests.checkpoints import PROSE, REAL_MODEL, save_tiny_model

HERE = Path(__file__).parent
KEPT = ("config.json", "quantize_config.json", "model.safetensors")
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
MODELS = {
    "llama": {},
    "served": {"model_type": "llama", "vocab_size": 400},  # large enough for the tests' tokenizer
    "untied": {"model_type": "llama", "tie_word_embeddings": False},
    "qwen2": {},
    "phi3": {"head_dim": None},
    "gpt2": dict.fromkeys(("intermediate_size", "num_key_value_heads", "head_dim"))
    | {"n_inner": 96, "max_position_embeddings": 32},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32},
}


def autoawq(source, folder, samples, **settings):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, tokenizer = AutoAWQForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    model.quantize(tokenizer, settings, calib_data=samples, max_calib_seq_len=len(samples[0]), apply_clip=False)
    model.save_quantized(folder)
    # from_quantized needs Intel's extension on a CPU, so this is the model that was saved.
    layers = {name: layer for name, layer in model.model.named_modules() if isinstance(layer, WQLinear_GEMM)}
    weights = {name: dequantize_gemm(m.qweight, m.qzeros, m.scales, 4, m.group_size).T for name, m in layers.items()}
    for name, module in model.model.named_modules():
        if name not in layers and not list(module.children()):
            module.float()
    return model.model, weights


def gptqmodel(source, folder, samples, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(source, QuantizeConfig(**settings, offload_to_disk=False), dtype=torch.float16, device="cpu")
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples], backend=BACKEND.TORCH)
    model.save(folder)
    model = GPTQModel.load(folder, backend=BACKEND.TORCH, dtype=torch.float16, device="cpu").model
    weights = {name: m.dequantize_weight().T for name, m in model.named_modules() if hasattr(m, "qweight")}
    return model.float(), weights


def llmcompressor(source, folder, samples, gptq=False, **settings):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import disable_quantization
    from datasets import Dataset
    from llmcompressor import oneshot, utils
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    with getattr(utils, "load_context", nullcontext)():  # which takes a layer's experts apart
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained(source)
    recipe = (GPTQModifier if gptq else QuantizationModifier)(**{"ignore": ["lm_head"]} | settings)
    data = Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(ids) for ids in samples]})
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data, num_calibration_samples=len(samples))
    model.save_pretrained(folder, save_compressed=True)
    if hasattr(model.config, "num_local_experts"):  # transformers cannot load them back, so this is what was saved
        ModelCompressor.from_pretrained_model(model).decompress_model(model)
    else:
        model = expanded(source, folder)
    weights = {name: m.weight.data for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    model.apply(disable_quantization)  # of activations and KV, whose scales Baton does not use
    return torch.nn.Module.float(model), weights


def expanded(source, folder):
    """A compressed-tensors checkpoint, as that library decompresses it."""
    from compressed_tensors.compressors import ModelCompressor
    from transformers import CompressedTensorsConfig

    if hasattr(ModelCompressor, "decompress"):  # an older release, whose g_idx transformers cannot load
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
        ModelCompressor.from_pretrained(folder).decompress(folder, model)
        return model
    initialise = PreTrainedModel._init_weights  # which trips on a packed embedding, before that is expanded

    def all_but_embeddings(self, module):
        return isinstance(module, torch.nn.Embedding) or initialise(self, module)

    with mock.patch.object(PreTrainedModel, "_init_weights", all_but_embeddings):
        settings = CompressedTensorsConfig(run_compressed=False)
        return AutoModelForCausalLM.from_pretrained(folder, dtype="auto", quantization_config=settings)


def transformers(source, folder, samples, **settings):
    """It quantizes while loading only on a GPU, so its conversion is called directly."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.config.quantization_config = config = FineGrainedFP8Config(**settings)
    layers = {name: weight.data for name, weight in model.named_parameters() if name.endswith("_proj.weight")}
    others = {name: weight.data.bfloat16() for name, weight in model.named_parameters() if name not in layers}
    converted = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(layers)
    model.config.save_pretrained(folder)
    save_file(others | converted, Path(folder) / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, {name.removesuffix(".weight"): model.get_parameter(name).data for name in layers}


def group(targets=("Linear",), inputs=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def groups(*each, **more):
    return {"config_groups": {f"group_{index}": one for index, one in enumerate(each)}} | more


FP8 = {"num_bits": 8, "type": "float"}
BY_TOKEN = {"strategy": "token", "dynamic": True}
MIXED_GPTQ = {
    r"-:.*\.o_proj": {},
    r"+:.*\.k_proj": {"bits": 8},
    r".*\.down_proj": {"bits": 8, "group_size": 64},  # whose last group is short
    r".*\.(gate|up)_proj": {"group_size": 16},
}

# name: (model, settings)
TINY = {
    "autoawq": {
        "awq": ("qwen2", {"q_group_size": 32, "modules_to_not_convert": ["o_proj"]}),
    },
    "gptqmodel": {
        "gptq-act-order": ("served", {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
        "gptq-v2": ("phi3", {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "format": "gptq_v2"}),
        "gptq-8-bits": ("gpt2", {"bits": 8, "group_size": -1, "desc_act": True}),
        "gptq-experts": ("mixtral", {"bits": 4, "group_size": 32, "desc_act": False}),
        "gptq-mixed": ("untied", {"bits": 4, "group_size": 32, "lm_head": True, "dynamic": MIXED_GPTQ}),
    },
    "llmcompressor": {
        "w4a16": ("llama", groups(group(num_bits=4, group_size=32, symmetric=False))),
        "w8a8": ("llama", {"scheme": "W8A8", "targets": "Linear"}),
        "fp8": ("llama", {"scheme": "FP8", "targets": "Linear", "kv_cache_scheme": FP8}),
        "fp8-block": ("llama", groups(group(inputs=FP8 | BY_TOKEN, **FP8, strategy="block", block_structure=[64, 32]))),
        "mixed": (
            "untied",
            groups(
                group(num_bits=4, group_size=32),
                group(["Embedding", "lm_head"], num_bits=8, strategy="channel", symmetric=False),
                group([r"re:.*\.(gate|up)_proj"], {"num_bits": 8} | BY_TOKEN, strategy="tensor", symmetric=False),
                ignore=["re:.*o_proj"],
            ),
        ),
        "w4a16-experts": ("mixtral", groups(group(num_bits=4, group_size=32), ignore=["lm_head", "re:.*gate$"])),
        # This one needs an older release, such as 0.8.1: the latest write no g_idx.
        "w4a16-act-order": ("llama", groups(group(num_bits=4, group_size=32, actorder="group"), gptq=True)),
    },
    "transformers": {"vllm-fp8": ("llama", {"weight_block_size": (16, 32)})},
}
REAL = {
    "autoawq": {"awq": {"q_group_size": 64}},
    "gptqmodel": {
        "gptq-act-order": {"bits": 4, "group_size": 128, "desc_act": True},
        "gptq-v2-8-bits": {"bits": 8, "group_size": 64, "desc_act": False, "sym": False, "format": "gptq_v2"},
    },
    "llmcompressor": {
        "w4a16": groups(group(num_bits=4, group_size=64, symmetric=False)),
        "w8a16": groups(group(num_bits=8, group_size=64)),
        "w8a8": {"scheme": "W8A8", "targets": "Linear"},
        "fp8": {"scheme": "FP8_DYNAMIC", "targets": "Linear"},
    },
    "transformers": {"vllm-fp8": {"weight_block_size": (64, 64)}},
}
WRITERS = {writer.__name__: writer for writer in (autoawq, gptqmodel, llmcompressor, transformers)}


def hash_of(weight):
    """Of the values alone, so that minus zero is zero."""
    return hashlib.sha256((weight.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def write(library, source, folder, settings, samples, tokens):
    with tempfile.TemporaryDirectory() as scratch:
        model, weights = WRITERS[library](source, scratch, samples, **settings)
        with torch.no_grad():
            logits = model.eval()(torch.tensor([tokens]), use_cache=False).logits[0]
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(scratch).iterdir():
            if file.name in KEPT:
                shutil.copy(file, folder)
    facts = {
        "writer": f"{library} {importlib.metadata.version(library)}",
        "hashes": json.dumps({f"{name}.weight": hash_of(weight) for name, weight in weights.items()}),
    }
    save_file({"tokens": torch.tensor(tokens), "logits": logits.float()}, folder / "expected.safetensors", facts)


def write_tiny(library, name):
    model, settings = TINY[library][name]
    *samples, tokens = torch.randint(3, 64, (5, 32), generator=torch.Generator().manual_seed(0)).tolist()
    with tempfile.TemporaryDirectory() as source:
        save_tiny_model(source, **{"model_type": model} | SIZES | MODELS[model])
        if model == "served":  # a row of positive weights has zeros of 0, which GPTQ's first format stores as -1
            tensors = {key: tensor.clone() for key, tensor in load_file(f"{source}/model.safetensors").items()}
            tensors["model.layers.0.mlp.down_proj.weight"][2].abs_().add_(0.2)
            save_file(tensors, f"{source}/model.safetensors", {"format": "pt"})
        write(library, source, HERE / name, settings, samples, tokens[:12])


def write_real(library, name, folder):
    """The calibration is far too short for quality, which is not what is checked."""
    ids = AutoTokenizer.from_pretrained(REAL_MODEL)(PROSE[:4000])["input_ids"]
    length = 16 if library == "autoawq" else 64
    write(library, REAL_MODEL, folder / name, REAL[library][name], [ids[:length]], ids[600:664])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=WRITERS)
    parser.add_argument("names", nargs="*", help="all of the library's, if none is given")
    parser.add_argument("--real", type=Path, metavar="FOLDER")
    arguments = parser.parse_intermixed_args()
    for name in arguments.names or (REAL if arguments.real else TINY)[arguments.library]:
        if arguments.real:
            write_real(arguments.library, name, arguments.real)
        else:
            write_tiny(arguments.library, name)
