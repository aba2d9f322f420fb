"""A decode worker that says what it is told to, behind a real router and gateway. No small model would."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
from transformers import AutoTokenizer

from baton.models.tokenizer import vocabulary_digest
from baton.v1 import inference_pb2 as pb
from baton.v1 import worker_pb2, worker_pb2_grpc
from tests.system.forked import Forked


@dataclass
class Script(worker_pb2_grpc.DecodeServiceServicer):
    tokenizer: object
    says: str = ""
    then_fails: bool = False
    starts: list = field(default_factory=list)

    @property
    def last_prompt(self):
        return self.tokenizer.decode(list(self.starts[-1].tokens))

    def Decode(self, requests, context):
        digest = vocabulary_digest(self.tokenizer.get_vocab())
        sizes = {"vocab_size": 500, "max_model_len": 4000, "blocks": 1000, "max_sequences": 100}
        yield worker_pb2.DecodeResponse(report={"worker": {"vocabulary_digest": digest, **sizes}})
        for start in (start for request in requests for start in request.starts):
            self.starts.append(start)
            yield from self._answer(start)

    def _answer(self, start):
        tokens = self.tokenizer.encode(self.says + ("" if self.then_fails else "</s>"), add_special_tokens=False)
        for count, token in enumerate(tokens[: start.max_tokens], 1):
            reason = (
                pb.FINISH_REASON_STOP
                if token in start.stop_tokens
                else pb.FINISH_REASON_LENGTH * (count == start.max_tokens)
            )
            sent = {"id": start.id, "position": len(start.tokens) + count - 1, "token": token, "finish_reason": reason}
            yield worker_pb2.DecodeResponse(tokens=[sent])
            if reason:
                return
            time.sleep(0.0005)  # so that most tokens are chunks of their own
        yield worker_pb2.DecodeResponse(failures=[{"id": start.id, "code": 14, "message": "the worker broke"}])


@contextlib.contextmanager
def scripted_server(folder, *flags):
    """Yields the script, the router and the gateway."""
    script, server = Script(AutoTokenizer.from_pretrained(folder)), grpc.server(ThreadPoolExecutor(2))
    worker_pb2_grpc.add_DecodeServiceServicer_to_server(script, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with Forked("router", folder, f"--decode=127.0.0.1:{port}", "--peer-timeout=1000", *flags) as router:
        router.worker_address("decode")
        with Forked("gateway", "--router", router.address) as gateway:
            yield script, router, gateway
    server.stop(0)
