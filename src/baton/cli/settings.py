"""Gathers a command's settings: from its flags, then BATON_* variables, then a --config file, then the defaults."""

import argparse
import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NoReturn, TypeVar

from baton.cli import values, vllm_flags
from baton.cli.flag import Command, Flag, Given, UsageError
from baton.cli.flags import COMMANDS
from baton.cli.sources import KEY_FLAGS, from_arguments, from_environment, from_file
from baton.cli.suggestions import suggestion
from baton.cli.vllm_flags import Verdict
from baton.core.request import MAX_TOP_LOGPROBS

T = TypeVar("T")

_EPILOG = (
    "Every flag can also be a key in the --config file, or a variable: --api-key is BATON_API_KEY. "
    "--no- before a switch turns it off."
)
_KEY_VARIABLES = ("VLLM_API_KEY", "BATON_API_KEY", "BATON_ADMIN_KEY", "BATON_KEYS_FILE")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def read_settings(
    argv: Sequence[str], environment: Mapping[str, str], warn: Callable[[str], None]
) -> argparse.Namespace:
    if argv and argv[0] == "help":
        argv = [*argv[1:2], "--help"]
    name = _choose_command(argv[0] if argv else "--help")
    command = COMMANDS[name]
    parser = _parser_for(name, command)
    if {"-h", "--help"} & set(argv):
        parser.parse_args(["--help"])

    def parse(source: str, given: Iterator[Given]) -> dict[str, Any]:
        try:
            return vars(parser.parse_args([word for each in given for word in _spell(command, each, warn)]))
        except UsageError as error:
            raise UsageError(f"{source}{error}") from error

    variables: dict[str, Any] = {}
    for variable, each in from_environment(command, environment, warn):
        variables = values.merged(variables, parse(f"{variable}: ", each))
    flags = parse("", from_arguments(command, argv[1:]))
    file = flags.get("config") or variables.get("config")
    sources = [parse(f"{file}: ", from_file(command, file)) if file else {}, variables, flags]
    settings = {flag.name.replace("-", "_"): flag.default for flag in command.flags.values()}
    for source in sources:
        settings = values.merged(settings, source)
    settings.pop("config", None)
    if name == "batch":
        settings["model"] = _batch_model(command, sources, warn)
        if settings["model"]:
            settings["api_key"] = ()  # it is for a running server
    if "keys-file" in command.flags:
        _check_keys(settings, environment)
    if missing := [flag for flag in command.required if not settings[flag.replace("-", "_")]]:
        raise UsageError(
            "give a model's Hugging Face id, folder or GGUF file"
            if missing[0] == "model"
            else f"--{missing[0]} is needed"
        )
    if "lora-modules" in command.flags and settings["model"]:
        _check_lora(settings, environment, warn)
    if "max-logprobs" in command.flags and not 0 <= settings["max_logprobs"] <= MAX_TOP_LOGPROBS:
        warn(f"--max-logprobs cannot be raised above {MAX_TOP_LOGPROBS}; requests that ask for more are refused")
        settings["max_logprobs"] = MAX_TOP_LOGPROBS
    return argparse.Namespace(command=name, **settings)


def _check_keys(settings: dict[str, Any], environment: Mapping[str, str]) -> None:
    """A secret that failed to arrive leaves its variable empty, which must not be taken for a wish to be open."""
    if not settings["api_key"] and (text := environment.get("VLLM_API_KEY", "").strip()):
        try:
            settings["api_key"] = [values.key(text)]
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"VLLM_API_KEY: {error}") from error
    is_open = not any(settings[flag.replace("-", "_")] for flag in KEY_FLAGS)
    if is_open and (empty := [variable for variable in _KEY_VARIABLES if variable in environment]):
        raise UsageError(f"{empty[0]} is empty; fill it in, or unset it to serve without keys")


def _check_lora(settings: dict[str, Any], environment: Mapping[str, str], warn: Callable[[str], None]) -> None:
    """A router alone has no --enable-lora: its workers tell it of theirs."""
    for flag in ("lora-modules", "lora-folder"):
        if settings[flag.replace("-", "_")] and not settings.get("enable_lora", True):
            raise UsageError(f"--{flag} needs --enable-lora")
    variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    if environment.get(variable, "").strip().lower() in ("1", "true") and not settings["lora_folder"]:
        warn(f"{variable} has no effect here: name the folder that adapters may be loaded from, with --lora-folder")


