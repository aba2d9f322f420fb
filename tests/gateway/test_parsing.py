import sys

from baton.gateway.parsing import parse_json


def test_the_parser_keeps_none_of_a_bodys_strings():
    [parsed], own = parse_json('["a secret salt"]'), " ".join(["a", "secret", "salt"])
    assert parsed == own
    assert sys.getrefcount(parsed) == sys.getrefcount(own)
