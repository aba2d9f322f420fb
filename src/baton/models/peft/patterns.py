"""Matches an adapter's regular expressions in a process of their own, since a short one can take years."""

import json
import subprocess
import sys
from collections.abc import Sequence

from baton.core.errors import StartupError

_CPU_S = 2
_MEMORY_BYTES = 256 << 20
_MATCHER = f"""
import json, re, resource, signal, sys
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, ({_MEMORY_BYTES}, {_MEMORY_BYTES}))
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_PROF, {_CPU_S})
patterns, names = json.load(sys.stdin)
try:
    patterns = [re.compile(pattern) for pattern in patterns]
    print(json.dumps([next((i for i, each in enumerate(patterns) if each.fullmatch(name)), None) for name in names]))
except Exception as error:
    sys.exit(str(error) or type(error).__name__)
"""


def first_matches(option: str, patterns: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Maps each name that a pattern matches in full to the index of the first such pattern."""
    if not patterns:
        return {}
    command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _MATCHER]
    result = subprocess.run(command, input=json.dumps([patterns, names]), capture_output=True, text=True)
    if result.returncode < 0:
        raise StartupError(f"its {option} takes more than the limit of {_CPU_S} s to match; simplify it")
    if result.returncode:
        raise StartupError(f"its {option} cannot be matched as a regular expression: {result.stderr.strip()}")
    return {name: index for name, index in zip(names, json.loads(result.stdout), strict=True) if index is not None}
