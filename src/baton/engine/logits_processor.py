"""Penalties, biases, min_tokens and grammars, as edits to a step's logits.

All of it follows from a request and its tokens, so a sequence that is continued elsewhere is steered the same way.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from baton.core.errors import RequestError
from baton.core.request import MAX_LOGIT_BIASES, MAX_STOP_TOKENS, Grammar, Request
from baton.core.step import DRAW, Step
from baton.kernels.protocol import LogitEdits

# Finite, so that a stop token is still chosen over those that a finished grammar has masked.
_HELD_BACK = -1e30


class _Tally:
    """For one request, each token whose logit it may edit: its bias, whether it has occurred, and how often."""

    def __init__(self, request: Request) -> None:
        sampling, prompt = request.sampling, request.tokens[: len(request.tokens) - request.generated]
        repeated = set(prompt) if sampling.repetition_penalty != 1 else set()
        listed = list(repeated | sampling.logit_bias.keys() | request.stop_tokens)
        self.slots = {token: slot for slot, token in enumerate(listed)}
        room = len(listed) + request.generated + request.max_tokens
        self.tokens, self.counts = np.zeros(room, np.int32), np.zeros(room, np.int32)
        self.biases, self.seen = np.zeros(room), np.zeros(room, bool)
        self.tokens[: len(listed)] = listed
        self.seen[: len(listed)] = [token in repeated for token in listed]
        self.biases[[self.slots[token] for token in sampling.logit_bias]] = list(sampling.logit_bias.values())
        self.generated = 0
        for token in request.tokens[len(prompt) :]:
            self.add(token)

    def add(self, token: int) -> None:
        slot = self.slots.setdefault(token, len(self.slots))
        self.tokens[slot], self.seen[slot] = token, True
        self.counts[slot] += 1
        self.generated += 1

    def fork(self) -> "_Tally":
        fork = copy.copy(self)
        vars(fork).update({name: copy.copy(value) for name, value in vars(self).items()})
        return fork


class _Course(NamedTuple):
    """How far one sequence has come."""

    tally: _Tally | None
    grammar: Grammar | None

    def advance(self, token: int) -> None:
        if self.tally:
            self.tally.add(token)
        if self.grammar:
            self.grammar.advance(token)

    def fork(self) -> "_Course":
        return _Course(self.tally.fork() if self.tally else None, self.grammar.fork() if self.grammar else None)


class LogitsProcessor:
    """A runner calls `load` before each step and `advance` after it. Both return errors by sample."""

    def __init__(self, max_samples: int, max_model_len: int, vocab_size: int, device: torch.device) -> None:
        most_edits = min(vocab_size, max_model_len + 1 + MAX_LOGIT_BIASES + MAX_STOP_TOKENS)
        self.edits = LogitEdits.allocate(max_samples, most_edits, vocab_size, device)
        self._counts, self._tokens, self._penalties, self._offsets, self._masked, self._masks = (
            tensor.numpy() for tensor in vars(self.edits).values()
        )
        self._courses: WeakKeyDictionary[Request, _Course] = WeakKeyDictionary()
        self._guesses: Mapping[int, int] = {}
        self._steered: list[tuple[int, Request]] = []

    def load(self, step: Step) -> dict[int, RequestError]:
        for sample, _ in self._steered:
            self._counts[sample] = self._masked[sample] = 0
        self._steered = [
            (sample, request)
            for sample, request in enumerate(step.sample_requests)
            if (request.grammar or _edits_logits(request)) and step.sample_targets[sample] == DRAW
        ]
        self._guesses, errors, course = step.guesses, {}, _Course(None, None)
        for sample, request in self._steered:
            try:
                if sample in step.guesses:  # if the grammar refuses it, the sample is void, and so is its error
                    (course := course.fork()).advance(step.guesses[sample])
                else:
                    course = self._course_of(request)
                if course.tally:
                    self._load_edits(sample, request, course.tally)
                if course.grammar:
                    self._masks[sample] = np.frombuffer(course.grammar.mask(), np.uint8, self._masks.shape[1])
                    self._masked[sample] = 1
            except RequestError as error:
                errors[sample] = error
        return errors

    def advance(self, tokens: Sequence[int]) -> dict[int, RequestError]:
        errors, kept = {}, True
        for sample, request in self._steered:
            if kept := sample not in self._guesses or (kept and self._guesses[sample] == tokens[sample - 1]):
                try:
                    self._courses[request].advance(tokens[sample])
                except RequestError as error:
                    errors[sample] = error
        return errors

    def _course_of(self, request: Request) -> _Course:
        if request not in self._courses:
            self._courses[request] = _Course(_Tally(request) if _edits_logits(request) else None, request.grammar)
        return self._courses[request]

    def _load_edits(self, sample: int, request: Request, tally: _Tally) -> None:
        sampling = request.sampling
        size = self._counts[sample] = len(tally.slots)
        counts = tally.counts[:size]
        offsets = tally.biases[:size] - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        if tally.generated < request.min_tokens:
            offsets[[tally.slots[token] for token in request.stop_tokens]] = _HELD_BACK
        self._tokens[sample, :size] = tally.tokens[:size]
        self._penalties[sample, :size] = np.where(tally.seen[:size], sampling.repetition_penalty, 1)
        self._offsets[sample, :size] = offsets


def _edits_logits(request: Request) -> bool:
    return request.sampling.edits_logits or request.min_tokens > request.generated
