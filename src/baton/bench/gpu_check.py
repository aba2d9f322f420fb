"""`make gpu-check`: is the GPU back end right on this card, and how fast is it? Run it from the source tree."""

import argparse
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from baton.bench.gpu_answers import Answers
from baton.bench.gpu_speed import Row, Speed
from baton.bench.weights import LLAMA_8B
from baton.core.errors import first_line

# Their time goes to compiling, so they run side by side.
_SUITES = {
    "kernels: contract": ["tests/kernels/test_contract.py", "-k", "not deterministic and not attention"],
    "kernels: contract, attention": ["tests/kernels/test_contract.py", "-k", "not deterministic and attention"],
    "kernels: contract, --deterministic": ["tests/kernels/test_contract.py", "-k", "deterministic"],
    "kernels: sampling": ["tests/kernels/test_sampling_contract.py"],
    "kernels: float16": ["tests/kernels/test_gpu.py", "-k", "not bfloat16"],
    "kernels: bfloat16": ["tests/kernels/test_gpu.py", "-k", "bfloat16"],
}
_TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--only", choices=["answers", "speed"], help="leave out the rest")
    parser.add_argument("--rehearse", action="store_true", help="run the engine part at toy sizes, without a GPU")
    args, began = parser.parse_args(), time.monotonic()
    if args.rehearse:
        if os.environ.get("TRITON_INTERPRET") != "1":
            parser.error("--rehearse needs TRITON_INTERPRET=1")
        cpu, title = torch.device("cpu"), "A rehearsal in Triton's interpreter: the speeds mean nothing"
        answers = Answers(cpu, "float16", width=64, prompt_lengths=(3, 18, 35), new_tokens=2, step_tokens=24)
        speed = Speed(cpu, "float16", _TINY, batches=(1, 2), short=3, long=4, square=64)
    elif torch.cuda.is_available():
        gpu, title = torch.device("cuda"), f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
        lengths = (1, 5, 16, 17, 40, 130, 600, 1500, 33, 2)
        answers = Answers(gpu, "bfloat16", width=512, prompt_lengths=lengths, new_tokens=24, step_tokens=1024)
        speed = Speed(gpu, "bfloat16", LLAMA_8B, batches=(1, 32, 256), short=128, long=2048, square=8192)
    else:
        parser.exit(1, "torch finds no GPU\n")

    table: list[Row] = []
    if args.only != "speed":
        with ThreadPoolExecutor(len(_SUITES)) as pool:
            suites = {} if args.rehearse else {name: pool.submit(_pytest, line) for name, line in _SUITES.items()}
            checks = [*answers.checks(), *((name, future.result) for name, future in suites.items())]
            table += [(name, _outcome(name, check)) for name, check in checks]
    if args.only != "answers":

        def measure() -> str:
            table.extend(speed.rows())
            return "measured on random weights" + " of Llama-3.1-8B's shape" * (not args.rehearse)

        table.append(("speed", _outcome("speed", measure)))

    width = max(len(name) for name, _ in table)
    print(f"\n{title}", *(f"{name:{width}}  {result}" for name, result in table), sep="\n")
    print(f"{'took':{width}}  {time.monotonic() - began:.0f} s", flush=True)
    return any(result.startswith("FAILED") for _, result in table)


def _outcome(name: str, check: Callable[[], str]) -> str:
    """A failure does not stop the others, since time on a GPU may be short."""
    print(f"{name}...", file=sys.stderr, flush=True)
    try:
        return f"ok: {check()}"
    except Exception as error:
        traceback.print_exc()
        return f"FAILED: {first_line(error)}"


def _pytest(arguments: list[str]) -> str:
    line = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "triton", *arguments]
    result = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    summary = result.stdout.strip().rpartition("\n")[2]
    if result.returncode:
        raise AssertionError(f"{summary}\n{result.stdout}")
    return summary


if __name__ == "__main__":
    os._exit(main())  # without waiting for an engine that a failure has left behind
