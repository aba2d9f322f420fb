"""A schema's grammar takes every spelling of what is valid, and nothing that is not. jsonschema is the oracle."""

import calendar
import json
import random
import re
from dataclasses import replace
from fractions import Fraction

import jsonschema
import pytest

from baton.core.errors import RequestError
from baton.router.text.tools import read_tools
from baton.v1 import inference_pb2 as pb
from tests.engine.languages import REAL, allowed_by, language
from tests.engine.random_schemas import random_schema
from tests.router.answers import syntax_for

LAYOUTS = [
    {"separators": (",", ":")},
    {},
    {"indent": 2},
    {"indent": 4},
    {"indent": "\t"},
    {"indent": 0},
    {"indent": 1, "separators": (", ", " : ")},
]


def validate(value, schema):
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(value)


def accepts(schema, text):
    return language().accepts(language().grammar(schema=schema), text)


def escaped(text, case="x"):
    """As a JSON string, with every character as a \\u escape."""
    units = re.findall("....", text.encode("utf-16-be").hex())
    return '"' + "".join(f"\\u{int(unit, 16):04{case}}" for unit in units) + '"'


def call_to(parameters, strict=False):
    """The grammar that forces a call, and what a call is with these arguments."""
    tool = pb.Tool(name="f", parameters=json.dumps(parameters), strict=strict)
    syntax = replace(syntax_for("hermes"), tools=read_tools(pb.Chat(tools=[tool], required_tool="f")))
    return language().grammar(syntax), lambda arguments: syntax.tool_format.write([("f", json.dumps(arguments))])


@pytest.mark.parametrize("name", ["tiny", *REAL])
def test_whatever_json_dumps_writes_for_a_valid_value_is_accepted_token_by_token(name):
    tokens = language(name)
    for seed in range(50):
        schema, value = random_schema(random.Random(f"{name} {seed}"))
        validate(value, schema)
        start = tokens.start(tokens.grammar(schema=schema))
        for text in {json.dumps(value, ensure_ascii=only, **layout) for layout in LAYOUTS for only in (True, False)}:
            if tokens.decode(tokens.encode(text)) != text:  # SmolLM2 has no token for some rare bytes
                assert name == "smollm2" and not text.isascii()
                continue
            assert tokens.continues(start.fork(), text), (seed, schema, text)


def test_whatever_a_model_writes_is_valid():
    for seed in range(100):
        schema, _ = random_schema(rng := random.Random(seed))
        grammar = language().grammar(schema=schema)
        for _ in range(3):
            validate(json.loads(language().walk(grammar, rng)), schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"minLength": 7, "maxLength": 7},
        {"pattern": r"^\p{Lu}\p{Ll}+/.."},
        {"pattern": "é", "maxLength": 7},
        {"enum": ["José/🙂\n", "Jose"]},
        {"const": "José/🙂\n"},
    ],
)
def test_a_character_may_be_written_as_itself_or_by_any_escape(schema):
    schema = schema if "pattern" not in schema else schema | {"pattern": "(?s)" + schema["pattern"]}
    value = "José/🙂\n"
    for text in (escaped(value), escaped(value, "X"), json.dumps(value), r'"José\/🙂\u000A"'):
        assert accepts(schema, text)
        assert accepts({"propertyNames": schema}, f"{{{text}: 1}}")
        assert accepts({"properties": {value: {}}, "additionalProperties": False}, f"{{{text}: 1}}")
        assert language().accepts(language().grammar(json_object=True), f"{{{text}: {text}}}")