def _batch_model(command: Command, sources: list[dict[str, Any]], warn: Callable[[str], None]) -> str | None:
    """A batch runs its own model or uses a router, whichever the strongest source names. A file may name both."""
    flags = sources[-1]
    if "model" in flags and "router" in flags:
        raise UsageError("give --model or --router, not both")
    chosen: dict[str, Any] = next((source for source in reversed(sources) if source.keys() & {"model", "router"}), {})
    if "model" in chosen and "router" not in chosen:
        return str(chosen["model"])
    for flag in command.groups["with --model"]:
        if flag.name.replace("-", "_") in flags:
            warn(f"--{flag.name} has no effect without --model")
    return None


def config_from(kind: type[T], settings: argparse.Namespace) -> T:
    """Fill a dataclass whose fields are named for flags. Those that the command lacks keep their defaults."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(settings).items() if name in names})


def _choose_command(word: str) -> str:
    if word in COMMANDS:
        return word
    parser = _Parser(
        prog="baton",
        description="Serve a language model, with prefill and decode in separate services.",
        epilog="Begin with `baton serve MODEL`. `baton COMMAND --help` lists a command's flags.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    parser.add_argument("-v", "--version", action="version", version=own_version())
    if word in ("-h", "--help", "-v", "--version"):
        parser.parse_args([word])
    if word.startswith("-"):
        raise UsageError(f"a command comes before {word.partition('=')[0]}, such as `baton serve`")
    close = difflib.get_close_matches(word, COMMANDS, 1)
    guess = f"did you mean `baton {close[0]}`?" if close else f"there are {', '.join(COMMANDS)}"
    raise UsageError(f"there is no command {word!r}; {guess}")


def own_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("baton-llm")
    except PackageNotFoundError:  # it runs from a source tree
        return "unknown"


def _parser_for(name: str, command: Command) -> argparse.ArgumentParser:
    needed = [f"--{each} {command.flags[each].options['metavar']}" for each in command.required if each != "model"]
    usage = " ".join(["baton", name, *["MODEL"] * ("model" in command.required), *needed, "[flags]"])
    parser = _Parser(
        usage=usage, description=command.summary, epilog=_EPILOG, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags and their values")
    for title, flags in command.groups.items():
        group = parser.add_argument_group(title) if title else parser
        for flag in flags:
            flag.add_to(group)
    return parser


def _spell(command: Command, given: Given, warn: Callable[[str], None]) -> list[str]:
    """The arguments that mean this to argparse."""
    name, flag = given.name, command.flags.get(given.name)
    if flag or name == "config":
        return _spell_own(flag, given)
    advice = f": {vllm_flags.ADVICE[name]}" if name in vllm_flags.ADVICE else ""
    verdict = vllm_flags.judge(name, " ".join(given.values)) if command.runs_a_service else Verdict.UNKNOWN
    if verdict is Verdict.REFUSED:
        raise UsageError(
            f"--{name} affects answers or security, and this command lacks it{advice or '; remove it to go on'}"
        )
    if verdict is Verdict.MISLEADING:
        raise UsageError(f"Baton lacks --{name}{advice or '; remove it to go on'}")
    if verdict is Verdict.UNKNOWN:
        raise UsageError(f"there is no flag --{name}{_elsewhere(name)}{suggestion(command, name)}")
    if not given.values:
        raise UsageError(f"argument --{name}: expected one argument")
    warn(f"--{name} has no effect here{advice}")
    return []


def _elsewhere(name: str) -> str:
    owners = [f"`baton {each}`" for each, command in COMMANDS.items() if name.removeprefix("no-") in command.flags]
    return f" here, only on {', '.join(owners)}" if owners else ""


def _spell_own(flag: Flag | None, given: Given) -> list[str]:
    name = given.name
    if flag and flag.is_switch:
        try:
            return [f"--{name}" if values.truth(" ".join(given.values)) else f"--no-{name}"]
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"argument --{name}: {error}") from error
    extends = flag and flag.options.get("action") == "extend"
    if (flag and "nargs" in flag.options and not extends) or not given.values:
        return [f"--{name}", *given.values]
    if len(given.values) > 1 and not extends:
        raise UsageError(f"argument --{name}: takes one value, not a list")
    return [f"--{name}={value}" for value in given.values]
