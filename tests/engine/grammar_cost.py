"""Prints the processor time that a grammar takes: python -m tests.engine.grammar_cost qwen3"""

import json
import sys
import time
from dataclasses import replace

from baton.router.text.tools import read_tools
from baton.v1 import inference_pb2 as pb
from tests.engine.languages import language
from tests.router.answers import syntax_for

STRING = {"type": "string"}
PERSON = {
    "name": (STRING, "Jane Doe"),
    "age": ({"type": "integer", "minimum": 0}, 33),
    "email": (STRING | {"format": "email"}, "jane.doe@example.org"),
    "born": (STRING | {"format": "date"}, "1990-02-03"),
    "role": ({"enum": ["admin", "user"]}, "user"),
    "bio": (STRING | {"maxLength": 200}, "She keeps bees, and writes about them when the winter comes."),
    "score": ({"type": "number", "minimum": 0, "maximum": 1}, 0.75),
    "tags": ({"type": "array", "items": STRING}, ["one", "two words"]),
}
REPEATS = 10


def cases(tokens):
    schema = {"type": "object", "properties": {name: schema for name, (schema, _) in PERSON.items()}}
    text = json.dumps({name: value for name, (_, value) in PERSON.items()})
    yield "json_object", tokens.grammar(json_object=True), text
    yield "8 properties", tokens.grammar(schema=schema), text
    for count in (20, 128):
        tools = [pb.Tool(name=f"f{index}", parameters=json.dumps(schema)) for index in range(count)]
        toolset = read_tools(pb.Chat(tools=tools, tool_choice=pb.TOOL_CHOICE_REQUIRED))
        syntax = replace(syntax_for("hermes"), tools=toolset)
        yield f"{count} such tools", tokens.grammar(syntax), syntax.tool_format.write([("f1", text)])
    letters = {"pattern": r"^[\p{L}\p{P} ]+$", "maxLength": 200}
    yield "a pattern and a length", tokens.grammar(schema=letters), json.dumps(PERSON["bio"][1])


def main():
    tokens = language(sys.argv[1])
    for name, grammar, text in cases(tokens):
        tokens.start(grammar)
        answer, began = tokens.encode(text), time.process_time()
        matchers = [tokens.start(grammar) for _ in range(REPEATS)]
        started = time.process_time()
        assert all(tokens.continues(matcher, answer) for matcher in matchers)
        start_ms = (started - began) / REPEATS * 1000
        token_ms = (time.process_time() - started) / REPEATS / (len(answer) + 1) * 1000
        print(f"{name}: {start_ms:.1f} ms to start a sequence, {token_ms:.2f} ms a token")


if __name__ == "__main__":
    main()
