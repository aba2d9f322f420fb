"""Makes dataclass fields that are flags. The field `max_num_seqs` is the flag --max-num-seqs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from baton.flags import values
from baton.flags.values import ValueType

T = TypeVar("T")

VARIABLE_PREFIX = "BATON_"
METADATA_KEY = "flag"


@dataclasses.dataclass(frozen=True)
class Flag:
    help: str  # empty for a flag that only Baton itself passes
    type: ValueType[Any]
    default: Any  # dataclasses.MISSING for a required flag
    aliases: tuple[str, ...] = ()  # with their leading dashes
    shown_default: str = ""  # describes a default that is chosen at run time
    secret: bool = False  # keeps the value out of reprs, errors and command lines
    # `schema.flags_of` fills these in, from the field and its class.
    name: str = ""
    heading: str = dataclasses.field(default="", compare=False)

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def is_switch(self) -> bool:
        return self.type is values.SWITCH

    @property
    def spellings(self) -> tuple[str, ...]:
        return (*self.aliases, f"--{self.name}")

    @property
    def default_text(self) -> str:
        """The default as the help shows it. It is empty if the flag is off or unset by default."""
        if self.shown_default:
            return self.shown_default
        if self.is_switch:
            return "on" if self.default else ""
        if self.is_required or self.default in (None, {}):
            return ""
        return ",".join(self.default) if isinstance(self.default, tuple) else str(self.default)


def flag(
    default: T,
    help: str,
    type: ValueType[T],
    *,
    aliases: tuple[str, ...] = (),
    shown_default: str = "",
    secret: bool = False,
) -> T:
    """A type checker verifies that the field's annotation, the default and the parser agree."""
    field: T = _field(Flag(help, type, default, aliases, shown_default, secret))
    return field


def required(help: str, type: ValueType[T], *, aliases: tuple[str, ...] = ()) -> T:
    field: T = _field(Flag(help, type, dataclasses.MISSING, aliases))
    return field


def switch(help: str, *, default: bool = False) -> bool:
    return flag(default, help, values.SWITCH)


def json_flag(help: str, *, aliases: tuple[str, ...] = ()) -> Mapping[str, Any]:
    return flag({}, help, values.JSON_OBJECT, aliases=aliases)


def same_flag(owner: Any, field_name: str) -> Any:
    """Makes a second field that is filled by a flag which the dataclass `owner` declares."""
    fields = {field.name: field for field in dataclasses.fields(owner)}
    return _field(dataclasses.replace(fields[field_name].metadata[METADATA_KEY], heading=owner.HEADING))


def not_a_flag(default: T) -> T:
    """Makes a field that the launcher sets. Any other field without a flag is taken for a mistake."""
    return dataclasses.field(default=default, metadata={METADATA_KEY: None})


def variable_name(flag_name: str) -> str:
    return VARIABLE_PREFIX + flag_name.upper().replace("-", "_")


def _field(declared: Flag) -> Any:
    metadata = {METADATA_KEY: declared}
    if isinstance(declared.default, dict):
        return dataclasses.field(default_factory=declared.default.copy, metadata=metadata)
    return dataclasses.field(default=declared.default, repr=not declared.secret, metadata=metadata)
