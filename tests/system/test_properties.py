"""Random requests, with every feature, on real processes."""

import asyncio
import json
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import jsonschema
import pytest

from baton.client import AsyncClient, Client, Code, RequestError, Whole, build_request
from baton.v1 import inference_pb2 as pb
from tests.checkpoints import TINY_TOKENS, fresh_prompt
from tests.router.answers import WEATHER
from tests.system.forked import Forked
from tests.system.processes import load_of, wait_until_idle

BLOCK_BYTES = 3 * 2 * 2 * 16 * 22 * 2
TOOLS = [{"name": "weather", "parameters": WEATHER}, {"name": "now"}]
SCHEMA = WEATHER | {"additionalProperties": False}


def random_request(rng, edges=False):
    """With `edges`, values lie at the ends of what is allowed, or just past them."""

    def tokens():
        return rng.choices(range(TINY_TOKENS), k=rng.choice([1, 15, 16, 17, 70]))

    usual = {
        "temperature": [0, 0.7],
        "top_k": [5],
        "top_p": [0.8],
        "min_p": [0.05],
        "presence_penalty": [1.0],
        "frequency_penalty": [-0.3],
        "repetition_penalty": [1.3],
        "logit_bias": [{2: 3.0, 50: 5.0}],
        "min_tokens": [4],
        "stop": [["e", "tion"], ["\ufffd\ufffd", " th"]],
        "stop_token_ids": [list(range(60, 70))],
        "include_stop_str_in_output": [True],
        "skip_special_tokens": [False],
        "ignore_eos": [True],
        "logprobs": [0, 3],
        "prompt_logprobs": [1],
        "n": [3],
        "priority": [-1, 1],
        "cache_salt": ["salt"],
        "truncate_prompt_tokens": [33],
    }
    extreme = {
        "temperature": [1e-300, 1e-6, 1e6, math.inf],
        "top_k": [1, 2**31 - 1, -1],
        "top_p": [1e-300, 1 - 1e-16],
        "min_p": [1, 1e-300],
        "presence_penalty": [-2, 2],
        "repetition_penalty": [0.01, 100, 1e-300],
        "logit_bias": [dict.fromkeys(range(421), -100), {420: 100}, {421: 1}, {5: math.nan}],
        "stop_token_ids": [list(range(421)), [2**32 - 1]],
        "min_tokens": [40, 2**32 - 1],
        "max_tokens": [0, 1, 40],
        "logprobs": [20],
        "prompt_logprobs": [20],
        "priority": [-(2**31), 2**31 - 1],
        "truncate_prompt_tokens": [1, -1, 2**31 - 1, -(2**31)],
        "seed": [-(2**63)],
        "n": [16],
    }
    pool = usual | extreme if edges else usual
    options = {name: rng.choice(values) for name, values in pool.items() if rng.random() < 0.2}
    chat = [{"role": "user", "content": "é🙂" * rng.randrange(9)}]
    prompt, more = rng.choice(
        [
            (tokens(), {}),
            ([tokens(), tokens()], {}),
            (tokens(), {"json_schema": SCHEMA}),
            (tokens(), {"regex": "[é🙂你]{3,20}"}),
            (tokens(), {"beam_width": 16 if edges else 3, "max_tokens": 6}),
            (chat, {"tools": TOOLS[1:], "tool_choice": "required"}),
        ]
    )
    return build_request(prompt, **{"seed": rng.randrange(99), "max_tokens": 60} | options | more)


def outcome(call, request):
    try:
        response = call(request)
    except RequestError as error:
        assert error.code is Code.INVALID_ARGUMENT and error.field, error
        return error.message
    return list(response.choices), list(response.prompts), response.usage.completion_tokens


def streamed(client):
    def call(request):
        whole = Whole()
        for piece in client.stream(request):
            whole.add(piece)
        return whole.response()

    return call


