"""Translates and compiles each new grammar in a child process, whose crash costs only a refusal.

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
from baton.engine.token_trie import TokenTable, build_trie

Part = dict[str, Any]

_COMPILE_CPU_S = 3
_MEMORY_BYTES = 2 << 30
# This is much smaller than the stack of a worker's thread, so a grammar that passes here is safe there.
_STACK_BYTES = 2 << 20
# A new lexer does its most work in a few masks, such as the first within a long enum. This fuel lasts about 0.1 s.
_LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=1_000_000)
_TOO_DEEP = "it is too large, or its references run too deep"


@dataclass(frozen=True)
class CheckedGrammar:
    problem: str = ""  # empty if the grammar is safe to compile
    grammar: str = ""  # with its schemas translated
    compile_s: float = 0


def compile_grammar(trie: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(trie, grammar, log_level=0, limits=_LIMITS)


class GrammarSandbox:
    """Belongs to one thread. The child process starts on first use, and ends when its parent does."""

    def __init__(self, tokens: TokenTable) -> None:
        self._tokens = tokens
        self._process: subprocess.Popen[bytes] | None = None

    def check(self, grammar: str) -> CheckedGrammar:
        messages: list[object] = [grammar]
        is_new = not self._process or self._process.poll() is not None
        if is_new:
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            messages.insert(0, self._tokens)
        assert self._process and self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.writelines(map(pickle.dumps, messages))
            self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if answer.endswith(b"\n"):
            return CheckedGrammar(**json.loads(answer))
        if self._process.wait() == -signal.SIGPROF:
            return CheckedGrammar(f"compiling it takes more than the limit of {_COMPILE_CPU_S} s")
        if is_new:
            return CheckedGrammar(_TOO_DEEP)
        return self.check(grammar)  # Earlier grammars may have used up the memory, so a new process tries again.


def _check(trie: LLTokenizer, grammar: str) -> CheckedGrammar:
    """The grammar is a list of parts. The first may refer to the others, which have names."""
    try:
        parts = json.loads(grammar)["grammars"]
    except (ValueError, LookupError, TypeError):
        return CheckedGrammar("it is not a list of grammars in llguidance's format")
    checked = _try_compiling(trie, parts)
    if checked.problem:  # llguidance does not say which part is at fault, so each is tried alone.
        signal.setitimer(signal.ITIMER_PROF, _COMPILE_CPU_S)
        for part in parts[1:]:
            if _try_compiling(trie, [part]).problem == checked.problem:
                return CheckedGrammar(f"in {part['name']}: {checked.problem}")
    return checked


def _try_compiling(trie: LLTokenizer, parts: list[Part]) -> CheckedGrammar:
    try:
        grammar = json.dumps({"grammars": _translate_schemas(parts)}, ensure_ascii=False)
    except SchemaError as error:
        return CheckedGrammar(str(error))
    except RecursionError:
        return CheckedGrammar(_TOO_DEEP)
    began = time.thread_time()
    state = compile_grammar(trie, grammar)
    compile_s = time.thread_time() - began
    state.compute_bitmask()  # Some faults show only in the first mask.
    if state.is_error():
        return CheckedGrammar(state.get_error())
    return CheckedGrammar(grammar=grammar, compile_s=compile_s)


def _translate_schemas(parts: list[Part]) -> list[Part]:
    """Turns the parts that are JSON schemas into Lark rules of the first part."""
    translation = Translation()
    rules = {}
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
    while True:  # pickle raises when the pipe closes, which ends the process.
        grammar = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, _COMPILE_CPU_S)  # The timer's signal ends the process.
        checked = _check(trie, grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(vars(checked)), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