@pytest.mark.parametrize("strict", [False, True])
def test_so_may_those_of_a_tools_arguments(strict):
    grammar, call = call_to({"properties": {"name": {"type": "string"}, "città": {"enum": ["Zürich"]}}}, strict)
    assert language().accepts(grammar, call({"name": "José Müller", "città": "Zürich"}))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "string"}, r'"\ud83d"'),
        ({"type": "string"}, r'"\ude42\ud83d"'),
        ({"minLength": 2}, r'"\ud83d\ude42"'),
        ({"pattern": "^[^a]$"}, r'"\u0061"'),
        ({"pattern": "u00"}, r'"\u00e9"'),
        ({"pattern": "^n|n$"}, r'"a\n"'),
        ({"pattern": "a"}, '"a'),
        ({"properties": {"a": {"type": "null"}}}, r'{"a": null, "\u0061": 1}'),
        ({"patternProperties": {"^é": {"type": "null"}}}, r'{"\u00e9": 1}'),
        ({"anyOf": [{"type": "null"}, {"const": {}}], "additionalProperties": True}, '{"a": 1}'),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0"),
        ({"exclusiveMinimum": 0}, "1e-400"),
        ({"exclusiveMaximum": 1}, "0.99999999999999999999"),
    ],
)
def test_no_spelling_lets_an_invalid_value_through(schema, text):
    assert not accepts(schema, text)


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"^\w+$", r"^[\w-.]+$", r"^\S\s?$", r"^[^\d\W]", r"^\p{Lu}\PL", r"\p{Greek}", r"^[[:alpha:]|]+$", "^.$"),
        *(r"(?i)^é[a-k]", r"^(?i:a)b", "(?s)^.$", r"(?x) ^ a \s b # why", r"^[a-z&&[^b]]+$", r"^[]a]$", r"\x{1F642}"),
        *("^a|b$", "(^a|^b)c", "^$", "^(|a)$", "a{2}", r"^(?P<x>a)+?b{1,}$", r"\Aa\z", r'^["\\/]', r"^\u00e9\x61"),
        *("^^a$", "^a$$", "^(^a$|^b$)$", r"^(?:^\d+$)$", "^(^a|b)", "(a$|b)$", "^(^a)|(c$)$"),
    ],
)
def test_a_pattern_means_what_it_means_to_llguidance(pattern):
    texts = ["", "\n", *'abÉéΩ🙂]|"\\/1', "aa", "ab", "Ab", "AB", "ac", "bc", "a b", "a-.", "É1", "ÉK", "éa", "é\u2003"]
    own, verdicts = language().start(language().grammar(schema={"pattern": pattern})), set()
    # Here a name that matches must be refused in every spelling, even if it is plain.
    names = language().start(language().grammar(schema={"patternProperties": {pattern: False}}))
    theirs = language().start(language().grammar(grammar=f"start: %json {json.dumps({'pattern': pattern})}"))
    for text in texts:
        verdicts.add(expected := language().continues(theirs.fork(), json.dumps(text, ensure_ascii=False)))
        for spelled in (json.dumps(text, ensure_ascii=False), json.dumps(text)):
            assert language().continues(own.fork(), spelled) == expected, spelled
        assert language().continues(names.fork(), f"{{{escaped(text)}: 1}}") != expected, text
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "pattern", [r"^(?:(?:^|,)\d)+$", r"^(\d(,|$))+$", "^(a$|b)c$", "^a(^b)?$", "^?a$", "^a$?", "^(^?a)$", "^(^a)*$"]
)
def test_an_anchor_that_need_not_be_at_an_end_is_refused(pattern):
    with pytest.raises(RequestError, match="is not supported"):
        accepts({"pattern": pattern}, '"a"')


def test_a_number_is_taken_just_if_it_is_within_its_bounds():
    rng = random.Random(0)
    numbers = [0, 0.0, 1, 9, 10, 100, 101, 0.1, 0.105, 0.11, 1.5, 99.9, 1e-7, 2e-7, 1.5e-10, 1e16, 1.1e16, 1e100]
    numbers += [-number for number in numbers]
    for _ in range(60):
        low, high = sorted(rng.sample(sorted(set(numbers)), 2))
        bounds = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        schema = dict(rng.sample(bounds, rng.randint(1, 2)))
        oracle = jsonschema.Draft202012Validator(schema)
        start = language().start(language().grammar(schema=schema))
        for text in {json.dumps(number) for number in numbers} | {f"{number:E}" for number in numbers if number}:
            assert language().continues(start.fork(), text) == oracle.is_valid(float(text)), (schema, text)


@pytest.mark.parametrize("step", [0.01, 0.03, 0.25, 0.5, 1.5, 1, 2])
@pytest.mark.parametrize("bounds", [{}, {"exclusiveMinimum": 0, "maximum": 3}, {"minimum": -2, "maximum": 0.4}])
def test_a_multiple_is_taken_just_if_it_is_one(step, bounds):
    """Fractions are the oracle, since jsonschema divides floats."""
    start = language().start(language().grammar(schema={"multipleOf": step} | bounds))
    for number in [*range(-4, 5), *(hundredths / 100 for hundredths in range(-210, 320, 5))]:
        is_multiple = Fraction(repr(number)) % Fraction(repr(step)) == 0
        is_within = jsonschema.Draft202012Validator(bounds).is_valid(number)
        assert language().continues(start.fork(), json.dumps(number)) == (is_multiple and is_within), number


def test_white_space_is_bounded():
    assert accepts({}, "[\n" + " " * 64 + "1\r\n]")
    for gap in ("\n" + " " * 65, "\n\n", "  "):
        assert not accepts({}, f"[{gap}1]")
        assert not accepts({"items": {"multipleOf": 2}}, f"[{gap}2]")


def test_listed_properties_come_in_the_schemas_order():
    schema = {"allOf": [{"properties": {"why": {}}}], "properties": {"answer": {}}}
    assert accepts(schema, '{"why": 1, "answer": 2, "z": 3, "a": 4}')
    assert not accepts(schema, '{"answer": 2, "why": 1}')


@pytest.mark.parametrize(("kind", "time"), [("date", ""), ("date-time", "T12:00:00Z")])
def test_only_days_that_exist(kind, time):
    days = [(year, 2, 29) for year in (1900, 2000, 2021, 2024, 2100, 1996, 4, 400)]
    days += [(2021, month, day) for month in range(1, 13) for day in (28, 29, 30, 31, 32)]
    for year, month, day in days:
        exists = day <= calendar.monthrange(year, month)[1]
        assert accepts({"format": kind}, f'"{year:04}-{month:02}-{day:02}{time}"') == exists
    assert not accepts({"format": kind}, f'"0000-01-01{time}"')