def test_streamed_split_and_crowded_equals_whole_colocated_and_alone_even_under_preemption(tiny_model):
    rng = random.Random(0)
    requests = [random_request(rng) for _ in range(150)]
    tight = [
        "--split=always",
        f"--kv-cache-memory-bytes={28 * BLOCK_BYTES}",
        "--max-num-batched-tokens=13",
        "--max-num-seqs=9",
    ]
    with Forked("serve", tiny_model, "--split=never") as alone, Forked("serve", tiny_model, *tight) as crowded:
        generate, stream = alone.client().generate, streamed(crowded.client())
        expected = [outcome(generate, request) for request in requests]
        with ThreadPoolExecutor(24) as threads:
            assert list(threads.map(lambda request: outcome(stream, request), requests)) == expected
        assert load_of("decode", crowded.worker_address("decode")).preemptions > 10
    endings = Counter(
        c.WhichOneof("stopped_by") or c.finish_reason for e in expected if isinstance(e, tuple) for c in e[0]
    )
    assert len(endings) == 5 and endings.total() > 150


def test_no_request_takes_a_worker_down(tiny_server, tiny):
    rng = random.Random(1)
    with ThreadPoolExecutor(16) as threads:
        outcomes = list(
            threads.map(lambda r: outcome(tiny.generate, r), [random_request(rng, edges=True) for _ in range(400)])
        )
    answers = [each for each in outcomes if isinstance(each, tuple)]
    assert 150 < len(answers) < 350
    assert all(token < TINY_TOKENS for choices, _, _ in answers for choice in choices for token in choice.token_ids)
    for role in ("prefill", "decode"):
        wait_until_idle(role, tiny_server.worker_address(role))


def test_a_model_that_knows_nothing_still_closes_its_json(tiny):
    white_space = dict.fromkeys(tiny.tokenize(" \n\t", add_special_tokens=False), 30)
    for choice in tiny.generate("a", json_schema=SCHEMA, n=30, seed=0, logit_bias=white_space).choices:
        assert choice.finish_reason == pb.FINISH_REASON_STOP
        jsonschema.validate(json.loads(choice.text), SCHEMA)


@pytest.mark.parametrize(
    "options", [{"regex": "[a-z ]+é", "min_tokens": 600, "frequency_penalty": 0.1}, {"prompt_logprobs": 20}]
)
def test_a_client_that_stops_reading_stops_the_work_and_then_gets_the_same_answer(tiny_server, tiny, options):
    prompts = [fresh_prompt(900 if "prompt_logprobs" in options else 20) for _ in range(32)]
    request = build_request(prompts, seed=1, logprobs=20, max_tokens=options.get("min_tokens", 20), **options)
    small_window = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with Client(grpc.insecure_channel(tiny_server.address, small_window)) as client:
        pieces, whole, finished = client.stream(request), Whole(), tiny_server.log.count("generated on")
        whole.add(next(pieces))
        wait_until_idle("decode", tiny_server.worker_address("decode"))
        assert tiny_server.log.count("generated on") == finished
        for piece in pieces:
            whole.add(piece)
    assert outcome(lambda _: whole.response(), request) == outcome(tiny.generate, request)


def test_streams_go_on_while_a_huge_prompt_is_tokenized(tiny_server):
    async def race():
        async with AsyncClient(tiny_server.address) as client:
            huge = asyncio.create_task(client.tokenize("Licensed under the terms. " * 300_000))
            answered = 0
            while not huge.done():
                assert [piece async for piece in client.stream("a " * 600, max_tokens=2, truncate_prompt_tokens=5)]
                answered += 1
            assert (await client.detokenize((await huge)[:50])).startswith("<s>Licensed under the terms. Licensed")
            return answered

    assert asyncio.run(race()) > 10


def test_schemas_as_libraries_write_them_can_be_forced_unless_strict(tiny):
    properties = {
        "tags": {"type": "array", "uniqueItems": True, "maxItems": 0},
        "file": {"type": "string", "format": "path", "maxLength": 3},
        "size": {"oneOf": [{"enum": [1, 2]}, {"type": "integer", "minimum": 2, "maximum": 3}]},
    }
    tool = {"type": "function", "name": "f", "parameters": {"properties": properties, "required": [*properties]}}
    (call,) = tiny.generate([{"role": "user"}], tools=[tool], required_tool="f").choices[0].tool_calls
    assert json.loads(call.arguments).keys() == properties.keys()
    assert json.loads(tiny.generate("a", json_schema=properties["file"] | {"minLength": 3}).choices[0].text)


def test_a_grammar_whose_masks_would_stall_the_other_streams_is_stopped(tiny):
    with pytest.raises(RequestError, match=r"constraint\.grammar cannot be enforced"):
        tiny.generate("a", grammar="start: s\ns: s s | /./", min_tokens=1000)
