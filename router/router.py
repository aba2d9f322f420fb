"""The public API, implemented over a fleet."""

import importlib.metadata
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from baton.core.errors import Code, RequestError, check_range, expired
from baton.core.placement import Demand
from baton.router.access.crowd import Crowd
from baton.router.catalog import Catalog
from baton.router.config import FleetConfig
from baton.router.fleet.fleet import Fleet, Requirements
from baton.router.fleet.terms import Terms
from baton.router.generation.generation import Generation
from baton.router.generation.validation import ValidRequest, validate
from baton.router.limits import MAX_TIMEOUT_S
from baton.router.monitoring.call import Call
from baton.router.text.model_text import ModelText
from baton.rpc.keys import Tenant
from baton.rpc.off_loop import run_off_loop
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import Naming


class Router:
    """Callers reach it through a `CallerApi`. `fleet.run` must be running."""

    def __init__(self, text: ModelText, config: FleetConfig) -> None:
        self._catalog = Catalog(text)
        self.fleet = Fleet(config, text.vocabulary_digest, self._catalog.ledger)
        self.text = text
        self._crowd = Crowd(config.max_requests)
        self._version = importlib.metadata.version("baton-llm")

    async def generate_stream(
        self, request: pb.GenerateRequest, call: Call, tenant: Tenant, charge: Callable[[int], Awaitable[None]]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """`charge` is told how many tokens the request brings, and may refuse it."""
        naming = self._find(request.model)
        identity, terms = self.fleet.identity(patient=True), self._admit(request, naming, tenant)

        def prepare() -> tuple[Generation, ValidRequest]:
            valid = validate(request, self.text, identity, naming.adapter, tenant)
            valid.start.tracing.update(call.headers.tracing())
            return Generation(valid, terms, self.text.vocabulary), valid

        with self._crowd.holding(tenant):
            generation, valid = await run_off_loop(request.ByteSize(), prepare)
            prompt_tokens = sum(len(prompt.tokens) for prompt in valid.prompts)
            await charge(prompt_tokens + sum(map(len, valid.resumed.choices.values())))
            call.model, call.max_tokens = naming.name, max(prompt.max_tokens for prompt in valid.prompts)
            call.prompt_tokens, terms.part_ahead, first = prompt_tokens, self._part_ahead(tenant), True
            with self._crowd.working(tenant, prompt_tokens, sum(demand.sequences for demand in valid.demands)):
                async with aclosing(generation.stream()) as responses:
                    async for response in responses:
                        if first:
                            response.request_id, response.model, first = call.headers.request_id, naming.name, False
                            response.seed, response.fingerprint = valid.start.sampling.seed, terms.whole_fingerprint
                        yield response

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        self._find(request.model)
        return await run_off_loop(request.ByteSize(), lambda: self.text.prompts.tokenize(request))

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        self._find(request.model)
        identity = self.fleet.identity(patient=True)

        def decode() -> pb.DetokenizeResponse:
            identity.check_ids("token_ids", request.token_ids)
            return pb.DetokenizeResponse(text=self.text.prompts.decode(request.token_ids))

        return await run_off_loop(request.ByteSize(), decode)

    async def model_info(self) -> pb.GetModelInfoResponse:
        identity, (prefill_workers, decode_workers) = self.fleet.identity(), self.fleet.connected()
        return pb.GetModelInfoResponse(
            model=self.text.names[0],
            max_model_len=identity.max_model_len,
            vocab_size=identity.vocab_size,
            exact=self.fleet.exact(),
            fingerprint=identity.fingerprint,
            prefill_workers=prefill_workers,
            decode_workers=decode_workers,
            aliases=self.text.names[1:],
            version=self._version,
            adapters=[_describe(naming) for _, naming in sorted(self._catalog.adapters.items())],
        )

    async def load_adapter(self, request: pb.LoadAdapterRequest) -> pb.LoadAdapterResponse:
        self._check_changeable()
        naming = await self._catalog.read(request)
        self.fleet.check_rank(naming.name, naming.rank, "path")
        self._catalog.add(naming, request.replace)
        return pb.LoadAdapterResponse(adapter=_describe(naming))

    async def unload_adapter(self, request: pb.UnloadAdapterRequest) -> pb.UnloadAdapterResponse:
        self._check_changeable()
        self._catalog.remove(request.name)
        return pb.UnloadAdapterResponse()

    def _check_changeable(self) -> None:
        if not self._catalog.folder:
            message = "adapters cannot be loaded or unloaded while the server runs, since it has no --lora-folder"
            raise RequestError(Code.NOT_FOUND, message, reason="ADAPTER_LOADING_OFF")
        self.fleet.identity()  # only a decode worker can tell other routers, and tell this one what they have done

    def _admit(self, request: pb.GenerateRequest, naming: Naming, tenant: Tenant) -> Terms:
        """Refuses what it can before the prompt is tokenized, which is most of what a request costs a router."""
        deadline = None
        if request.HasField("timeout_s"):
            check_range("timeout_s", request.timeout_s, 0, MAX_TIMEOUT_S)
            if not request.timeout_s:
                raise expired()
            deadline = time.monotonic() + request.timeout_s
        self._crowd.check_room(tenant)
        self.fleet.check_rank(naming.name, naming.rank, "model")
        if not (terms := Terms(self.fleet, deadline, request.resume, naming)).under_way:
            demand = Demand(1, priority=request.priority, adapter=naming.adapter.digest)
            terms.part_ahead = self._part_ahead(tenant)
            terms.check_queue(self.fleet.place(demand, Requirements(lora_rank=naming.rank)))
        return terms

    def _part_ahead(self, tenant: Tenant) -> float:
        return self._crowd.part_ahead(tenant, self.fleet.sequences_elsewhere()) if tenant.has_other_tenants else 1

    def _find(self, name: str) -> Naming:
        """The base model's has no adapter."""
        if not name or name in self.text.names:
            return Naming(name=self.text.names[0])
        if naming := self._catalog.adapters.get(name):
            return naming
        if self._catalog.folder:
            self.fleet.identity(patient=True)  # a router that has just started has yet to hear what was loaded
        others = ", and the adapters that it lists" if self._catalog.adapters else ""
        message = f"The model {name[:200]!r} does not exist; this server has {self.text.names[0]!r}{others}."
        raise RequestError(Code.NOT_FOUND, message, "model", "MODEL_NOT_FOUND")


def _describe(naming: Naming) -> pb.AdapterInfo:
    return pb.AdapterInfo(name=naming.name, digest=naming.adapter.digest, rank=naming.rank)
