import pickle
from array import array

import pytest
import torch

from baton.core.step import Step
from baton.engine.ranks.messages import decode, encode


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_tensors_arrive_bit_for_bit(dtype):
    whole = torch.randn(4, 6).to(dtype)
    for sent in (whole, whole.T, whole[:, 2:3], whole[4:]):
        arrived = decode(encode(sent))
        assert arrived.dtype == dtype and torch.equal(arrived, sent)


def test_a_step_arrives():
    assert vars(decode(encode(step := Step(array("i", [5, -1]))))) == vars(step)


def test_a_message_cannot_call_a_function(tmp_path):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    for message in (Toucher(), torch.zeros(1)):
        with pytest.raises(pickle.UnpicklingError, match="a rank may not send"):
            decode(pickle.dumps(message))
    assert not (tmp_path / "touched").exists()