@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [
        ("time", ["23:59:59.5+01:00"], ["24:00:00Z", "12:00:60Z", "12:00:00"]),
        ("duration", ["P1Y2M3DT4H5M6S", "PT1M", "P2W"], ["P", "P1DT", "P1H"]),
        ("hostname", ["a-b.example"], ["-a", "a..b", "a" * 64]),
        ("email", ["a.b@c.example", "a@[10.0.0.1]"], ["a", ".a@b", "a@b-"]),
        ("ipv6", ["::", "1::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8"]),
        ("uri", ["http://[::1]:80/a?b#c", "file:///a", "a:"], ["/a", "http://a b", "a:%z"]),
        ("path", ["anything"], []),
    ],
)
def test_formats(kind, valid, invalid):
    for text in valid + invalid:
        assert accepts({"format": kind}, json.dumps(text)) == (text in valid)
        assert accepts({"format": kind}, escaped(text)) == (text in valid and kind not in ("duration", "hostname"))


@pytest.mark.parametrize("schema", [{"enum": ["a", "b 2"]}, {"pattern": "^[a-f]+$"}, {"pattern": r"^\w{1,3}$"}])
def test_no_escape_can_be_begun_in_a_string_that_holds_only_plain_characters(schema):
    tokens = language()
    within = tokens.start(tokens.grammar(schema=schema), tokens.encode('"'))
    assert not any(b"\\" in tokens.vocabulary.bytes_of(token) for token in allowed_by(within))
    assert accepts(schema, '"a"')
    assert accepts({"anyOf": [{"type": "string"} | schema, {"const": "é"}]}, escaped("é"))


def test_property_names_are_enforced():
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    assert accepts(record, '{"é": 1}') and not accepts(record, '{"é": null}')
    by_color = record | {"propertyNames": {"$ref": "#/$defs/Color"}, "$defs": {"Color": {"enum": ["red", "green"]}}}
    assert accepts(by_color, '{"green": 1, "red": 2}') and accepts(by_color, "{}")
    assert not accepts(by_color, '{"blue": 1}')
    assert not accepts(by_color | {"properties": {"blue": {}}}, '{"blue": 1}')
    assert not accepts(by_color, '{"red": 1, "red": 1, "red": 1}')


@pytest.mark.parametrize("pattern", ["^(?!x)", r"\bx\b", r"(a)\1", "("])
def test_a_pattern_that_cannot_be_enforced_is_passed_over_unless_the_tool_is_strict(pattern):
    named = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    parameters = {"properties": {"a": {"pattern": pattern, "maxLength": 1}, "b": {"pattern": "^b$"}, "c": named}}
    grammar, call = call_to(parameters)
    assert language().accepts(grammar, call({"a": "x", "b": "b", "c": {"y": 1}}))
    assert not language().accepts(grammar, call({"a": "xx"}))
    assert not language().accepts(grammar, call({"b": "x"}))
    with pytest.raises(RequestError, match=r"in tool_0: the pattern .*, at #/properties/[ac], is not supported"):
        language().start(call_to(parameters, strict=True)[0])


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        ({"uniqueItems": True}, "uniqueItems, at #/properties/a, is not supported"),
        ({"propertyNames": {"not": {}}}, "not, at #/properties/a/propertyNames, is not supported"),
        ({"items": {"type": "nope"}}, "type, at #/properties/a/items, must be one or more of"),
        ({"maxLength": "1"}, "maxLength, at #/properties/a, must be a number"),
        ({"minItems": 2**40}, "minItems, at #/properties/a, must be below"),
        ({"minimum": 10**400}, "minimum, at #/properties/a, must be a number that a double can hold"),
        ({"pattern": r"\p{Age:3.0}"}, "at #/properties/a, is not supported"),
        ({"items": 1}, "#/properties/a/items must be a schema"),
        ({"$ref": "#/$defs/none"}, "$ref, at #/properties/a, must be a place within this schema"),
        ({"$ref": "#/properties/a"}, "#/properties/a refers to itself"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 1}]}, "oneOf, at #/properties/a, has options that"),
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "no value can satisfy #/properties/a"),
        ({"$ref": "#"}, "no value can satisfy #/properties/a"),
    ],
)
def test_a_refusal_names_the_place(inner, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        accepts({"type": "object", "properties": {"a": inner}, "required": ["a"]}, "")


def test_a_property_that_no_value_satisfies_cannot_be_begun():
    never = {"type": "integer", "minimum": 1.2, "maximum": 1.8}
    schema = {"type": "object", "properties": {"a": never, "b": {"const": 1}}, "additionalProperties": False}
    rng, grammar = random.Random(0), language().grammar(schema=schema)
    assert {len(json.loads(language().walk(grammar, rng))) for _ in range(20)} == {0, 1}
