import http.client
import json
import random
from urllib.parse import urlsplit

import openai
import pytest

from tests.checkpoints import REAL_MODEL
from tests.system.processes import load_of, wait_until, wait_until_idle

HELLO = [{"role": "user", "content": "Say hello in Chinese, with an emoji."}]


def post(server, path, body):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
    return connection


def test_the_sdk_streams_a_chat_that_equals_the_unstreamed_one(real_server):
    chat = real_server.openai().chat.completions
    request = {
        "model": REAL_MODEL,
        "messages": HELLO,
        "seed": 4,
        "max_completion_tokens": 30,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = chat.create(**request)
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.current_completion_snapshot
    choice = whole.choices[0]
    assert len(pieces) > 1 and "".join(pieces) == choice.message.content
    assert (streamed.choices[0].message.role, streamed.choices[0].finish_reason) == ("assistant", choice.finish_reason)
    assert streamed.choices[0].logprobs.content == choice.logprobs.content
    assert streamed.usage.total_tokens == whole.usage.prompt_tokens + len(choice.logprobs.content)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).startswith(choice.message.content.encode())
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_completions_from_text_and_token_ids(real_server):
    client = real_server.openai()
    assert [model.id for model in client.models.list()] == [REAL_MODEL]
    request = {"model": REAL_MODEL, "temperature": 0, "max_tokens": 3, "logprobs": 1}
    choice = client.completions.create(prompt="Monday, Tuesday, Wednesday,", **request).choices[0]
    assert (choice.text, choice.finish_reason) == (" Thursday, Friday", "length")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" Thursday", ",", " Friday"], [0, 9, 10])
    assert choice.logprobs.top_logprobs[0] == {" Thursday": choice.logprobs.token_logprobs[0]}

    prompt = random.choices(range(300, 30000), k=100)
    cold, warm = (
        client.completions.create(prompt=p, extra_body={"return_route": True}, **request) for p in (prompt, [prompt])
    )
    assert cold.choices == warm.choices
    assert (cold.route["transferred_blocks"], warm.usage.prompt_tokens_details.cached_tokens) == (6, 96)


def test_other_spellings_of_a_chat_give_the_same_answer(tiny_server, tiny_model):
    def answer(messages, **more):
        body = {"model": tiny_model, "messages": messages, "seed": 1, "max_tokens": 9} | more
        return json.load(post(tiny_server, "/v1/chat/completions", body).getresponse())["choices"]

    plain = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": ""}, *HELLO]
    spelled = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None},
        *HELLO,
    ]
    assert answer(spelled, top_p=None, stream=None, stop=None, n=1, user="u", store=False, metadata={}) == answer(plain)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("top_k", {"top_k": 0.01}),
        ("seed", {"seed": 2**64}),
        ("temperature", {"temperature": float("nan")}),
        ("temperature", {"temperature": -1}),
        ("max_tokens", {"max_tokens": -1}),
        ("logprobs", {"logprobs": 21}),
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": None}),
        ("prompt", {"prompt": [10**6]}),
        ("prompt[1]", {"prompt": [5, -1]}),
        ("suffix", {"suffix": "!"}),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(tiny_server, stream, param, fields):
    response = post(tiny_server, "/v1/completions", {"prompt": "Hi", "stream": stream} | fields).getresponse()
    error = json.load(response)["error"]
    assert (response.status, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(param)


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, b""),
        (400, b"[]"),
        (400, b'{"prompt": "\\ud800"}'),
        (400, b'{"prompt": "\xff"}'),
        (400, b"[" * 10**5),
        (413, b" " * (17 << 20)),
    ],
    ids=["empty", "array", "lone surrogate", "not UTF-8", "deep", "huge"],
)
def test_a_bad_body_is_refused_in_openais_form(tiny_server, status, body):
    response = post(tiny_server, "/v1/completions", body).getresponse()
    assert response.status == status and set(json.load(response)["error"]) == {"message", "type", "param", "code"}


def test_the_sdk_recognises_refusals(tiny_server, tiny_model):
    client = tiny_server.openai()
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        client.completions.create(model="other", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 1024") as refusal:
        client.completions.create(model=tiny_model, prompt=[5] * 1020)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="system must come first"):
        client.chat.completions.create(model=tiny_model, messages=[*HELLO, {"role": "system", "content": ""}])
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\].type"):
        image = {"type": "image_url", "image_url": {"url": "data:,"}}
        client.chat.completions.create(model=tiny_model, messages=[{"role": "user", "content": [image]}])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("role", "prompt_tokens"), [("prefill", 8000), ("decode", 10)])
def test_work_stops_when_the_client_leaves(real_server, stream, role, prompt_tokens):
    prompt = random.choices(range(300, 30000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": 8100 - prompt_tokens, "ignore_eos": True, "stream": stream}
    connection = post(real_server, "/v1/completions", body)
    wait_until(lambda: load_of(role, real_server.worker_address(role)).held_blocks, "the work to start")
    connection.close()
    for each in ("prefill", "decode"):
        wait_until_idle(each, real_server.worker_address(each), patience_s=10)
