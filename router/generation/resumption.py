"""Checks what a resuming client says that it already has of an answer, and replays those tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from baton.core.errors import check_range, check_size, invalid
from baton.core.identity import ModelIdentity
from baton.router import limits
from baton.router.text.prompts import Prompt
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import SequenceToken


@dataclass(frozen=True)
class ResumeState:
    choices: Mapping[int, Sequence[int]] = field(default_factory=dict)  # each choice's tokens so far
    echoed_tokens: Mapping[int, int] = field(default_factory=dict)  # by prompt


def read_resume(request: pb.GenerateRequest, prompts: Sequence[Prompt], n: int, identity: ModelIdentity) -> ResumeState:
    if not request.HasField("resume"):
        return ResumeState()
    resume = request.resume
    if not request.sampling.HasField("seed"):
        raise invalid("sampling.seed", "is needed to resume: send the one that the first response reported")
    check_size("resume.fingerprint", len(resume.fingerprint), limits.MAX_SALT_CHARACTERS, "characters")
    total = sum(len(tokens.ids) for tokens in resume.choices.values())
    check_size("resume.choices", total, limits.MAX_PROMPT_TOKENS, "tokens")
    for index, tokens in resume.choices.items():
        if index >= len(prompts) * n:
            raise invalid("resume.choices", f"has a choice {index}, but the request has {len(prompts) * n} choices")
        identity.check_ids("resume.choices", tokens.ids)
    for index, count in resume.echoed_tokens.items():
        if index >= len(prompts):
            raise invalid("resume.echoed_tokens", f"has a prompt {index}, but the request has {len(prompts)} prompts")
        check_range("resume.echoed_tokens", count, 0, len(prompts[index].tokens))
    choices = {index: list(tokens.ids) for index, tokens in resume.choices.items()}
    echoed_tokens = {index: count for index, count in resume.echoed_tokens.items() if count}
    return ResumeState(choices, echoed_tokens)


def replay(generated: Sequence[int], prompt: Prompt, stop_tokens: frozenset[int]) -> Iterator[SequenceToken]:
    """Yields the tokens as a worker once sent them, but with placeholders for the logprobs, which the client has."""
    for count, token in enumerate(generated, 1):
        if token in stop_tokens:
            reason = pb.FINISH_REASON_STOP
        elif count == prompt.max_tokens:
            reason = pb.FINISH_REASON_LENGTH
        else:
            reason = pb.FINISH_REASON_UNSPECIFIED
        yield SequenceToken(token=token, logprob_tokens=[token], logprobs=[0], finish_reason=reason)
