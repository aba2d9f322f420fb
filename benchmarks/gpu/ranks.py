"""Checks workers of two ranks against one of a single rank. It runs `baton batch`, so it needs the services."""

import functools
import importlib.util
import json
import math
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu.answers import TOLERANCE, AnswerChecks

_TIMEOUT_S = 600
_LIBRARIES = ("grpc", "grpc_health", "fastapi", "uvicorn", "uvloop", "llguidance", "xxhash", "psutil")
_LAYOUTS = ("--tensor-parallel-size=2", "--pipeline-parallel-size=2")
_EXACT = "--deterministic"


def obstacle(device: torch.device) -> str:
    """Says why these checks cannot run here, or returns ""."""
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        return "NCCL needs two GPUs, and there is one"
    missing = [name for name in _LIBRARIES if not importlib.util.find_spec(name)]
    return f"{missing[0]} is not installed; install Baton's [all] extra" if missing else ""


class RankChecks:
    """Each check returns what it saw, or raises. `folder` is for the model and the answers."""

    def __init__(self, answers: AnswerChecks, folder: Path) -> None:
        self._answers = answers
        self._folder = folder

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        runs = [(layout, *mode) for layout in _LAYOUTS for mode in ((), ("--enforce-eager",), (_EXACT,))]
        on_gpu = self._answers.device.type == "cuda"
        for flags in runs if on_gpu else (runs[0], runs[-1]):  # a rehearsal has no graphs to do without
            yield f"{'NCCL' if on_gpu else 'gloo'}: {' '.join(flags)}", functools.partial(self._compare, flags)

    def _compare(self, flags: tuple[str, ...]) -> str:
        """Inexact answers may diverge at a near tie, so they are compared only up to there."""
        expected = self._of_one_rank
        answers = self._run(*flags)
        if _EXACT in flags:
            if answers != expected:
                raise AssertionError("the answers differ from one rank's")
            return f"{sum(len(answer['tokens']) for answer in answers)} tokens and their logprobs, bit for bit"
        errors = []
        for ours, theirs in zip(answers, expected, strict=True):
            for place, token in enumerate(ours["tokens"]):
                errors.append(abs(ours["token_logprobs"][place] - theirs["top_logprobs"][place].get(token, -math.inf)))
                if token != theirs["tokens"][place]:
                    break
        if not max(errors) <= TOLERANCE:
            raise AssertionError(f"a logprob is off by {max(errors):.3f}, and the tolerance is {TOLERANCE}")
        return f"{len(errors)} tokens within {max(errors):.3f}"

    @functools.cached_property
    def _of_one_rank(self) -> list[dict[str, Any]]:
        self._save_model()
        options = {"max_tokens": self._answers.new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 10}
        with (self._folder / "requests").open("w") as file:
            for length in self._answers.prompt_lengths:
                body = {
                    "prompt": random.Random(length).choices(range(256), k=length),
                    "return_tokens_as_token_ids": True,
                }
                print(
                    json.dumps({"custom_id": str(length), "url": "/v1/completions", "body": body | options}), file=file
                )
        return self._run(_EXACT)

    def _save_model(self) -> None:
        config = self._answers.config("llama")
        config.num_key_value_heads = 2
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(self._folder)
        tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(self._folder)

    def _run(self, *flags: str) -> list[dict[str, Any]]:
        """Runs `baton batch` with these flags, and returns each answer's logprobs."""
        sizes = self._answers
        results = self._folder / "results"
        results.unlink(missing_ok=True)
        line = [
            *(sys.executable, "-m", "baton", "batch", f"--model={self._folder}", "--split=never", *flags),
            *(f"--input-file={self._folder / 'requests'}", f"--output-file={results}", "--failover-timeout=0"),
            *(f"--device={sizes.device.type}", "--kernels=triton", f"--dtype={sizes.dtype}"),
            *(f"--max-num-seqs={len(sizes.prompt_lengths)}", f"--max-num-batched-tokens={sizes.step_tokens}"),
            "--kv-cache-memory-bytes=64M",
        ]
        run = subprocess.run(line, capture_output=True, text=True, timeout=_TIMEOUT_S)
        if run.returncode or " 0 failed" not in run.stderr or "starting another" in run.stderr:
            raise AssertionError(f"{run.stderr.strip().splitlines()[-1]}\n{run.stderr}")
        return [
            json.loads(row)["response"]["body"]["choices"][0]["logprobs"] for row in results.read_text().splitlines()
        ]
