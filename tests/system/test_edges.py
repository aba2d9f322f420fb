"""Requests at the edges, of kinds that have broken other servers. Each goes over gRPC and over REST."""

import pytest

from baton.v1 import inference_pb2 as pb
from tests.checkpoints import fresh_prompt
from tests.system.rest import CHAT, COMPLETIONS, deltas

EOS = 2
REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


def every_way(client, rest, prompt, structured=None, **options):
    """The same request whole and streamed, over both APIs. Returns the first answer, once the others agree with it."""
    options = {"seed": 1, "max_tokens": 16} | options
    response = client.generate(prompt, **options, **structured or {})
    pieces = [choice for piece in client.stream(prompt, **options, **structured or {}) for choice in piece.choices]
    body = {"prompt": prompt, "structured_outputs": structured, "stream_options": {"include_usage": True}} | options
    whole, chunks = rest.whole(COMPLETIONS, body), rest.stream(COMPLETIONS, body)
    assert [choice["index"] for choice in whole["choices"]] == [choice.index for choice in response.choices]
    for choice, translated in zip(response.choices, whole["choices"], strict=True):
        own, own_chunks = [piece for piece in pieces if piece.index == choice.index], deltas(chunks, choice.index)
        assert (
            "".join(piece.text for piece in own)
            == "".join(c["text"] for c in own_chunks)
            == translated["text"]
            == choice.text
        )
        assert [piece.finish_reason for piece in own] == [0] * (len(own) - 1) + [choice.finish_reason]
        assert [c["finish_reason"] for c in own_chunks] == [None] * (len(own_chunks) - 1) + [
            translated["finish_reason"]
        ]
        assert REASONS[translated["finish_reason"]] == choice.finish_reason
    for usage in (whole["usage"], chunks[-1]["usage"]):
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
            response.usage.prompt_tokens,
            response.usage.completion_tokens,
        )
    return response


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("day, Fri", " Thurs"),
        ("urs", " Th"),
        (["Friday!", "Sat"], " Thursday, Friday, "),
        ("Saturday night", " Thursday, Friday, Saturday"),
    ],
)
def test_stop_strings_across_and_within_tokens(real, real_rest, stop, text):
    response = every_way(real, real_rest, "Monday, Tuesday, Wednesday,", temperature=0, max_tokens=5, stop=stop)
    assert response.choices[0].text == text


def test_characters_that_span_tokens(tiny, tiny_rest):
    text = "你好🙂👍🏽"
    choice = every_way(tiny, tiny_rest, "a", {"choice": [text]}, logprobs=0, max_tokens=30).choices[0]
    assert choice.text == text and b"".join(entry.chosen.token for entry in choice.logprobs) == text.encode() + b"</s>"
    chunks = tiny_rest.stream(CHAT, {"messages": [{"role": "user"}], "guided_choice": [text], "logprobs": True})
    entries = [entry for piece in deltas(chunks) for entry in piece["logprobs"]["content"]]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).startswith(text.encode())
    assert entries[0]["token"] == "bytes:\\xe4"


@pytest.mark.parametrize(
    ("options", "reason"), [({"logit_bias": {EOS: 100}}, "stop"), ({"max_tokens": 1, "ignore_eos": True}, "length")]
)
def test_a_split_request_that_ends_at_its_first_token(tiny, tiny_rest, options, reason):
    response = every_way(tiny, tiny_rest, fresh_prompt(50), **options)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (1, REASONS[reason])
    assert response.routes[0].transferred_blocks == 3


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 1023])
def test_prompts_around_a_blocks_size_cold_and_wholly_cached(tiny, tiny_rest, length):
    response = every_way(tiny, tiny_rest, fresh_prompt(length), max_tokens=min(16, 1024 - length))
    assert response.routes[0].transferred_blocks == (length - 1) // 16


def test_four_choices_share_one_transfer(tiny, tiny_rest):
    response = every_way(tiny, tiny_rest, fresh_prompt(100), n=4, ignore_eos=True)
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in response.choices}) == 4
    assert (response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.cached_tokens) == (
        100,
        64,
        0,
    )
    assert (response.routes[0].transferred_blocks, response.routes[0].computed_tokens) == (6, 4 * 4)


def test_a_list_of_prompts_gives_what_each_gives_alone(tiny, tiny_rest):
    prompts = [f"Section {number}" for number in range(100)]
    choices = every_way(tiny, tiny_rest, prompts, n=3, max_tokens=2).choices
    alone = [choice for prompt in prompts for choice in tiny.generate(prompt, n=3, max_tokens=2, seed=1).choices]
    assert [choice.token_ids for choice in choices] == [choice.token_ids for choice in alone]


def test_many_choices_of_a_long_prompt_and_schema_fit_the_workers_stream(tiny):
    schema = {"const": "a", "description": "x" * 900_000}
    assert {choice.text for choice in tiny.generate(fresh_prompt(900), n=64, json_schema=schema).choices} == {'"a"'}


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_with_logprobs_cold_and_warm(tiny, tiny_rest, max_tokens):
    prompts = [fresh_prompt(length) for length in (1, 40, 1024 - max_tokens)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "n": 2, "seed": 0}
    cold, warm, chunks = (
        tiny_rest.whole(COMPLETIONS, body),
        tiny_rest.whole(COMPLETIONS, body),
        tiny_rest.stream(COMPLETIONS, body),
    )
    echoes = tiny.generate(prompts, prompt_logprobs=1, max_tokens=max_tokens).prompts
    assert cold["choices"] == warm["choices"] == [deltas(chunks, index)[0] for index in range(6)]
    assert cold["usage"]["completion_tokens"] == 6 * max_tokens
    for choice in cold["choices"]:
        prompt, logprobs = prompts[choice["index"] // 2], choice["logprobs"]["token_logprobs"]
        assert len(logprobs) == len(prompt) + max_tokens and choice["text"].startswith(tiny.detokenize(prompt))
        assert logprobs[: len(prompt)] == [
            None,
            *(entry.chosen.logprob for entry in echoes[choice["index"] // 2].logprobs[1:]),
        ]


def test_logprobs_are_raw_whatever_the_filters(tiny):
    settings = [{"temperature": 0}, {"top_k": 1}, {"temperature": 1e-3}]
    raw, *others = (
        tiny.generate("Work", max_tokens=4, logprobs=3, **sampling).choices[0].logprobs for sampling in settings
    )
    assert others == [raw, raw] and all(-9999 <= top.logprob < 0 for entry in raw for top in entry.top)


def test_ids_that_only_pad_the_embedding_table_are_never_sampled(tiny, tiny_rest):
    choice = every_way(tiny, tiny_rest, "a", logit_bias=dict.fromkeys(range(400, 421), 100), ignore_eos=True).choices[0]
    assert max(choice.token_ids) < 400


def test_an_edit_in_a_cached_conversation_reuses_only_the_blocks_before_it(tiny, tiny_rest):
    turns = [{"role": "user", "content": tiny.detokenize(fresh_prompt(60))} for _ in range(3)]
    before = tiny.generate(turns, max_tokens=1, echo=True).prompts[0].token_ids
    turns[1] = {"role": "user", "content": "Edited. " + turns[1]["content"]}
    same = next(at for at, pair in enumerate(zip(before, tiny.tokenize(turns), strict=False)) if pair[0] != pair[1])
    usage = tiny_rest.whole(CHAT, {"messages": turns, "max_tokens": 1})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == same // 16 * 16 > 0
