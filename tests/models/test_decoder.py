"""Our forward pass on real weights, against transformers' in float32."""

import pytest
from transformers import AutoTokenizer

from tests.checkpoints import PROSE, REAL_MODEL
from tests.kernels.backends import NATIVE, backend
from tests.models.forward import Model, oracle_logits


@pytest.fixture(scope="module")
def real():
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode(PROSE)[:600]
    return tokens, oracle_logits(REAL_MODEL, tokens)


# Logits span about 60. The weights are stored as bfloat16, so the second row's error is that of the 16-bit cache.
@pytest.mark.real
@pytest.mark.parametrize(("dtype", "largest", "mean"), [("float32", 2e-3, 5e-5), ("auto", 0.15, 5e-3)])
def test_the_real_models_logits(real, dtype, largest, mean):
    tokens, expected = real
    errors = (Model(REAL_MODEL, backend(NATIVE[0]), dtype).logits(tokens) - expected).abs()
    print(f"{dtype}: largest error {errors.max():.2g}, mean {errors.mean():.2g}")
    assert errors.max() < largest and errors.mean() < mean
