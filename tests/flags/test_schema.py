"""A declaration that is wrong fails loudly, and never leaves a setting at its default."""

from dataclasses import dataclass

import pytest

from baton.cli.commands import Command
from baton.flags.declare import flag, not_a_flag, required, same_flag
from baton.flags.schema import build, flags_of, values_of
from baton.flags.values import PORT, text


@dataclass(frozen=True, kw_only=True)
class Inner:
    HEADING = "Inner"

    name: str = required("a name", text("NAME"))
    grpc_port: int = flag(1, "a port", PORT)
    token: str = flag("", "a secret", text("TOKEN"), secret=True)
    derived: int = not_a_flag(7)


@dataclass(frozen=True, kw_only=True)
class Outer:
    HEADING = "Outer"

    grpc_port: int = same_flag(Inner, "grpc_port")
    inner: Inner | None


def test_one_flag_fills_every_field_that_shares_it():
    values = {"name": "a", "grpc-port": 2, "token": "hunter2"}
    settings = build(Outer, values)
    assert settings == Outer(grpc_port=2, inner=Inner(name="a", grpc_port=2, token="hunter2"))
    assert values_of(settings) == values
    assert "hunter2" not in repr(settings)


def test_an_optional_section_is_none_without_its_required_flag():
    assert build(Outer, {"grpc-port": 2}) == Outer(grpc_port=2, inner=None)
    assert flags_of(Inner)["name"].is_required and not flags_of(Outer)["name"].is_required


def test_a_value_for_no_flag_is_an_error():
    with pytest.raises(TypeError, match="has no flag --grpc-prot"):
        build(Outer, {"grpc-prot": 2})


def test_a_field_that_is_not_declared_as_a_flag_is_an_error():
    @dataclass(frozen=True, kw_only=True)
    class Forgetful(Inner):
        timeout: float = 5

    with pytest.raises(TypeError, match=r"Forgetful\.timeout must be a flag"):
        flags_of(Forgetful)


def test_two_declarations_of_one_name_are_an_error():
    @dataclass(frozen=True, kw_only=True)
    class Clashing(Outer):
        grpc_port: int = flag(9, "a port", PORT)

    with pytest.raises(TypeError, match="declares --grpc-port twice"):
        flags_of(Clashing)


def test_a_command_cannot_omit_a_flag_that_does_not_exist():
    with pytest.raises(KeyError, match="grpc-prot"):
        Command("test", "", Outer, without=["grpc-prot"])
