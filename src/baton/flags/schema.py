"""Converts between a dataclass of settings and its flags.

A field is a flag, or a section: another such dataclass, whose flags join those of the outer one. Each class has a
HEADING, under which the help lists the flags that it declares.
"""

import dataclasses
import inspect
import json
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from baton.flags.declare import METADATA_KEY, Flag

T = TypeVar("T")


def flags_of(settings_class: type) -> dict[str, Flag]:
    """Returns the flags by name, and raises a TypeError if two declarations claim one name."""
    flags: dict[str, Flag] = {}
    for flag in _declared_flags(settings_class):
        if flags.setdefault(flag.name, flag) != flag:
            raise TypeError(f"{settings_class.__name__} declares --{flag.name} twice; make one a same_flag()")
    return flags


def build(settings_class: type[T], values: Mapping[str, Any]) -> T:
    """`values` are parsed, and keyed by flag name. An optional section is None if a flag that it requires is absent."""
    if unknown := values.keys() - flags_of(settings_class).keys():
        raise TypeError(f"{settings_class.__name__} has no flag --{min(unknown)}")
    arguments: dict[str, Any] = {}
    for _, field in _fields(settings_class):
        if METADATA_KEY in field.metadata:
            if field.metadata[METADATA_KEY] and flag_name(field.name) in values:
                arguments[field.name] = values[flag_name(field.name)]
            continue
        section = _section_class(settings_class, field)
        flags = flags_of(section)
        is_optional = section is not field.type
        if is_optional and any(flag.is_required and name not in values for name, flag in flags.items()):
            arguments[field.name] = None
        else:
            arguments[field.name] = build(section, {name: values[name] for name in flags if name in values})
    return settings_class(**arguments)


def values_of(settings: object) -> dict[str, Any]:
    """Returns the value of every flag, by name. It is the inverse of `build`."""
    values = {}
    for _, field in _fields(type(settings)):
        value = getattr(settings, field.name)
        if field.metadata.get(METADATA_KEY):
            values[flag_name(field.name)] = value
        elif METADATA_KEY not in field.metadata and value is not None:
            values.update(values_of(value))
    return values


def format_value(value: object) -> str:
    """Writes a scalar or a JSON object as its flag takes it."""
    return json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)


def flag_name(field_name: str) -> str:
    return field_name.replace("_", "-")


def _declared_flags(settings_class: type) -> Iterator[Flag]:
    for owner, field in _fields(settings_class):
        if METADATA_KEY not in field.metadata:
            section = _section_class(settings_class, field)
            is_optional = section is not field.type
            for flag in _declared_flags(section):
                yield dataclasses.replace(flag, default=None) if is_optional and flag.is_required else flag
        elif declared := field.metadata[METADATA_KEY]:
            yield dataclasses.replace(declared, name=flag_name(field.name), heading=declared.heading or owner.HEADING)


def _fields(settings_class: Any) -> Iterator[tuple[Any, dataclasses.Field[Any]]]:
    """Yields each field with the class that declares it. A class's own fields come before those that it inherits."""
    remaining = {field.name: field for field in dataclasses.fields(settings_class)}
    for owner in settings_class.__mro__:
        for name in inspect.get_annotations(owner):
            if name in remaining:
                yield owner, remaining.pop(name)


def _section_class(settings_class: type, field: dataclasses.Field[Any]) -> type:
    section, *_ = typing.get_args(field.type) or [field.type]  # an optional section is written `Section | None`
    if not (isinstance(section, type) and dataclasses.is_dataclass(section)):
        raise TypeError(f"{settings_class.__name__}.{field.name} must be a flag(), a not_a_flag() or a dataclass")
    return section
