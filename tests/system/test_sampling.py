"""Penalties, stops, prompt logprobs and beams, over gRPC, against transformers."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.v1 import inference_pb2 as pb
from tests.checkpoints import PROSE, REAL_MODEL, fresh_prompt

EOS = 2
STORY = "Once upon a time, there was a time when"


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


def test_repetition_penalty_and_min_tokens(real, oracle, tokenizer):
    prompt, comma = tokenizer.encode(STORY), tokenizer.encode(",")[0]
    settings = {"repetition_penalty": 1.4, "min_new_tokens": 18, "max_new_tokens": 40, "eos_token_id": [EOS, comma, 30]}
    expected = oracle.generate(torch.tensor([prompt]), do_sample=False, **settings)[0, len(prompt) :].tolist()
    options = {"temperature": 0, "max_tokens": 40, "stop_token_ids": [comma, 30], "repetition_penalty": 1.4}
    choice = real.generate(prompt, **options, min_tokens=18).choices[0]
    assert (choice.token_ids, choice.stop_token_id, choice.text) == (
        expected,
        expected[-1],
        tokenizer.decode(expected[:-1]),
    )
    assert len(real.generate(prompt, **options).choices[0].token_ids) < 18
    assert real.generate(prompt, **options | {"repetition_penalty": 1}, min_tokens=18).choices[0].token_ids != expected


def test_presence_frequency_and_bias_follow_openais_formula_and_leave_logprobs_raw(real, oracle, tokenizer):
    prompt, bias = tokenizer.encode("a a a a b b b b a a a a"), {tokenizer.encode(" a")[0]: 2.5, 198: -100}
    options = {"presence_penalty": 1.5, "frequency_penalty": 0.4, "logit_bias": bias}
    choice = real.generate(prompt, temperature=0, max_tokens=60, logprobs=0, ignore_eos=True, **options).choices[0]
    tokens, overruled = list(choice.token_ids), 0
    for at, logits in enumerate(oracle(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]):
        assert choice.logprobs[at].chosen.logprob == pytest.approx(logits.log_softmax(0)[tokens[at]].item(), abs=0.03)
        overruled += logits.argmax() != tokens[at]
        for token, count in Counter(tokens[:at]).items():
            logits[token] -= 1.5 + 0.4 * count
        logits[list(bias)] += torch.tensor(list(bias.values()))
        assert logits.argmax() == tokens[at]
    assert overruled > 3


def test_prompt_logprobs(real, oracle, tokenizer):
    prompt = tokenizer.encode(PROSE)[1000:1300]
    response = real.generate(prompt, max_tokens=0, prompt_logprobs=2)
    (echo,), expected = response.prompts, oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    assert (echo.token_ids, echo.text) == (prompt, tokenizer.decode(prompt))
    assert [entry.chosen.logprob for entry in echo.logprobs[1:]] == pytest.approx(
        expected[range(299), prompt[1:]].tolist(), abs=0.05
    )
    assert [entry.top[0].logprob for entry in echo.logprobs[1:]] == pytest.approx(expected.amax(1).tolist(), abs=0.05)
    assert response.routes[0].reason == pb.ROUTE_REASON_PROMPT_LOGPROBS


def test_a_token_scores_the_same_bits_in_a_prompt_as_when_it_was_generated(tiny):
    prompt = fresh_prompt(40)
    choice = tiny.generate(prompt, max_tokens=300, logprobs=3, ignore_eos=True).choices[0]
    assert (
        tiny.generate([*prompt, *choice.token_ids], prompt_logprobs=3, max_tokens=1).prompts[0].logprobs[40:]
        == choice.logprobs[:]
    )


@pytest.mark.parametrize(("length_penalty", "stop"), [(1, []), (0, [30]), (2, [28, 30])])
def test_beam_search(real, oracle, tokenizer, length_penalty, stop):
    prompt, settings = tokenizer.encode(STORY), {"length_penalty": length_penalty, "eos_token_id": [EOS, *stop]}
    expected = oracle.generate(
        torch.tensor([prompt]), num_beams=4, num_return_sequences=3, max_new_tokens=14, pad_token_id=0, **settings
    )
    response = real.generate(
        prompt, n=3, beam_width=4, max_tokens=14, length_penalty=length_penalty, stop_token_ids=stop, logprobs=1
    )
    for choice, row in zip(response.choices, expected[:, len(prompt) :].tolist(), strict=True):
        assert choice.token_ids == row[: len(choice.token_ids)] and set(row[len(choice.token_ids) :]) <= {0, EOS}
        assert [entry.chosen.token_id for entry in choice.logprobs] == choice.token_ids


def test_a_salt_keeps_cached_blocks_apart_on_both_workers(tiny):
    prompt = fresh_prompt(100)
    cached = [tiny.generate(prompt, max_tokens=1, cache_salt=salt).usage.cached_tokens for salt in ("a", "", "b", "a")]
    assert cached == [0, 0, 0, 96]


def test_truncation_keeps_the_end(tiny):
    prompt = fresh_prompt(2000)
    assert tiny.generate(prompt, truncate_prompt_tokens=5, max_tokens=1, echo=True).prompts[0].token_ids == prompt[-5:]
    assert tiny.generate(prompt, truncate_prompt_tokens=-1, max_tokens=24).usage.prompt_tokens == 1000


def test_special_tokens_and_stops_can_be_kept(tiny):
    forced = {"logit_bias": {1: 100}, "max_tokens": 3}
    assert tiny.generate("a", **forced).choices[0].text == ""
    assert tiny.generate("a", **forced, skip_special_tokens=False).choices[0].text == "<s>" * 3
    kept = tiny.generate("a", **forced, skip_special_tokens=False, stop="><", include_stop_str_in_output=True).choices[
        0
    ]
    assert (kept.text, kept.stop_string, len(kept.token_ids)) == ("<s><", "><", 2)
    assert tiny.generate("a", **forced, skip_special_tokens=False, stop="s", min_tokens=2).choices[0].text == "<s><s><"


def test_a_route_says_why_and_where_the_time_went(real):
    prompt = fresh_prompt(200)
    cold, warm, short = (
        real.generate(p, max_tokens=3, ignore_eos=True).routes[0] for p in (prompt, prompt, prompt[:16])
    )
    assert [r.reason for r in (cold, warm, short)] == [
        pb.ROUTE_REASON_SPLIT,
        pb.ROUTE_REASON_CACHED,
        pb.ROUTE_REASON_SHORT_PROMPT,
    ]
    assert min(getattr(cold.timing, field.name) for field in pb.Timing.DESCRIPTOR.fields) > 0
    assert warm.timing.transfer_ms == 0
