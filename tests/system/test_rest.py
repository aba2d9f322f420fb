import importlib.metadata
import itertools
import random

import jsonschema

from tests.checkpoints import REAL_MODEL, tiny_tokenizer
from tests.system.rest import CHAT, COMPLETIONS, RESPONSES

HELLO = [{"role": "user", "content": "Say hello in Chinese, with an emoji."}]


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
    assert (cold.routes[0]["transferred_blocks"], warm.usage.prompt_tokens_details.cached_tokens) == (6, 96)


def test_other_spellings_of_a_chat_give_the_same_answer(tiny_rest, tiny_model):
    def answer(messages, **more):
        body = {"model": tiny_model, "messages": messages, "seed": 1, "max_tokens": 9} | more
        return tiny_rest.whole(CHAT, body)["choices"]

    plain = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": ""}, *HELLO]
    spelled = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None},
        *HELLO,
    ]
    assert answer(
        spelled,
        top_p=None,
        stream=None,
        stop=None,
        n=1,
        user="u",
        store=False,
        metadata={},
        service_tier="auto",
        tools=None,
        tool_choice=None,
    ) == answer(plain)


def test_values_are_read_as_loosely_as_vllm_reads_them(tiny_rest):
    plain = {"messages": HELLO, "seed": 1, "max_tokens": 4, "temperature": 0.5, "logprobs": True}
    loose = {"messages": [{"role": "user", "content": [HELLO[0]["content"]]}], "max_tokens": 4.0, "temperature": "0.5"}
    assert tiny_rest.whole(CHAT, plain | loose | {"logprobs": 1})["choices"] == tiny_rest.whole(CHAT, plain)["choices"]


def test_offsets_pass_over_tokens_that_the_text_lacks(tiny_rest):
    body = {"prompt": "the work", "echo": True, "logprobs": 0, "max_tokens": 2, "guided_regex": "[a-z]{40}"}
    (choice,) = tiny_rest.whole(COMPLETIONS, body)["choices"]
    offsets, tokens = choice["logprobs"]["text_offset"], choice["logprobs"]["tokens"]
    assert [choice["text"][start:end] for start, end in itertools.pairwise([*offsets, None])] == ["", *tokens[1:]]


def test_vllms_own_fields(tiny_rest, tiny):
    extras = {"prompt_logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True, "return_route": True}
    answer = tiny_rest.whole(CHAT, {"messages": HELLO, "max_tokens": 2, "logprobs": True} | extras)
    expected = tiny.generate(HELLO, max_tokens=2, prompt_logprobs=1, seed=answer["seed"])
    (echo,), (choice,) = expected.prompts, answer["choices"]
    assert (answer["prompt_token_ids"], choice["token_ids"]) == (echo.token_ids, expected.choices[0].token_ids)
    assert choice["logprobs"]["content"][0]["token"] == f"token_id:{choice['token_ids'][0]}"
    first, second, *_ = answer["prompt_logprobs"]
    assert first is None and second[str(echo.token_ids[1])]["logprob"] == echo.logprobs[1].chosen.logprob
    assert second[str(echo.logprobs[1].top[0].token_id)]["rank"] == 1


def test_responses_gives_the_chats_answer(tiny_rest):
    system = {"role": "system", "content": "Be brief."}
    chat = tiny_rest.whole(CHAT, {"messages": [system, *HELLO], "seed": 1, "max_tokens": 9, "logprobs": True})
    body = {"instructions": "Be brief.", "input": HELLO[0]["content"], "seed": 1, "max_output_tokens": 9}
    body["include"] = ["message.output_text.logprobs"]
    for response in (tiny_rest.whole(RESPONSES, body), tiny_rest.stream(RESPONSES, body)[-1]["response"]):
        (part,), (choice,) = response["output"][0]["content"], chat["choices"]
        assert (part["text"], part["logprobs"]) == (choice["message"]["content"], choice["logprobs"]["content"])
        assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", chat["usage"]["total_tokens"])


def test_the_tokenizer_and_information_routes(tiny_rest, tiny_model):
    tokenizer = tiny_tokenizer()
    text = tiny_rest.whole("/tokenize", {"prompt": "Hi 你", "return_token_strs": True})
    assert (text["tokens"], text["max_model_len"]) == (tokenizer.encode("Hi 你"), 1024)
    assert text["token_strs"] == tokenizer.convert_ids_to_tokens(text["tokens"])
    assert tiny_rest.whole("/detokenize", {"tokens": text["tokens"]}) == {"prompt": "<s>Hi 你"}
    prompt_tokens = len(tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"])
    assert tiny_rest.whole("/tokenize", {"messages": HELLO})["count"] == prompt_tokens
    assert tiny_rest.whole(CHAT, {"messages": HELLO, "max_tokens": 1})["usage"]["prompt_tokens"] == prompt_tokens

    (model,) = tiny_rest.whole("/v1/models")["data"]
    assert model["max_model_len"] == 1024 and tiny_rest.whole(f"/v1/models/{tiny_model}") == model
    assert tiny_rest.whole("/version") == {"version": importlib.metadata.version("baton-llm")}
    described = tiny_rest.whole("/openapi.json")
    body = described["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate({"messages": HELLO}, body | {"components": described["components"]})
    assert "tool_choice" in described["components"]["schemas"]["ChatBody"]["properties"]
    assert tiny_rest.send("/docs").getresponse().status == 200
