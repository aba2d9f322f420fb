"""The workers that a router knows, and which of them can be used just now."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from baton.core.errors import Code, RequestError
from baton.core.identity import ModelIdentity
from baton.core.placement import Candidate, Placement, Split, place
from baton.router.links import DecodeLink, Link, PrefillLink


class Fleet:
    def __init__(self, decode: Sequence[str], prefill: Sequence[str], split: Split, vocabulary_digest: str) -> None:
        self._split = split
        self._changed = asyncio.Event()
        self.decode = {address: DecodeLink(address, vocabulary_digest, self._changed.set) for address in decode}
        self.prefill = {address: PrefillLink(address, vocabulary_digest, self._changed.set) for address in prefill}
        self._links: list[Link] = [*self.decode.values(), *self.prefill.values()]
        self.complete = asyncio.Event()  # set once all of them are connected at the same time

    async def run(self, set_serving: Callable[[bool], Awaitable[None]] | None) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for link in self._links:
                    tasks.create_task(link.run())
                while await self._changed.wait():
                    self._changed.clear()
                    if set_serving:
                        await set_serving(bool(_identities(self.decode.values())))
                    if all(link.identity for link in self._links):
                        self.complete.set()
        finally:
            for link in self._links:
                link.drop()

    def identity(self) -> ModelIdentity:
        """That of the decode worker with the shortest context, so that what fits it fits all."""
        if not (identities := _identities(self.decode.values())):
            raise RequestError(Code.UNAVAILABLE, "no decode worker is connected; try again shortly", reason="NO_WORKER")
        return min(identities, key=lambda identity: identity.max_model_len)

    def exact(self) -> bool:
        identities = _identities(self._links)
        return len({(i.fingerprint, i.numerics) for i in identities}) == 1 and all(i.exact for i in identities)

    def connected(self) -> tuple[int, int]:
        """How many prefill and decode workers."""
        return len(_identities(self.prefill.values())), len(_identities(self.decode.values()))

    def place(self, prompt_tokens: int) -> Placement:
        self.identity()
        return place(prompt_tokens, self._split, _candidates(self.decode.values()), _candidates(self.prefill.values()))


def _identities(links: Iterable[Link]) -> list[ModelIdentity]:
    return [link.identity for link in links if link.identity]


def _candidates(links: Iterable[Link]) -> list[Candidate]:
    return [Candidate(link.address, link.identity.fingerprint, link.load) for link in links if link.identity]
