"""Tools, and a short way to parse an answer."""

import json

from baton.router.text.parser import THINK_TAGS, OutputParser, OutputSyntax, Thinking
from baton.router.text.tool_formats import tool_format_for
from baton.router.text.tools import read_tools
from baton.rpc.whole_response import Whole
from baton.v1 import inference_pb2 as pb

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "zip": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "hourly": {"type": "boolean"},
    },
    "required": ["city"],
}
TOOL_FORMATS = ["hermes", "qwen3_coder", "llama3_json", "mistral", "mistral[ARGS]"]


def syntax_for(tool_format, thinking=Thinking.OFF, constrained=False, strict=False, tools=True, tags="think", **chat):
    offered = [
        pb.Tool(name="weather", parameters=json.dumps(WEATHER), strict=strict),
        pb.Tool(name="now", strict=strict),
    ]
    toolset = read_tools(pb.Chat(tools=offered if tools else [], **chat))
    return OutputSyntax(
        thinking,
        THINK_TAGS[tags],
        tool_format_for(tool_format.removesuffix("[ARGS]"), tool_format),
        toolset,
        constrained,
    )


def parse(syntax, pieces, cut=False):
    parser = OutputParser(syntax, b"key", pb.Choice())
    whole = Whole()
    for text in [*pieces, None]:
        parser.piece = pb.Choice()
        if text is None:
            parser.end(cut)
        else:
            parser.feed(text)
        whole.add(pb.GenerateResponse(choices=[parser.piece]))
    return whole.response().choices[0]


def chop(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
