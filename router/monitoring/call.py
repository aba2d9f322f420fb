"""What is known of one call of the public API. Its metrics, its span and its line in each log are made of this."""

import time

from baton.rpc.headers import Headers
from baton.telemetry.spans import Span
from baton.v1 import inference_pb2 as pb


class Call:
    def __init__(self, method: str, headers: Headers) -> None:
        self.method = method
        self.span = Span(method, headers.with_request_id())
        self.headers = self.span.outgoing_headers
        self.began = time.monotonic()
        self.tenant = ""  # empty while the caller is unknown
        self.code, self.reason = "", ""  # once it has ended: a gRPC status code's name, and any ErrorInfo.reason

        # The rest is of a request for generation. The router sets these three when it lets the request in.
        self.model = ""
        self.prompt_tokens = 0
        self.max_tokens = 0
        self.resumed = False  # whether another call delivered its beginning
        self.completion_tokens = 0  # so far, in this call
        self.first_token_at = 0.0
        self.choices: dict[int, tuple[int, float]] = {}  # by index: how many tokens it has had, and when the last came
        self.finishes: list[str] = []
        self.last = pb.GenerateResponse()  # the one with the routes, if it comes to that
