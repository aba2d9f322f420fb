"""Adds a stream's pieces up to the whole response."""

import copy
from collections import defaultdict
from collections.abc import Iterable

from baton.v1 import inference_pb2 as pb


class Whole:
    """Once `add` has had every piece of a stream, `response` returns what `Generate` would have."""

    def __init__(self) -> None:
        self._pieces = pb.GenerateResponse()

    def add(self, piece: pb.GenerateResponse) -> None:
        self._pieces.MergeFrom(piece)

    def response(self) -> pb.GenerateResponse:
        choices: defaultdict[int, list[pb.Choice]] = defaultdict(list)
        prompts: defaultdict[int, pb.Echo] = defaultdict(pb.Echo)
        for choice in self._pieces.choices:
            choices[choice.index].append(choice)
        for echo in self._pieces.prompts:
            prompts[echo.index].MergeFrom(echo)
        fields = {field.name: value for field, value in self._pieces.ListFields()}
        fields["choices"] = [_join_choice(pieces) for _, pieces in sorted(choices.items())]
        fields["prompts"] = [echo for _, echo in sorted(prompts.items())]
        return pb.GenerateResponse(**fields)


def _join_choice(pieces: list[pb.Choice]) -> pb.Choice:
    whole = pb.Choice()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    del whole.tool_calls[:]
    whole.tool_calls.extend(_join_calls(call for piece in pieces for call in piece.tool_calls))
    return whole


def _join_calls(pieces: Iterable[pb.ToolCall]) -> list[pb.ToolCall]:
    calls: defaultdict[int, list[pb.ToolCall]] = defaultdict(list)
    for piece in pieces:
        calls[piece.index].append(piece)
    return [_join_call(call_pieces) for call_pieces in calls.values()]


def _join_call(pieces: list[pb.ToolCall]) -> pb.ToolCall:
    whole = copy.copy(pieces[0])
    whole.arguments = "".join(piece.arguments for piece in pieces)
    return whole
