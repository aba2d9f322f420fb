"""Prepares and tries each new grammar in a process that can be lost.

llguidance follows references by recursion, so a long chain of them overflows its stack, and some grammars take minutes
and gigabytes to compile. None of that can be caught or interrupted within a process.
"""

import contextlib
import json
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.engine.schemas.keywords import SchemaError
from baton.engine.schemas.translation import Translation
from baton.engine.token_trie import Tokens, build_trie

Part = dict[str, Any]

_COMPILE_CPU_S = 3
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # well below a worker's threads', so that what passes here has room to spare there
# A new lexer does its most work in a few masks, such as the first within a long enum. This much takes about 0.1 s.
_LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=1_000_000)
_TOO_DEEP = "it is too large, or its references run too deep"


@dataclass(frozen=True)
class Verdict:
    problem: str = ""  # empty if the grammar is safe to compile
    grammar: str = ""  # with its schemas translated
    compile_s: float = 0


def compile_grammar(trie: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(trie, grammar, log_level=0, limits=_LIMITS)


class Trial:
    """For one thread. The process starts on first use, and ends with this one."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._process: subprocess.Popen[bytes] | None = None

    def judge(self, grammar: str) -> Verdict:
        messages: list[object] = [grammar]
        is_new = not self._process or self._process.poll() is not None
        if is_new:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            messages.insert(0, self._tokens)
        assert self._process and self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.writelines(map(pickle.dumps, messages))
            self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if answer.endswith(b"\n"):
            return Verdict(**json.loads(answer))
        if self._process.wait() == -signal.SIGPROF:
            return Verdict(f"compiling it takes more than the limit of {_COMPILE_CPU_S} s")
        return Verdict(_TOO_DEEP) if is_new else self.judge(grammar)  # earlier grammars may have used up its memory


def _judge(trie: LLTokenizer, grammar: str) -> Verdict:
    """The grammar is a list of parts. The first may refer to the others, which have names."""
    try:
        parts = json.loads(grammar)["grammars"]
    except (ValueError, LookupError, TypeError):
        return Verdict("it is not a list of grammars in llguidance's format")
    verdict = _try(trie, parts)
    if verdict.problem:  # llguidance does not say which part is at fault, so each is tried alone
        signal.setitimer(signal.ITIMER_PROF, _COMPILE_CPU_S)
        for part in parts[1:]:
            if _try(trie, [part]).problem == verdict.problem:
                return Verdict(f"in {part['name']}: {verdict.problem}")
    return verdict


def _try(trie: LLTokenizer, parts: list[Part]) -> Verdict:
    try:
        grammar = json.dumps({"grammars": _without_schemas(parts)}, ensure_ascii=False)
    except SchemaError as error:
        return Verdict(str(error))
    except RecursionError:
        return Verdict(_TOO_DEEP)
    began = time.thread_time()
    state = compile_grammar(trie, grammar)
    compile_s = time.thread_time() - began
    state.compute_bitmask()  # some faults show only now
    return Verdict(state.get_error()) if state.is_error() else Verdict(grammar=grammar, compile_s=compile_s)


def _without_schemas(parts: list[Part]) -> list[Part]:
    """The parts that are JSON schemas become rules of the first."""
    translation, rules = Translation(), {}
    for part in parts:
        if "json_schema" in part:
            lenient = part["json_schema"].get("x-guidance", {}).get("lenient", False)
            rules[f"@{part.get('name')}"] = translation.add(part["json_schema"], lenient)
    if not rules:
        return parts
    first = parts[0].get("lark_grammar", f"start: @{parts[0].get('name')}")
    lark = re.sub(r"@\w+", lambda name: rules.get(name[0], name[0]), first)
    others = [part for part in parts[1:] if "json_schema" not in part]
    return [{"lark_grammar": f"{lark}\n{translation.write()}"}, *others]


def _serve() -> None:
    trie = build_trie(pickle.load(sys.stdin.buffer))
    while True:  # until the pipe closes, and pickle raises
        grammar = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, _COMPILE_CPU_S)  # its signal ends the process
        verdict = _judge(trie, grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(vars(verdict)), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
