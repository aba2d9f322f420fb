"""During a rolling upgrade, a service receives values that it does not know."""

from baton.core.errors import Code
from baton.gateway.openai.completions import CompletionBody, CompletionReply
from baton.rpc.wire import failure_from_proto
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import SequenceFailure


def test_a_workers_unknown_code_is_an_internal_error_with_its_message():
    known, unknown = (failure_from_proto(SequenceFailure(code=code, message="why")) for code in (14, 10))
    assert (known.code, unknown.code, unknown.message) == (Code.UNAVAILABLE, Code.INTERNAL, "why")


def test_a_gateway_tolerates_a_routers_unknown_reasons():
    response = pb.GenerateResponse(choices=[{"finish_reason": 99}], routes=[{"reason": 99}])
    answer = CompletionReply(CompletionBody(prompt="a", return_route=True)).whole(response)
    assert (answer["choices"][0]["finish_reason"], answer["routes"][0]["reason"]) == ("stop", "unspecified")
