"""Checks a request and fills in its defaults."""

import secrets
from dataclasses import dataclass, replace

from baton.core.errors import invalid
from baton.core.identity import ModelIdentity
from baton.core.request import MAX_TOP_LOGPROBS, Sampling
from baton.models.folder import ModelFolder
from baton.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class ValidRequest:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    top_logprobs: int | None


def read_eos_tokens(folder: ModelFolder, tokenizer_eos: int | None) -> frozenset[int]:
    """A model's files often disagree on its end-of-sequence tokens; any of them stops it."""
    settings = [folder.read_json(file).get("eos_token_id") for file in ("config.json", "generation_config.json")]
    listed = [ids if isinstance(ids, list) else [ids] for ids in (*settings, tokenizer_eos)]
    return frozenset(token for ids in listed for token in ids if isinstance(token, int) and token >= 0)


def validate(
    request: pb.GenerateRequest, prompt: list[int], identity: ModelIdentity, eos_tokens: frozenset[int]
) -> ValidRequest:
    stopping, output = request.stopping, request.output
    max_tokens = (
        stopping.max_tokens if stopping.HasField("max_tokens") else max(1, identity.max_model_len - len(prompt))
    )
    if not max_tokens:
        raise invalid("stopping.max_tokens", "must be at least 1")
    if output.logprobs > MAX_TOP_LOGPROBS:
        raise invalid("output.logprobs", f"must be at most {MAX_TOP_LOGPROBS}, not {output.logprobs}")
    identity.check_fits(prompt, max_tokens)

    given = {field.name: value for field, value in request.sampling.ListFields()}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    return ValidRequest(
        prompt=prompt,
        max_tokens=max_tokens,
        # A drawn seed has 53 bits, so that JavaScript clients can send it back intact.
        sampling=replace(Sampling(seed=secrets.randbits(53)), **given),
        stop_tokens=frozenset() if stopping.ignore_eos else eos_tokens,
        top_logprobs=output.logprobs if output.HasField("logprobs") else None,
    )
