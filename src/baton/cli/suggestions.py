"""Says what may have been meant by a name that is no flag."""

import difflib
from collections.abc import Callable, Collection

from baton.cli import vllm_flags, vllm_renames
from baton.cli.flag import Command

# The flag that does the job, by a word that people guess for it.
_BY_WORD = {
    **dict.fromkeys(("auth", "authentication"), "api-key"),
    **dict.fromkeys(("tls", "https"), "ssl-certfile"),
    "cors": "allowed-origins",
}
_ADDRESS_WORDS = {"ip", "ips", "cidr", "cidrs", "hosts"}
_VERBS = ("no", "enable", "disable")


def suggestion(command: Command, name: str, spell: Callable[[str], str] = "--{}".format) -> str:
    """The end of an error's sentence, or nothing. `spell` writes a flag's name as its source would have it."""
    words = name.split("-")
    if name == "url" and "router" in command.flags:  # as in `vllm chat`
        return f"; give the server's gRPC address as {spell('router')}"
    if _ADDRESS_WORDS.intersection(words) and "host" in command.flags:
        return f"; Baton does not filter callers by address, so use a firewall, or {spell('host')}"
    meant = [_BY_WORD[word] for word in words if _BY_WORD.get(word) in command.flags]
    meant += _nearest(name, command.flags, 0.85)
    if command.runs_a_service:
        meant += _nearest(name, vllm_flags.NAMES | vllm_renames.NAMES, 0.85)
    meant += _nearest(name, command.flags, 0.7)
    if not meant:
        return ""
    negated = meant[0].startswith(("enable-", "disable-")) and _turns_off(name) != _turns_off(meant[0])
    return f"; did you mean {spell(f'no-{meant[0]}' if negated else meant[0])}?"


def _nearest(name: str, names: Collection[str], likeness: float) -> list[str]:
    """Compares without the verbs, or every --enable-* would be near every other."""
    by_subject = {_subject(each): each for each in sorted(names) if each != name}
    return [by_subject[subject] for subject in difflib.get_close_matches(_subject(name), by_subject, 1, likeness)]


def _turns_off(name: str) -> bool:
    return name.startswith(("no-", "disable-")) and not name.startswith("no-disable-")


def _subject(name: str) -> str:
    return "-".join(word for word in name.split("-") if word not in _VERBS)
