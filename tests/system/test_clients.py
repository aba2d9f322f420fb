"""Other people's clients, unmodified, on the real model."""

import json
import os
import shutil
import subprocess
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.checkpoints import REAL_MODEL, ROOT
from tests.system.processes import wait_until_idle

QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]
GREEDY = {"model": REAL_MODEL, "temperature": 0}


class Capital(BaseModel):
    """Reports a country's capital."""

    city: Literal["Rome", "Paris", "Oslo"]
    in_europe: bool


def test_the_sdks_parse_and_tool_helpers(real_server):
    chat = real_server.openai().chat.completions
    assert chat.parse(messages=ASK, response_format=Capital, **GREEDY).choices[0].message.parsed.city == "Paris"
    tools = {"tools": [openai.pydantic_function_tool(Capital)], "tool_choice": "required", "parallel_tool_calls": False}
    with chat.stream(messages=ASK, **tools, **GREEDY) as stream:
        (done,) = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
        message = stream.get_final_completion().choices[0].message
    assert done.parsed_arguments.city == "Paris"
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Recorded."}
    assert chat.create(messages=[*ASK, message, result], max_tokens=5, **GREEDY).choices[0].message.content


def test_the_sdks_responses_helpers(real_server):
    responses = real_server.openai().responses
    assert responses.parse(input=QUESTION, text_format=Capital, **GREEDY).output_parsed.city == "Paris"
    with responses.stream(input=QUESTION, instructions="Be brief.", max_output_tokens=30, **GREEDY) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "Paris" in "".join(pieces) == stream.get_final_response().output_text
    tools = {"tools": [openai.pydantic_function_tool(Capital)], "tool_choice": {"type": "function", "name": "Capital"}}
    assert responses.parse(input=QUESTION, **tools, **GREEDY).output[0].parsed_arguments.city == "Paris"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(real_server, use_responses_api):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        base_url=f"{real_server.url}/v1", api_key="unused", max_tokens=60, use_responses_api=use_responses_api, **GREEDY
    )
    answer = model.invoke(QUESTION)
    assert "Paris" in answer.text == "".join(chunk.text for chunk in model.stream(QUESTION))
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Capital, method=method).invoke(QUESTION).city == "Paris"


def test_llama_index(real_server):
    from llama_index.core.llms import ChatMessage
    from llama_index.core.tools import FunctionTool
    from llama_index.llms.openai_like import OpenAILike

    settings = {"api_base": f"{real_server.url}/v1", "api_key": "unused", "max_tokens": 60, **GREEDY}
    assert OpenAILike(**settings).complete("Monday, Tuesday, Wednesday,").text.startswith(" Thursday")
    model, messages = (
        OpenAILike(is_chat_model=True, is_function_calling_model=True, **settings),
        [ChatMessage(content=QUESTION)],
    )
    assert (
        "Paris" in model.chat(messages).message.content == "".join(piece.delta for piece in model.stream_chat(messages))
    )
    tool = FunctionTool.from_defaults(lambda **_: "", "Capital", Capital.__doc__, fn_schema=Capital)
    answer = model.chat_with_tools([tool], QUESTION, tool_required=True)
    assert model.get_tool_calls_from_response(answer)[0].tool_kwargs["city"] == "Paris"


def output_of(*line, **options):
    return subprocess.run(list(map(str, line)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.interop
def test_grpcurl_through_reflection(real_server):
    request = json.dumps({"chat": {"messages": ASK}, "sampling": {"temperature": 0}, "stopping": {"max_tokens": 20}})
    answer = output_of(
        "grpcurl", "-plaintext", "-d", request, real_server.address, "baton.v1.InferenceService/Generate"
    )
    assert "Paris" in json.loads(answer)["choices"][0]["text"]


@pytest.mark.interop
def test_the_go_example_streams_a_chat_and_cancels_it(real_server, tmp_path):
    """Built against Debian's packages of Go's gRPC library."""
    source = shutil.copytree(ROOT / "examples/go", tmp_path / "src/baton")
    outputs = [
        option
        for plugin in ("go", "go-grpc")
        for option in (f"--{plugin}_out={source}", f"--{plugin}_opt=module=baton")
    ]
    output_of("protoc", "--proto_path=protos", *outputs, "baton/v1/inference.proto", cwd=ROOT)
    environment = os.environ | {
        "GO111MODULE": "off",
        "GOPATH": f"{tmp_path}:/usr/share/gocode",
        "GOCACHE": f"{tmp_path}/cache",
    }
    output_of("go", "build", "-o", "chat", cwd=source, env=environment)
    chat = (source / "chat", "-address", real_server.address)
    assert "Paris" in (answer := output_of(*chat, QUESTION)) and "finished after" in answer
    assert "cancelled after" in output_of(*chat, "-cancel-after=5", "Tell me a long story.")
    wait_until_idle("decode", real_server.worker_address("decode"))
