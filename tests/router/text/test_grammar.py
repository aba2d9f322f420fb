"""Whatever path a model takes through a grammar, the answer parses and fits its schema."""

import functools
import json
import random
import re

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from baton.engine.grammars import GrammarCompiler
from baton.models.vocabulary import Vocabulary
from baton.router.text.grammar import write_grammar
from baton.router.text.parser import Thinking
from baton.v1 import inference_pb2 as pb
from tests.checkpoints import tiny_tokenizer
from tests.engine import languages
from tests.router.answers import TOOL_FORMATS, WEATHER, parse, syntax_for

EOS = 2
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
MARKERS += ["[THINK]", "[/THINK]"]
VALIDATORS = {"weather": Draft202012Validator(WEATHER), "now": Draft202012Validator({"const": {}})}


@functools.cache
def language(markers):
    tokenizer = tiny_tokenizer()
    if markers != "spelled out":
        tokenizer.add_tokens(MARKERS, special_tokens=markers == "special tokens")
    return tokenizer, Vocabulary(tokenizer), GrammarCompiler(tokenizer, len(tokenizer), frozenset([EOS]))


def walks(constraint, syntax, markers="spelled out", count=12):
    """Yields random answers that the grammar allows, with a bias toward markers, closing marks and white space."""
    tokenizer, vocabulary, grammars = language(markers)
    rng = random.Random(0)
    grammar = write_grammar(pb.Constraint(**constraint), syntax, vocabulary.added)
    favored = [tokenizer.encode(text, add_special_tokens=False) for text in (*MARKERS, *'"]}{ \n', "</s>")]
    for _ in range(count):
        matcher = grammars.start(grammar, ()).result()
        tokens = []
        pending = []  # the rest of the favored text that is being written
        while EOS not in tokens[-1:]:
            is_allowed = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
            pending = pending or list(rng.choice(favored))
            token = pending.pop(0)
            if not is_allowed[token]:
                allowed = is_allowed.nonzero()[0]
                token = int(allowed[rng.randrange(len(allowed))])
                pending = []
            matcher.advance(token)
            tokens.append(token)
            assert len(tokens) < 3000
        yield b"".join(map(vocabulary.bytes_of, tokens[:-1])).decode()


def test_a_schema_with_references_and_its_white_space_bounded():
    schema = {"type": "array", "items": {"$ref": "#/$defs/w"}, "minItems": 1, "maxItems": 3, "$defs": {"w": WEATHER}}
    for text in walks({"json_schema": json.dumps(schema)}, None, count=40):
        Draft202012Validator(schema).validate(json.loads(text))
    tokenizer, vocabulary, grammars = language("spelled out")
    matcher = grammars.start(write_grammar(pb.Constraint(json_object=True), None, vocabulary.added), ()).result()
    with pytest.raises(Exception, match="grammar cannot be enforced"):
        for token in tokenizer.encode("{" + "\n " * 40, add_special_tokens=False):
            matcher.advance(token)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-c]{2}/\d\n?"}, r"[a-c]{2}/\d\n?"),
        ({"regex": ""}, ""),
        ({"choice": {"values": ['a"b', "é🙂\\", "", "a\x7f"]}}, r'a"b|é🙂\\||a\x7f'),
        ({"grammar": 'root ::= "x" [0-9]+ ("," root)?'}, r"x\d+(,x\d+)*"),
        ({"grammar": 'start: "(" start ")" | /[xy]/'}, r"\(*[xy]\)*"),
    ],
)
@pytest.mark.parametrize("thinking", list(Thinking))
def test_other_constraints_apply_once_reasoning_is_over(constraint, pattern, thinking):
    syntax = syntax_for("hermes", thinking, constrained=True, tools=False)
    for text in walks(constraint, syntax):
        assert re.fullmatch(pattern, parse(syntax, [text]).text), text


@pytest.mark.parametrize("markers", ["spelled out", "added tokens", "special tokens"])
@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
@pytest.mark.parametrize("mode", ["required", "named", "strict", "or a format"])
def test_calls_fit_their_schemas(markers, tool_format, mode):
    settings = {
        "required": {"tool_choice": pb.TOOL_CHOICE_REQUIRED},
        "named": {"required_tool": "weather"},
        "strict": {"strict": True},
        "or a format": {"strict": True, "constrained": True},
    }[mode]
    constraint = {"json_schema": '{"type": "array", "maxItems": 2}'} if mode == "or a format" else {}
    names = []
    for thinking in Thinking:
        syntax = syntax_for(tool_format, thinking, tags="mistral" if "mistral" in tool_format else "think", **settings)
        for text in walks(constraint, syntax, markers, 30 if constraint else 12):
            choice = parse(syntax, [text])
            names += [call.name for call in choice.tool_calls]
            for call in choice.tool_calls:
                VALIDATORS[call.name].validate(json.loads(call.arguments))
            if mode in ("required", "named"):
                assert choice.tool_calls and not choice.text, text
            elif constraint and not choice.tool_calls:
                assert len(json.loads(choice.text)) <= 2
    assert set(names) == ({"weather"} if mode == "named" else {"weather", "now"})


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
@pytest.mark.parametrize("choice", [pb.TOOL_CHOICE_AUTO, pb.TOOL_CHOICE_REQUIRED])
def test_only_allowed_tools_are_called(tool_format, choice):
    syntax = syntax_for(tool_format, tool_choice=choice, allowed_tools=["weather"])
    tokens = languages.language()
    grammar = tokens.grammar(syntax)
    assert list(syntax.tools.offered) == ["weather", "now"]
    assert tokens.accepts(grammar, syntax.tool_format.write([("weather", '{"city": "Oslo"}')] * 2))
    assert not tokens.accepts(grammar, syntax.tool_format.write([("now", "{}")]))
    assert tokens.accepts(grammar, "No.") == (choice == pb.TOOL_CHOICE_AUTO)


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_json_content_may_begin_as_a_call_does(tool_format):
    syntax = syntax_for(tool_format, constrained=True)
    tokens = languages.language()
    grammar = tokens.grammar(syntax, json_object=True)
    for text in ('{"a": 1}', '{"name": "Bob"}', syntax.tool_format.write([("now", "{}")])):
        assert tokens.accepts(grammar, text)
