"""How a flag and a command are declared."""

import argparse
from dataclasses import dataclass
from typing import Any

from baton.cli import values


class UsageError(Exception):
    """A command was given wrongly."""


@dataclass(frozen=True)
class Given:
    """A flag as some source has it, before anything is checked."""

    name: str  # with dashes between its words, and none in front
    values: list[str]


class Flag:
    """`options` are argparse's."""

    def __init__(self, name: str, summary: str, default: Any = None, *, also: str = "", **options: Any) -> None:
        self.name = name
        self.spellings = [*also.split(), f"--{name}"]
        self.default = default
        self.is_switch = isinstance(default, bool)
        unsaid = default is False or default in (None, [], {})
        shown = "" if unsaid else f" (default: {'on' if default is True else default})"
        self.options = {"help": summary + shown, **options}

    def add_to(self, group: argparse._ActionsContainer) -> None:
        """Every switch has a --no- form, which the help shows only where the switch is on by default."""
        field = self.name.replace("-", "_")
        if self.default is False:
            group.add_argument(*self.spellings, dest=field, action="store_true", **self.options)
            group.add_argument(f"--no-{self.name}", dest=field, action="store_false", help=argparse.SUPPRESS)
        elif self.default is True:
            group.add_argument(*self.spellings, dest=field, action=argparse.BooleanOptionalAction, **self.options)
        else:
            group.add_argument(*self.spellings, dest=field, **self.options)


@dataclass(frozen=True)
class Command:
    summary: str
    groups: dict[str, list[Flag]]
    required: tuple[str, ...] = ("model",)

    @property
    def runs_a_service(self) -> bool:
        return bool(self.flags.keys() & {"model", "host"})

    @property
    def flags(self) -> dict[str, Flag]:
        return {flag.name: flag for group in self.groups.values() for flag in group}


class Merge(argparse.Action):
    def __call__(self, _parser: Any, namespace: argparse.Namespace, value: Any, _option: Any = None) -> None:
        setattr(namespace, self.dest, values.merged(getattr(namespace, self.dest, {}), value))


def number(name: str, summary: str, default: int | None, least: int, most: int, also: str = "") -> Flag:
    return Flag(name, summary, default, also=also, type=values.whole_number(least, most), metavar="N")


def seconds(name: str, summary: str, default: float | None, least: float = 0) -> Flag:
    return Flag(name, summary, default, type=values.seconds(least), metavar="SECONDS")


def milliseconds(name: str, summary: str, default: float | None = None) -> Flag:
    return Flag(name, summary, default, type=values.positive, metavar="MS")


def json_flag(name: str, summary: str, also: str = "") -> Flag:
    return Flag(name, summary, {}, also=also, type=values.json_object, action=Merge, metavar="JSON")


def file_flag(name: str, summary: str, also: str = "") -> Flag:
    return Flag(name, summary, also=also, type=values.path, metavar="FILE")


def keys_flag(name: str, summary: str) -> Flag:
    return Flag(name, summary, [], type=values.key, nargs="+", action="extend", metavar="KEY")
