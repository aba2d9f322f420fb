"""The public API, implemented over a fleet."""

import logging
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from baton.core.errors import Code, RequestError
from baton.core.placement import Split
from baton.models.folder import ModelFolder
from baton.models.tokenizer import load_tokenizer, vocabulary_digest
from baton.router.fleet import Fleet
from baton.router.generation import Generation
from baton.router.prompts import Prompts
from baton.router.validation import read_eos_tokens, validate
from baton.router.vocabulary import Vocabulary
from baton.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)


class ModelText:
    """All that a router needs of a model. It is slow to load, so that can happen while workers start."""

    def __init__(self, folder: ModelFolder) -> None:
        tokenizer = load_tokenizer(folder)
        self.name = folder.name
        self.vocabulary = Vocabulary(tokenizer)
        self.vocabulary_digest = vocabulary_digest(tokenizer)
        self.prompts = Prompts(tokenizer, self.vocabulary.longest_token_bytes)
        self.eos_tokens = read_eos_tokens(folder, tokenizer.eos_token_id)


class Router:
    """See `Api`. `fleet.run` must be running."""

    def __init__(self, text: ModelText, decode: Sequence[str], prefill: Sequence[str], split: Split) -> None:
        self._text = text
        self.fleet = Fleet(decode, prefill, split, text.vocabulary_digest)

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        self._check_model(request.model)
        identity = self.fleet.identity()
        prompt = await self._text.prompts.encode(request, must_fit=identity)
        valid = validate(request, prompt, identity, self._text.eos_tokens)
        request_id, first = uuid.uuid4().hex, True
        async with aclosing(Generation(valid, self.fleet, self._text.vocabulary).stream()) as responses:
            async for response in responses:
                if first:
                    response.request_id, response.model, response.seed = (
                        request_id,
                        self._text.name,
                        valid.sampling.seed,
                    )
                    first = False
                if response.HasField("usage"):
                    _log_summary(request_id, response.usage, response.route)
                yield response

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        whole = pb.GenerateResponse()
        async with aclosing(self.generate_stream(request)) as responses:
            async for response in responses:
                whole.MergeFrom(response)
        choice = pb.Choice()
        for piece in whole.choices:
            choice.MergeFrom(piece)
        choice.text = "".join(piece.text for piece in whole.choices)
        del whole.choices[:]
        whole.choices.append(choice)
        return whole

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        self._check_model(request.model)
        return pb.TokenizeResponse(token_ids=await self._text.prompts.encode(request, must_fit=None))

    async def model_info(self) -> pb.GetModelInfoResponse:
        identity, (prefill_workers, decode_workers) = self.fleet.identity(), self.fleet.connected()
        return pb.GetModelInfoResponse(
            model=self._text.name,
            max_model_len=identity.max_model_len,
            vocab_size=identity.vocab_size,
            exact=self.fleet.exact(),
            fingerprint=identity.fingerprint,
            prefill_workers=prefill_workers,
            decode_workers=decode_workers,
        )

    def _check_model(self, name: str) -> None:
        if name and name != self._text.name:
            message = f"The model {name[:200]!r} does not exist; this server has {self._text.name!r}."
            raise RequestError(Code.NOT_FOUND, message, "model", "MODEL_NOT_FOUND")


def _log_summary(request_id: str, usage: pb.Usage, route: pb.Route) -> None:
    crossed = (
        f" in {route.transferred_blocks} blocks from prefill {route.prefill_worker}" if route.prefill_worker else ""
    )
    log.info(
        "%s: %d prompt tokens (%d cached, %d transferred%s, %d computed), %d generated on decode %s",
        *(request_id[:8], usage.prompt_tokens, usage.cached_tokens, route.transferred_tokens, crossed),
        *(route.computed_tokens, usage.completion_tokens, route.decode_worker),
    )
