"""Says what may have been meant by a name that is no flag."""

import difflib
from collections.abc import Callable, Collection

from baton.cli import vllm_flags, vllm_renames
from baton.cli.commands import COMMANDS, Command
from baton.cli.errors import UsageError

# Words that people guess, and the flags that do those jobs.
_FLAG_BY_WORD = {
    "auth": "api-key",
    "authentication": "api-key",
    "cors": "allowed-origins",
    "https": "ssl-certfile",
    "tls": "ssl-certfile",
}
_ADDRESS_WORDS = {"ip", "ips", "cidr", "cidrs", "hosts"}
_VERBS = ("no", "enable", "disable")
_VERY_SIMILAR = 0.85
_SIMILAR = 0.7


def unknown_flag(command: Command, name: str) -> UsageError:
    owners = [f"`baton {other.name}`" for other in COMMANDS.values() if name.removeprefix("no-") in other.flags]
    elsewhere = f" here, only on {', '.join(owners)}" if owners else ""
    return UsageError(f"there is no flag --{name}{elsewhere}{suggestion(command, name)}")


def suggestion(command: Command, name: str, spell: Callable[[str], str] = "--{}".format) -> str:
    """Returns the end of an error's sentence, which may be empty. `spell` writes a flag as its source would."""
    words = name.split("-")
    if name == "url" and "router" in command.flags:  # `vllm chat` has a --url
        return f"; give the server's gRPC address as {spell('router')}"
    if _ADDRESS_WORDS.intersection(words) and "host" in command.flags:
        return f"; Baton does not filter callers by address, so use a firewall, or {spell('host')}"
    candidates = [_FLAG_BY_WORD[word] for word in words if _FLAG_BY_WORD.get(word) in command.flags]
    candidates += _nearest(name, command.flags, _VERY_SIMILAR)
    if command.runs_a_service:
        candidates += _nearest(name, vllm_flags.NAMES | vllm_renames.NAMES, _VERY_SIMILAR)
    candidates += _nearest(name, command.flags, _SIMILAR)
    if not candidates:
        return ""
    best = candidates[0]
    if best.startswith(("enable-", "disable-")) and _turns_off(name) != _turns_off(best):
        best = f"no-{best}"
    return f"; did you mean {spell(best)}?"


def _nearest(name: str, names: Collection[str], cutoff: float) -> list[str]:
    """Compares without the verbs, or every --enable-* would be near every other."""
    by_subject = {_subject(other): other for other in sorted(names) if other != name}
    return [by_subject[subject] for subject in difflib.get_close_matches(_subject(name), by_subject, 1, cutoff)]


def _turns_off(name: str) -> bool:
    return name.startswith(("no-", "disable-")) and not name.startswith("no-disable-")


def _subject(name: str) -> str:
    return "-".join(word for word in name.split("-") if word not in _VERBS)
