"""One choice's tokens, turned into the pieces that a client gets."""

from baton.models.vocabulary import Vocabulary
from baton.router.generation.validation import ValidRequest
from baton.router.text.detokenizer import Detokenizer
from baton.router.text.parser import Parser
from baton.router.text.stops import StopStrings
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import SequenceToken


class ChoiceWriter:
    """Token by token: bytes become characters, stop strings are cut off, and the rest is parsed."""

    def __init__(self, request: ValidRequest, index: int, vocabulary: Vocabulary) -> None:
        self.tokens = self.reasoning_tokens = 0
        self.finished = False
        self._request = request
        self._vocabulary = vocabulary
        continues = not request.new_turn and not request.skipped_tokens.issuperset(
            request.prompts[index // request.n].tokens
        )
        # A grammar has matched every byte, a leading space included.
        self._detokenizer = Detokenizer(vocabulary, request.skipped_tokens, not (continues or request.start.grammar))
        self._stops = StopStrings(request.stop_strings, request.include_stop)
        key = b"%b %d" % (request.call_key, index)
        self._parser = Parser(request.syntax, key, pb.Choice()) if request.syntax else None

    def add(self, token: SequenceToken, piece: pb.Choice) -> None:
        request, parser, reason = self._request, self._parser, token.finish_reason
        if request.prompt_only:  # the token was generated only so that the prompt would be run
            piece.finish_reason, self.finished = pb.FINISH_REASON_LENGTH, True
            return
        self.tokens += 1
        piece.token_ids.append(token.token)
        if request.start.HasField("logprobs"):
            piece.logprobs.append(describe_logprobs(token, self._vocabulary))

        hidden = reason == pb.FINISH_REASON_STOP and not request.include_stop
        text = "" if hidden else self._detokenizer.add(token.token)
        text += self._detokenizer.flush() if reason else ""
        text = self._stops.add(text, may_stop=self.tokens > request.start.min_tokens)
        if self._stops.matched is not None:
            reason, piece.stop_string = pb.FINISH_REASON_STOP, self._stops.matched
        elif reason == pb.FINISH_REASON_STOP and token.token in request.own_stop_tokens:
            piece.stop_token_id = token.token
        text += self._stops.held if reason else ""

        if parser:
            reason = self._parse(parser, text, piece, reason)
        else:
            piece.text += text
        piece.finish_reason, self.finished = reason, bool(reason)

    def _parse(self, parser: Parser, text: str, piece: pb.Choice, reason: pb.FinishReason) -> pb.FinishReason:
        parser.piece, was_thinking = piece, parser.thinking
        parser.feed(text)
        self.reasoning_tokens += was_thinking or parser.thinking
        if parser.done:
            piece.ClearField("stopped_by")
            return pb.FINISH_REASON_TOOL_CALLS
        if not reason:
            return reason
        cut = reason == pb.FINISH_REASON_LENGTH or piece.HasField("stopped_by")
        parser.end(cut)
        return pb.FINISH_REASON_TOOL_CALLS if parser.calls and not cut else reason


def describe_logprobs(token: SequenceToken, vocabulary: Vocabulary) -> pb.TokenLogprobs:
    chosen, *top = (
        pb.Logprob(token_id=token_id, logprob=logprob, token=vocabulary.bytes_of(token_id))
        for token_id, logprob in zip(token.logprob_tokens, token.logprobs, strict=True)
    )
    return pb.TokenLogprobs(chosen=chosen, top=top)
