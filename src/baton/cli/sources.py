"""Finds what the command line, the BATON_* variables and a --config file give, as names and unchecked words."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from baton.cli import values, vllm_flags, vllm_renames
from baton.cli.flag import Command, Given, UsageError
from baton.cli.flags import COMMANDS
from baton.cli.suggestions import suggestion

PREFIX = "BATON_"
KEY_FLAGS = ("api-key", "admin-key", "keys-file")

_ITEM = re.compile(r'\{(?:"(?:\\.|[^"\\])*"|[^"}])*\}|[^,\s]+')  # of a variable's list: a flat JSON object, or a word
_WORD = re.compile(r"[^,\s]+")
_OPTIMIZATION_LEVEL = re.compile(r"-O([0-3])")  # the one flag of vLLM's that is joined to its value
_SECRETS = ("api-key", "admin-key", "url-key")
_ANY_FLAG = {name for command in COMMANDS.values() for name in command.flags}
_VLLMS_FLAGS = vllm_flags.NAMES | vllm_renames.NAMES
_ANY_SERVICES_FLAG = {name for role in ("serve", "router", "gateway", "decode") for name in COMMANDS[role].flags}
# For a Service named "baton" or "baton-x", Kubernetes sets these, and BATON_PORT=tcp://10.0.0.1:8000.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)=.*|\w+_PORT=(tcp|udp|sctp)://.*")


def _is_anothers(command: Command, name: str) -> bool:
    """Commands share a file and the variables, so each passes over what is meant for the others."""
    if name in command.flags:
        return False
    if name in vllm_flags.NAMES and name not in _ANY_SERVICES_FLAG:
        return not command.runs_a_service
    return name in _ANY_FLAG


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w.+-]*(=|$)", word))


def _is_switch(command: Command, name: str) -> bool:
    return command.flags[name].is_switch if name in command.flags else name in vllm_flags.SWITCHES


def from_arguments(command: Command, arguments: Sequence[str]) -> Iterator[Given]:
    names = {spelling.lstrip("-"): flag.name for flag in command.flags.values() for spelling in flag.spellings}
    if command.runs_a_service:
        names = vllm_flags.SHORT_NAMES | names
    words, has_model = list(arguments), "model" not in command.flags
    name = ""

    def is_value(word: str) -> bool:
        """A key may begin with a dash, and must not be named in an error as a flag that there is not."""
        unknown = re.split("[=.]", word[1:])[0] not in names and not _OPTIMIZATION_LEVEL.fullmatch(word)
        return not _is_flag(word) or (name in _SECRETS and not word.startswith("--") and unknown)

    while words:
        if not _is_flag(word := words.pop(0)):
            if has_model:
                what = f"the word after --{name}'s value" if name in _SECRETS else repr(word)
                raise UsageError(f"{what} is neither a flag nor a flag's value")
            has_model = True
            yield Given("model", [word])
            continue
        if level := _OPTIMIZATION_LEVEL.fullmatch(word):
            word = f"-O={level[1]}"
        spelled, equals, value = word.lstrip("-").partition("=")
        stem, dot, key = spelled.partition(".")
        name = names.get(stem := stem.replace("_", "-"), stem)
        flag, given = command.flags.get(name), [value] if equals else []
        if name.startswith("no-") and not given and _is_switch(command, name.removeprefix("no-")):
            name, given = name.removeprefix("no-"), ["false"]
        elif not given and _is_switch(command, name):
            given = ["true"]
        elif not given:
            many = "nargs" in flag.options if flag else has_model and name in vllm_flags.LISTS
            while words and is_value(words[0]) and (many or not given):
                given.append(words.pop(0))
        has_model = has_model or name == "model"
        yield from vllm_renames.renamed(Given(name, [_one_key(key, *given[:1])] if dot else given))


def _one_key(key: str, text: str = "true") -> str:
    """vLLM's --flag.key value."""
    value: Any = text
    with contextlib.suppress(ValueError):
        value = json.loads(text)
    for step in reversed(key.split(".")):
        value = {step: value}
    return json.dumps(value)


def from_environment(
    command: Command, environment: Mapping[str, str], warn: Callable[[str], None]
) -> Iterator[tuple[str, Iterator[Given]]]:
    for variable, text in environment.items():
        name, text = variable.removeprefix(PREFIX).lower().replace("_", "-"), text.strip()
        if not variable.startswith(PREFIX) or not text or _SERVICE_LINK.fullmatch(f"{variable}={text}"):
            continue
        if name in _ANY_FLAG or name in _VLLMS_FLAGS or name == "config":
            yield variable, _from_variable(command, name, text)
            continue
        guess = suggestion(command, name, _variable_for)
        if command.runs_a_service:  # a mistyped key or limit must not leave a server open
            raise UsageError(f"{variable} stands for no flag{guess or '; unset it, or give it another prefix'}")
        if guess:
            warn(f"{variable} has no effect{guess}")


def _from_variable(command: Command, name: str, text: str) -> Iterator[Given]:
    flag = command.flags.get(name)
    item = _WORD if name in _SECRETS else _ITEM
    yield from _meant_for(command, Given(name, item.findall(text) if flag and "nargs" in flag.options else [text]))


def _variable_for(name: str) -> str:
    variable = PREFIX + name.removeprefix("no-").upper().replace("-", "_")
    return f"{variable}=false" if name.startswith("no-") else variable


def _meant_for(command: Command, given: Given) -> Iterator[Given]:
    return (each for each in vllm_renames.renamed(given) if not _is_anothers(command, each.name))


def from_file(command: Command, given: str) -> Iterator[Given]:
    import yaml

    from baton.rpc.keys_file import describe_yaml_error

    file = values.path(given)
    try:
        content = file.read_bytes()
        # Scalars are taken as they were written, or a model named 1.10 would become 1.1.
        typed, written = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"is not YAML: {describe_yaml_error(error)}") from None
    if not isinstance(typed or {}, dict):
        raise UsageError("must map flags to values, such as `port: 8000`")
    for key, value in (typed or {}).items():
        name, text = str(key).lstrip("-").replace("_", "-"), written.get(key, str(value))
        if name.startswith("no-") and isinstance(value, bool):
            name, text = name.removeprefix("no-"), str(not value)
        if (
            name in KEY_FLAGS
            and "keys-file" in command.flags
            and (not text or value is None or isinstance(value, dict))
        ):
            raise UsageError(f"{name} has no value that can be used; fill it in, or remove it")
        if value is None or value == []:
            continue
        if isinstance(value, dict):
            words = [json.dumps(value, default=str)]
        else:
            items = text if isinstance(text, list) else [text]
            words = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
        yield from _meant_for(command, Given(name, words))
