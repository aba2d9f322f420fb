"""A client's call to its routers, with retries and resumption, for the blocking and the asyncio API alike.

Each `with call:` block is one attempt. If the attempt fails and another is due, the block ends without an exception,
and the caller sleeps for `pause_s`. Otherwise it raises a RequestError. So callers add only the waiting.
"""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from baton.core.errors import Code, RequestError, check_size
from baton.rpc.channels import MAX_REQUEST_BYTES
from baton.rpc.headers import Pairs
from baton.rpc.heartbeats import is_heartbeat
from baton.rpc.retries import Attempts, Progress
from baton.rpc.status import to_request_error
from baton.v1 import inference_pb2 as pb


def check_request_size(request: Message) -> None:
    """gRPC would fail a message that is too large with RESOURCE_EXHAUSTED, which invites a retry."""
    check_size("request", request.ByteSize(), MAX_REQUEST_BYTES, "bytes")


class RetryingCall:
    """A call that goes to the next router when one fails."""

    def __init__(self, method: str, attempts: Attempts[Any], metadata: Pairs) -> None:
        self.pause_s = 0.0
        self._method = method
        self._attempts = attempts
        self._metadata = metadata

    def send(self, request: Message) -> Any:
        """Returns whatever the stub does: an answer, an awaitable or a stream."""
        check_request_size(request)
        method = getattr(self._attempts.stub, self._method)
        return method(request, timeout=self._attempts.timeout_s, metadata=self._metadata)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, grpc.RpcError):
            failure = to_request_error(error)
            failure.__cause__ = error
        elif isinstance(error, RequestError):
            failure = error
        elif self._is_from_closed_channel(error):
            message = "the connection to the router is shutting down; try again"
            failure = RequestError(Code.UNAVAILABLE, message, reason="SHUTTING_DOWN")
            failure.__suppress_context__ = True
        else:
            return False
        self.pause_s = self._pause_after(failure)
        return True

    def _pause_after(self, failure: RequestError) -> float:
        return self._attempts.pause_after(failure)

    def _is_from_closed_channel(self, error: BaseException | None) -> bool:
        """Closing an asyncio channel cancels its calls, which must not be mistaken for cancelling the caller's task."""
        if not (self._attempts.routers.closed and isinstance(error, asyncio.CancelledError | grpc.aio.UsageError)):
            return False
        task = asyncio.current_task()
        return not (task and task.cancelling())


class ResumingStream(RetryingCall):
    """A GenerateStream call whose later attempts ask only for what has not yet come."""

    def __init__(self, request: pb.GenerateRequest, attempts: Attempts[Any], metadata: Pairs) -> None:
        super().__init__("GenerateStream", attempts, metadata)
        self._progress = Progress(request)
        self._responses: Any = None  # the current attempt's gRPC call

    @property
    def complete(self) -> bool:
        return self._progress.complete

    def open(self) -> Any:
        """Returns this attempt's responses, each of which is for `accept`. The attempt's end cancels the gRPC call."""
        self._responses = self.send(self._progress.request())
        return self._responses

    def accept(self, response: pb.GenerateResponse) -> bool:
        """Records a response, and returns whether to pass it on."""
        if is_heartbeat(response):
            return False
        self._attempts.progressed()
        self._progress.add(response)
        return True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._responses is not None:
            self._responses.cancel()
            self._responses = None
        return super().__exit__(kind, error, traceback)

    def _pause_after(self, failure: RequestError) -> float:
        # A call that fails after its last piece has lost nothing.
        return 0 if self.complete else super()._pause_after(failure)
