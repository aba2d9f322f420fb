"""Our forward pass against transformers' in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import PROSE, REAL_MODEL, save_tiny_model
from tests.kernels.backends import ALL, NATIVE, backend
from tests.models.forward import Model


def oracle_logits(name, tokens):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


@pytest.fixture(scope="module")
def real():
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode(PROSE)[:600]
    return tokens, oracle_logits(REAL_MODEL, tokens)


# Logits span about 60. The weights are stored as bfloat16, so the second row's error is that of the 16-bit cache.
@pytest.mark.parametrize(("dtype", "largest", "mean"), [(torch.float32, 2e-3, 5e-5), (torch.bfloat16, 0.15, 5e-3)])
def test_the_real_models_logits(real, dtype, largest, mean):
    tokens, expected = real
    errors = (Model(REAL_MODEL, backend(NATIVE[0]), dtype).logits(tokens) - expected).abs()
    print(f"{dtype}: largest error {errors.max():.2g}, mean {errors.mean():.2g}")
    assert errors.max() < largest and errors.mean() < mean


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "ungrouped": {"num_key_value_heads": 6, "rms_norm_eps": 0.1},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama3 rope": {"rope_parameters": LLAMA3 | {"rope_theta": 5000.0}},
    "float32 shards": {"dtype": torch.float32, "shard_size": "200KB"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_the_family_on_every_back_end(tmp_path, variant):
    folder = save_tiny_model(tmp_path, **VARIANTS[variant])
    tokens = torch.randint(400, (300,)).tolist()
    expected = oracle_logits(folder, tokens)
    for name in ALL:
        torch.testing.assert_close(
            Model(folder, backend(name), torch.float32).logits(tokens), expected, atol=1e-3, rtol=0
        )
