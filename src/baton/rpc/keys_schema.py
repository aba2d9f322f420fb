"""What a keys file may hold, as pydantic models. Every scalar arrives as text, without spaces around it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from baton.core.request import MAX_WEIGHT, MIN_WEIGHT
from baton.rpc.keys import Key, Limits, Rate, Tenant, default_key_name, hash_key

Location = tuple[str | int, ...]  # names and list indices, from the top of the file

_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_COUNT = r"[1-9]\d{0,14}"
_RATE = rf"({_COUNT}) *(?:/|per) *({'|'.join(_UNIT_SECONDS)})"
_NAME_MARKER = "[key]"  # pydantic ends a location with this when a mapping's key is at fault, and not its value


def _matching(pattern: str) -> Any:
    return Field(pattern=re.compile(rf"\A(?:{pattern})\Z", re.IGNORECASE))


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_number(value: object) -> object:
    """Python reads the digits of every script, as the other fields' patterns do. pydantic would read only ASCII's."""
    return float(value) if isinstance(value, str) else value


_Name = Annotated[str, _matching(r"[\w.@+ -]{1,64}")]
_Number = Annotated[float, BeforeValidator(_as_number)]
_Rates = Annotated[list[str], BeforeValidator(_as_list)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class _KeyEntry(_Section):
    sha256: Annotated[str, _matching("[0-9a-f]{64}")]
    name: _Name = ""
    admin: Annotated[str, _matching("true|false|yes|no")] = "false"


class _LimitsEntry(_Section):
    requests: _Rates = Field(default_factory=list)
    tokens: _Rates = Field(default_factory=list)
    concurrency: Annotated[str, _matching(_COUNT)] = "0"


class _TenantEntry(_Section):
    keys: list[_KeyEntry]
    weight: _Number = Field(default=1, ge=MIN_WEIGHT, le=MAX_WEIGHT, allow_inf_nan=False)
    limits: _LimitsEntry = _LimitsEntry()


class _KeysFile(_Section):
    tenants: dict[_Name, _TenantEntry]


# pydantic's own messages name no remedy. These are by location, with * for a tenant's name or a list's index.
_SECTIONS: dict[str, tuple[str, type[_Section]]] = {
    "": ("the file", _KeysFile),
    "tenants.*": ("a tenant", _TenantEntry),
    "tenants.*.keys.*": ("a key", _KeyEntry),
    "tenants.*.limits": ("limits", _LimitsEntry),
}
_NAME_PROBLEM = "a name has 1 to 64 letters, digits, spaces and . _ @ + -"
_RATE_PROBLEM = (
    f"a rate is a whole number above 0 per {', '.join(_UNIT_SECONDS)}, such as 600/minute, or a list of rates"
)
_PROBLEMS = {
    "tenants": "it has no tenants, which must be a mapping; to admit nobody, write `tenants: {}`",
    "tenants.*.keys": "a tenant needs a list of keys, such as `keys: [{sha256: HASH}]` or `keys: []`",
    "tenants.*.keys.*.sha256": (
        "a key needs a sha256 of 64 hexadecimal digits, never the key itself; `baton key` makes both"
    ),
    "tenants.*.keys.*.name": _NAME_PROBLEM,
    "tenants.*.keys.*.admin": "admin must be true or false",
    "tenants.*.weight": f"weight must be a number from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}",
    "tenants.*.limits.requests.*": _RATE_PROBLEM,
    "tenants.*.limits.tokens.*": _RATE_PROBLEM,
    "tenants.*.limits.concurrency": "concurrency must be a whole number above 0",
}


@dataclass
class KeysSchemaError(Exception):
    location: Location
    problem: str  # it quotes nothing from the file
    in_name: bool = False  # whether the location's last name is at fault, and not the value under it


def validate_keys(document: object) -> tuple[dict[str, Tenant], dict[str, Key]]:
    """Returns the tenants by name, and the keys by hash."""
    try:
        file = _KeysFile.model_validate(document)
    except ValidationError as error:
        errors = error.errors()
        # A misspelt field is also reported as a missing one, and the misspelling says more.
        unknown_fields = [each for each in errors if each["type"] == "extra_forbidden"]
        raise _explain((unknown_fields or errors)[0]) from None
    tenants: dict[str, Tenant] = {}
    keys: dict[str, Key] = {}
    for name, entry in file.tenants.items():
        tenant = Tenant(name, entry.weight, _to_limits(entry.limits, ("tenants", name, "limits")))
        tenants[name] = tenant
        for index, key in enumerate(entry.keys):
            location = ("tenants", name, "keys", index)
            digest = key.sha256.lower()
            if digest == hash_key(""):
                raise KeysSchemaError(location, "this is the hash of an empty key")
            if digest in keys:
                raise KeysSchemaError(location, "this key is listed twice")
            keys[digest] = Key(key.name or default_key_name(digest), tenant, key.admin.lower() in ("true", "yes"))
    return tenants, keys


def _to_limits(entry: _LimitsEntry, location: Location) -> Limits:
    requests = _to_rates(entry.requests, (*location, "requests"))
    tokens = _to_rates(entry.tokens, (*location, "tokens"))
    return Limits(requests, tokens, int(entry.concurrency))


def _to_rates(texts: list[str], location: Location) -> tuple[Rate, ...]:
    rates: dict[str, Rate] = {}
    for index, text in enumerate(texts):
        match = re.fullmatch(_RATE, text.lower())
        if not match:
            raise KeysSchemaError((*location, index), _RATE_PROBLEM)
        amount, unit = match.groups()
        if unit in rates:
            raise KeysSchemaError((*location, index), f"there are two rates per {unit}")
        rates[unit] = Rate(int(amount), unit, _UNIT_SECONDS[unit])
    return tuple(rates.values())


def _explain(error: ErrorDetails) -> KeysSchemaError:
    location = error["loc"]
    if error["type"] == "extra_forbidden":
        section, model = _SECTIONS[_pattern_of(location[:-1])]
        problem = f"{section} has no such field; it has {', '.join(model.model_fields)}"
        return KeysSchemaError(location, problem, in_name=True)
    if location[2:] == (_NAME_MARKER,):
        return KeysSchemaError(location[:2], _NAME_PROBLEM, in_name=True)
    pattern = _pattern_of(location)
    if pattern in _SECTIONS:
        section, model = _SECTIONS[pattern]
        return KeysSchemaError(location, f"{section} must be a mapping with {', '.join(model.model_fields)}")
    return KeysSchemaError(location, _PROBLEMS.get(pattern, "this is not valid text"))


def _pattern_of(location: Location) -> str:
    steps = [step if isinstance(step, str) else "*" for step in location]
    if len(steps) > 1:
        steps[1] = "*"  # the tenant's name
    return ".".join(steps)
