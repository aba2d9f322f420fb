"""Reads flags from the BATON_* variables and from a --config file, both of which several commands may share."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from baton.cli import vllm_flags, vllm_renames
from baton.cli.commands import COMMANDS, CONFIG_FLAG, Command
from baton.cli.errors import UsageError
from baton.cli.raw_flag import RawFlag
from baton.cli.suggestions import suggestion
from baton.flags.declare import VARIABLE_PREFIX, variable_name
from baton.flags.values import FILE

KEY_FLAGS = ("api-key", "admin-key", "keys-file")

# A variable holds a list's items between commas or spaces. An item may be a flat JSON object, unless it is a secret.
_WORD = re.compile(r"[^,\s]+")
_OBJECT_OR_WORD = re.compile(r'\{(?:"(?:\\.|[^"\\])*"|[^"}])*\}|[^,\s]+')
_BATON_FLAGS = {name for command in COMMANDS.values() for name in command.flags}
_SERVICE_FLAGS = {name for service in ("serve", "router", "gateway", "decode") for name in COMMANDS[service].flags}
_KNOWN_FLAGS = {CONFIG_FLAG.name, *_BATON_FLAGS, *vllm_flags.NAMES, *vllm_renames.NAMES}
# For a Service named "baton" or "baton-x", Kubernetes sets these, and BATON_PORT=tcp://10.0.0.1:8000.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)=.*|\w+_PORT=(tcp|udp|sctp)://.*")


def from_environment(
    command: Command, environment: Mapping[str, str], warn: Callable[[str], None]
) -> Iterator[tuple[str, Iterator[RawFlag]]]:
    """Yields each variable's name, with the flags that it stands for."""
    for variable, padded in environment.items():
        text = padded.strip()
        if not variable.startswith(VARIABLE_PREFIX) or not text or _SERVICE_LINK.fullmatch(f"{variable}={text}"):
            continue
        name = variable.removeprefix(VARIABLE_PREFIX).lower().replace("_", "-")
        if name in _KNOWN_FLAGS:
            yield variable, _meant_for(command, RawFlag(name, _split_variable(command, name, text)))
            continue
        advice = suggestion(command, name, _as_variable)
        if command.runs_a_service:  # a mistyped key or limit must not leave a server open
            raise UsageError(f"{variable} stands for no flag{advice or '; unset it, or give it another prefix'}")
        if advice:
            warn(f"{variable} has no effect{advice}")


def from_file(command: Command, path: str) -> Iterator[RawFlag]:
    typed, written = _load_yaml(path)
    for key, value in typed.items():
        name = str(key).lstrip("-").replace("_", "-")
        text = written.get(key, str(value))
        if name.startswith("no-") and isinstance(value, bool):
            name = name.removeprefix("no-")
            text = str(not value)
        is_unusable = not text or value is None or isinstance(value, dict)
        if is_unusable and name in KEY_FLAGS and "keys-file" in command.flags:
            raise UsageError(f"{name} has no value that can be used; fill it in, or remove it")
        if value is None or value == []:
            continue
        if isinstance(value, dict):
            words = [json.dumps(value, default=str)]
        else:
            items = text if isinstance(text, list) else [text]
            words = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
        yield from _meant_for(command, RawFlag(name, words))


def _load_yaml(path: str) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Returns the file's mapping twice: with typed scalars, and with scalars as written, so that 1.10 is not 1.1."""
    import yaml

    from baton.rpc.keys_file import describe_yaml_error

    try:
        content = FILE.parse(path).read_bytes()
        typed = yaml.safe_load(content) or {}
        written = yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"is not YAML: {describe_yaml_error(error)}") from None
    if not isinstance(typed, dict):
        raise UsageError("must map flags to values, such as `port: 8000`")
    return typed, written


def _split_variable(command: Command, name: str, text: str) -> list[str]:
    flag = command.flags.get(name)
    if not (flag and flag.type.variadic):
        return [text]
    return (_WORD if flag.secret else _OBJECT_OR_WORD).findall(text)


def _as_variable(name: str) -> str:
    if name.startswith("no-"):
        return f"{variable_name(name.removeprefix('no-'))}=false"
    return variable_name(name)


def _meant_for(command: Command, raw: RawFlag) -> Iterator[RawFlag]:
    for renamed in vllm_renames.renamed(raw):
        if not _belongs_to_another_command(command, renamed.name):
            yield renamed


def _belongs_to_another_command(command: Command, name: str) -> bool:
    if name in command.flags:
        return False
    if name in vllm_flags.NAMES and name not in _SERVICE_FLAGS:
        return not command.runs_a_service
    return name in _BATON_FLAGS
