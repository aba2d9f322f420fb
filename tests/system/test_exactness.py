"""The real model, in real processes, gives one answer whatever the topology, crowd, cache, chunks, threads or pool."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.v1 import inference_pb2 as pb
from tests.checkpoints import PROSE, REAL_MODEL
from tests.system.forked import Forked
from tests.system.processes import all_at_once, load_of, request_for, wait_until_idle

BLOCK_BYTES = 30 * 2 * 3 * 16 * 64 * 2


@pytest.fixture(scope="module")
def requests():
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode(PROSE)
    settings = [
        {"temperature": 0},
        {"seed": 1},
        {"seed": 2, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
    ]
    prompts = [tokens[:300], tokens[:200] + tokens[900:910], *(tokens[n * 20 :][:n] for n in (1, 15, 16, 17, 32, 65))]
    return [request_for(prompt, 40, **settings[i % 3]) for i, prompt in enumerate(prompts)]


@pytest.fixture(scope="module")
def expected(requests):
    """Colocated and alone. Messages compare their floats exactly."""
    with Forked("serve", REAL_MODEL, "--prefill-workers=0") as server:
        responses = list(map(server.stub().Generate, requests))
    assert not any(response.routes[0].transferred_blocks for response in responses)
    assert all(len(response.choices[0].logprobs) == 40 for response in responses)
    return choices(responses)


def choices(responses):
    return [response.choices[0] for response in responses]


def test_split_then_cached_alone_then_in_a_crowd(real_server, requests, expected):
    stub = real_server.stub()
    cold = stub.Generate(requests[0])
    assert cold.routes[0].prefill_worker == real_server.worker_address("prefill")
    assert (cold.usage.cached_tokens, cold.routes[0].transferred_blocks, cold.routes[0].computed_tokens) == (0, 18, 12)
    assert cold.choices[0] == expected[0]

    crowd = all_at_once(stub.Generate, requests * 3)
    assert (crowd[0].usage.cached_tokens, crowd[0].routes[0].transferred_blocks) == (288, 0)
    assert choices(crowd) == expected * 3


@pytest.mark.parametrize(
    "flags",
    [
        "--split=always --max-num-batched-tokens=7 --threads=1",
        "--split=always --max-num-batched-tokens=100 --threads=3 --prefill-workers=2 --decode-workers=2",
    ],
)
def test_any_chunk_size_thread_count_and_worker_count(requests, expected, flags):
    with Forked("serve", REAL_MODEL, *flags.split()) as server:
        responses = all_at_once(server.stub().Generate, requests)
    assert choices(responses) == expected
    assert len({response.routes[0].decode_worker for response in responses}) == (2 if "decode-workers" in flags else 1)


def test_a_pool_small_enough_to_force_preemption(requests, expected):
    with Forked("serve", REAL_MODEL, "--split=always", f"--kv-cache-memory-bytes={22 * BLOCK_BYTES}") as server:
        stub = server.stub()
        assert stub.GetModelInfo(pb.GetModelInfoRequest()).max_model_len == 22 * 16
        assert choices(all_at_once(stub.Generate, requests + requests[2:])) == expected + expected[2:]
        assert load_of("decode", server.worker_address("decode")).preemptions > 0
        for role in ("prefill", "decode"):
            wait_until_idle(role, server.worker_address(role))


@pytest.mark.parametrize(
    "question", ["Why is the sky blue?", f"Summarise this: {PROSE[3000:3700]}"], ids=["short", "split"]
)
def test_greedy_text_and_logprobs_match_transformers(real_server, question):
    tokenizer, messages = AutoTokenizer.from_pretrained(REAL_MODEL), [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    oracle = model.generate(
        **inputs, do_sample=False, max_new_tokens=48, output_logits=True, return_dict_in_generate=True
    )
    prompt_tokens = inputs["input_ids"].shape[1]
    tokens = oracle.sequences[0, prompt_tokens:]

    request = pb.GenerateRequest(
        chat={"messages": messages}, sampling={"temperature": 0}, stopping={"max_tokens": 48}, output={"logprobs": 0}
    )
    response = real_server.stub().Generate(request)
    choice = response.choices[0]
    assert response.usage.prompt_tokens == prompt_tokens
    assert (choice.token_ids, choice.text) == (tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True))
    logprobs = torch.cat(oracle.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    assert [entry.chosen.logprob for entry in choice.logprobs] == pytest.approx(logprobs.tolist(), abs=0.02)
