"""A stream that is taken up again from any point adds up to the same answer."""

import pytest

from baton.client import RequestError, Whole, build_request
from baton.rpc.retries import Progress
from baton.v1 import inference_pb2 as pb
from tests.checkpoints import fresh_prompt
from tests.system.fleet import substance

TOOL = {"name": "look_up", "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Århus"]}}}}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Licence", {"n": 3, "stop": ["e", "tz"], "logprobs": 1, "frequency_penalty": 1}),
        ("Licence", {"stop_token_ids": list(range(3, 60)), "n": 4, "echo": True}),
        (CHAT, {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 90}),
        (CHAT, {"regex": "[é語]{9}"}),
        ([fresh_prompt(600), fresh_prompt(3)], {"prompt_logprobs": 1, "n": 2, "max_tokens": 3}),
        ([fresh_prompt(600), fresh_prompt(300)], {"prompt_logprobs": 0, "n": 2, "max_tokens": 0}),
        (["One", "Two", "Three"], {"beam_width": 3, "n": 2, "max_tokens": 5, "prompt_logprobs": 0}),
    ],
    ids=["stop strings", "stop tokens", "a call", "split characters", "scores", "scores alone", "beams"],
)
def test_a_stream_that_breaks_after_every_piece(tiny, tiny_server, prompt, options):
    request, stub = build_request(prompt, **{"max_tokens": 30, "temperature": 1} | options), tiny_server.stub()
    progress, whole, calls = Progress(request), Whole(), 0
    while not progress.complete:
        call = stub.GenerateStream(progress.request())
        progress.add(piece := next(call))
        call.cancel()
        whole.add(piece)
        calls += 1
    answer = whole.response()
    assert calls > 1 and substance(answer) == substance(tiny.generate(request, seed=answer.seed))
    nothing_more = tiny.generate(progress.request())
    assert not nothing_more.choices and nothing_more.usage.completion_tokens == answer.usage.completion_tokens


@pytest.mark.parametrize(
    ("resume", "options", "field"),
    [
        ({}, {"seed": None}, "sampling.seed"),
        ({"choices": {1: {}}}, {}, "resume.choices"),
        ({"choices": {0: {"ids": [9999]}}}, {}, "resume.choices"),
        ({"choices": {0: {"ids": [5] * 5}}}, {}, "resume.choices"),
        ({"choices": {0: {"ids": [2, 5]}}}, {}, "resume.choices"),
        ({"choices": {0: {"ids": [5]}}}, {"beam_width": 2}, "resume.choices"),
        ({"choices": {0: {"ids": [5]}}}, {"regex": "z+"}, "constraint.regex"),
        ({"echoed_tokens": {0: 3}}, {"echo": True}, "resume.echoed_tokens"),
        ({"echoed_tokens": {1: 1}}, {"echo": True}, "resume.echoed_tokens"),
    ],
)
def test_what_cannot_have_come_from_the_request_is_refused(tiny, resume, options, field):
    with pytest.raises(RequestError) as refusal:
        tiny.generate(
            pb.GenerateRequest(tokens={"ids": [5, 6]}, resume=resume), **{"seed": 1, "max_tokens": 4} | options
        )
    assert refusal.value.field == field
