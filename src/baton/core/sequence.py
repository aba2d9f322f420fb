"""A request's progress on one worker. Only the scheduler and its planner write it."""

from array import array
from dataclasses import dataclass, field, replace

from baton.core.blocks import BLOCK_TOKENS, extend_hashes
from baton.core.request import Finish, Goal, Logprobs, PrefillSource, Provenance, Request, Token
from baton.core.step import NO_ADAPTER


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, a block table, and how many of the tokens have KV."""

    request: Request
    rank: tuple[int, bool, int]  # priority; then answers that are under way before new ones; then arrival
    tokens: list[int]
    source: PrefillSource | None
    unreported: int  # the position of the next token to report: one to score, or the next to generate
    final_length: int  # how many tokens have KV at the latest by the end
    hashes: list[bytes] = field(default_factory=list)  # of the whole blocks of `tokens`
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    adapter_slot: int = NO_ADAPTER  # held for as long as its blocks are
    computed: int = 0  # tokens whose KV is written
    planned: int = 0  # the same, once the steps in flight are done
    arriving: int = 0  # blocks that a hand-off is fetching
    due: int = 0  # its place among prompts, on a clock that counts the rows planned
    writers: int = 0  # steps in flight, or a hand-off; its blocks outlive them all
    last_step: int = -1  # the number of the step that draws the newest token planned
    last_sample: int = -1  # and its sample there
    awaited: bytes | None = None  # the hash of a block that another sequence is filling for this one
    provenance: Provenance = field(default_factory=Provenance)
    ended: bool = False

    @classmethod
    def of(cls, request: Request, arrival: int) -> "Sequence":
        return cls(
            request,
            rank=(request.priority, not request.generated, arrival),
            tokens=list(request.tokens),
            source=request.source,
            unreported=request.score_from or len(request.tokens),
            final_length=len(request.tokens) + max(0, request.max_tokens - 1),  # the last drawn has no KV
        )

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from elsewhere. A token whose logits are wanted must be computed here."""
        needs_logits = self.request.goal is Goal.GENERATE
        reusable_tokens = self.unreported - 1 if needs_logits else self.unreported
        return reusable_tokens // BLOCK_TOKENS

    def hash_blocks(self) -> None:
        extend_hashes(self.hashes, self.tokens, self.request.cache_salt, self.request.adapter_digest)

    def report(self, token: int, logprobs: Logprobs) -> Token:
        """Take the next sample: a token of the prompt that was scored, or a new one."""
        request, position, finish, provenance = self.request, self.unreported, None, None
        self.unreported += 1
        if position == len(self.tokens):
            self.tokens.append(token)
            if position == len(request.tokens):
                known = self.provenance
                provenance = replace(known, computed=position - known.cached - known.transferred)
            if token in request.stop_tokens:
                finish = Finish.STOP
            elif position >= self.final_length:
                finish = Finish.LENGTH
        return Token(request.id, position, token, logprobs, finish, provenance)
