"""`make gpu-check`: is the GPU back end right on this card, and how fast is it? Run it from the source tree."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from baton.core.errors import first_line
from baton.engine import devices
from benchmarks.gpu.answers import AnswerChecks
from benchmarks.gpu.ranks import RankChecks, obstacle
from benchmarks.gpu.speed import Row, SpeedChecks
from benchmarks.weights import LLAMA_8B

_PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "triton"]
_CONTRACT = [*_PYTEST, "tests/kernels/test_contract.py", "-k"]
# Python's arguments for the checks that have a process each. Their time goes to compiling, so they run side by side.
_SUBPROCESS_CHECKS = {
    "kernels: contract": [*_CONTRACT, "not deterministic and not attention"],
    "kernels: contract, attention": [*_CONTRACT, "not deterministic and attention"],
    "kernels: contract, --deterministic": [*_CONTRACT, "deterministic"],
    "kernels: sampling": [*_PYTEST, "tests/kernels/test_sampling_contract.py"],
    "kernels: quantized": [*_PYTEST, "tests/kernels/test_packed.py", "tests/kernels/test_int8_cache.py"],
    "kernels: adapters": [*_PYTEST, "tests/kernels/test_low_rank.py"],
    "kernels: float16": [*_PYTEST, "tests/kernels/test_gpu.py", "-k", "not bfloat16"],
    "kernels: bfloat16": [*_PYTEST, "tests/kernels/test_gpu.py", "-k", "bfloat16"],
    "--torch-compile against transformers": ["-m", "benchmarks.gpu.check", "--only=torch-compile"],
}
_TIMEOUT_S = 270
_TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--only", choices=["answers", "ranks", "speed", "torch-compile"], help="leave out the rest")
    parser.add_argument("--rehearse", action="store_true", help="run the engine part at toy sizes, without a GPU")
    args = parser.parse_args()
    began = time.monotonic()
    if args.rehearse:
        if os.environ.get("TRITON_INTERPRET") != "1":
            parser.error("--rehearse needs TRITON_INTERPRET=1")
        cpu = torch.device("cpu")
        title = "A rehearsal in Triton's interpreter: the speeds mean nothing"
        answers = AnswerChecks(cpu, "float16", width=64, prompt_lengths=(3, 18, 35), new_tokens=2, step_tokens=24)
        speed = SpeedChecks(cpu, "float16", _TINY, batches=(1, 2), short=3, long=4, square=64)
    elif torch.cuda.is_available():
        gpu = torch.device("cuda")
        title = f"{torch.cuda.get_device_name()}; speeds on random weights of Llama-3.1-8B's shape"
        lengths = (1, 5, 16, 17, 40, 130, 600, 1500, 33, 2)
        answers = AnswerChecks(gpu, "bfloat16", width=512, prompt_lengths=lengths, new_tokens=24, step_tokens=1024)
        speed = SpeedChecks(gpu, "bfloat16", LLAMA_8B, batches=(1, 32, 256), short=128, long=2048, square=8192)
    else:
        parser.exit(1, "torch finds no GPU\n")

    if args.only == "torch-compile":
        print(answers.against_transformers(torch_compile=True), flush=True)
        return 0
    table = list[Row]()
    for name, result in _rows(answers, speed, args.only):
        print(f"{name}: {result}", file=sys.stderr, flush=True)  # in case the table is never reached
        table.append((name, result))
    table.append(("took", f"{time.monotonic() - began:.0f} s"))
    width = max(len(name) for name, _ in table)
    print(f"\n{title}", *(f"{name:{width}}  {result}" for name, result in table), sep="\n", flush=True)
    return any(result.startswith("FAILED") for _, result in table)


def _rows(answers: AnswerChecks, speed: SpeedChecks, only: str | None) -> Iterator[Row]:
    """A failure does not stop the rest, since time on a GPU may be short."""
    if only in (None, "answers"):
        with ThreadPoolExecutor(len(_SUBPROCESS_CHECKS)) as pool:
            in_subprocesses = _SUBPROCESS_CHECKS if answers.device.type == "cuda" else {}
            started = [(name, pool.submit(_last_line, arguments).result) for name, arguments in in_subprocesses.items()]
            yield from _outcomes([*answers.checks(), *started])
    if only in (None, "speed"):
        try:
            yield from speed.rows()
        except Exception as error:
            yield "speed", _failure(error)
    if only in (None, "ranks"):
        if why := obstacle(answers.device):
            yield "two ranks", f"skipped: {why}"
        else:
            devices.release_memory(answers.device)
            with tempfile.TemporaryDirectory() as folder:
                yield from _outcomes(RankChecks(answers, Path(folder)).checks())


def _outcomes(checks: Iterable[tuple[str, Callable[[], str]]]) -> Iterator[Row]:
    for name, check in checks:
        try:
            yield name, f"ok: {check()}"
        except Exception as error:
            yield name, _failure(error)


def _failure(error: Exception) -> str:
    traceback.print_exception(error)
    return f"FAILED: {first_line(error)}"


def _last_line(arguments: list[str]) -> str:
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=_TIMEOUT_S)
    line = (result.stdout or result.stderr).strip().rpartition("\n")[2]
    if result.returncode:
        raise AssertionError(f"{line}\n{result.stdout}{result.stderr}")
    return line


if __name__ == "__main__":
    os._exit(main())  # without waiting for an engine that a failure has left behind
