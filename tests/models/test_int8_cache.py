import pytest
from transformers import AutoTokenizer

from tests.checkpoints import PROSE, REAL_MODEL
from tests.kernels.backends import NATIVE, backend
from tests.models.forward import Model


@pytest.mark.real
def test_a_real_model_stays_close_to_its_16_bit_cache():
    """The divergence is about 0.0003. Without mixing the keys, it would be about 0.001."""
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode(PROSE)[:400]
    expected, logprobs = (
        Model(REAL_MODEL, backend(NATIVE[0]), "auto", kv_cache_dtype=flag).logits(tokens).log_softmax(1)
        for flag in ("auto", "int8")
    )
    assert 0 < (expected.exp() * (expected - logprobs)).sum(1).mean() < 0.0006
