"""A request whose logits are not finite fails, and the others in its steps do not notice."""

import queue
from dataclasses import replace

import pytest
import torch

from baton.core.request import Failed, Token
from baton.kernels.cpu import CpuKernels
from benchmarks.adapters import draw_adapter
from tests.engine.engines import DRAFT, NGRAM, SIZES, LikeAGpu, requests, speculating


def outcomes(builder, sizes, batch, most_rows):
    """For each request, its tokens with their logprobs, and then the reason if it failed."""
    engine, heard = builder.build(sizes).engine, queue.SimpleQueue()
    builder.kernels.most_rows = most_rows
    ended = engine.start(lambda events, _: [heard.put(event) for event in events])
    for number, request in enumerate(batch):
        engine.add(replace(request, id=number))
    found, unfinished = [[] for _ in batch], len(batch)
    while unfinished:
        match heard.get(timeout=120):
            case Token() as token:
                found[token.request_id].append((token.token, list(token.logprobs)))
                unfinished -= bool(token.finish)
            case Failed() as failure:
                found[failure.request_id].append(failure.error.reason)
                unfinished -= 1
    engine.stop()
    ended.result(120)
    return found


@pytest.mark.parametrize(
    ("kind", "speculation", "most_rows"),
    [
        (CpuKernels, {}, None),
        (LikeAGpu, {}, None),
        (LikeAGpu, {}, 40),
        (CpuKernels, NGRAM, None),
        (LikeAGpu, DRAFT, None),
    ],
)
def test_an_adapter_full_of_nan_fails_its_own_requests_only(expected, random_guessing, kind, speculation, most_rows):
    builder = speculating(speculation, kind, graphs=not most_rows, enable_lora=True)
    spoilt = draw_adapter(builder.spec, 4, 0)
    spoilt.deltas[0, "qkv"][1].a.fill_(torch.nan)
    failing = [replace(request, adapter=spoilt) for request in requests()]
    batch = [request for pair in zip(failing, requests(), strict=True) for request in pair]
    found = outcomes(builder, replace(SIZES, blocks=90), batch, most_rows)  # so few that the others inherit its blocks
    assert found[::2] == [["NON_FINITE_LOGITS"]] * len(expected)
    assert found[1::2] == [list(zip(answer.tokens, answer.logprobs, strict=True)) for answer in expected]
