"""A client that leaves stops its work. The workers are held back, so work that went on would never end by itself."""

import contextlib

import pytest

from tests.checkpoints import fresh_prompt
from tests.system.fleet import Fleet
from tests.system.forked import Forked
from tests.system.gated import GatedWorker
from tests.system.processes import load_of, request_for, wait_until, wait_until_idle
from tests.system.rest import COMPLETIONS, Rest

CHUNK_TOKENS = 32
HELD_AT = 64  # no sequence gets past this position until the worker has taken in the cancel
ANSWER_TOKENS = 500


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with Fleet(tiny_model) as fleet:
        for role in ("prefill", "decode"):
            GatedWorker(fleet, role, f"--max-num-batched-tokens={CHUNK_TOKENS}", "--kv-cache-memory-bytes=40M")
        fleet.router()
        yield fleet


@pytest.fixture(scope="module")
def rest(fleet, schemas):
    with Forked("gateway", "--router", fleet.routers[0].address) as gateway:
        yield Rest(gateway, schemas)


@pytest.mark.parametrize("api", ["Generate", "GenerateStream", "REST", "REST stream"])
@pytest.mark.parametrize(("role", "prompt_tokens"), [("prefill", 400), ("decode", 10)])
def test_work_stops_and_blocks_return_when_the_client_leaves(fleet, rest, api, role, prompt_tokens):
    for worker in fleet.workers:
        worker.run_to(HELD_AT)
    (busy,) = (worker for worker in fleet.workers if worker.role == role)
    prompt = fresh_prompt(prompt_tokens)

    with contextlib.ExitStack() as client:
        if api.startswith("REST"):
            body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": api == "REST stream"}
            client.callback(rest.send(COMPLETIONS, body).close)
        else:
            stub = fleet.routers[0].process.stub()
            call = stub.Generate.future if api == "Generate" else stub.GenerateStream
            client.callback(call(request_for(prompt, ANSWER_TOKENS)).cancel)
        wait_until(lambda: load_of(role, busy.address).running, "the work to start")

    wait_until(lambda: not load_of(role, busy.address).running, "the worker to take in the cancel", 30)
    for worker in fleet.workers:
        worker.run_to(HELD_AT + CHUNK_TOKENS)  # the step in flight holds its blocks until it ends
    for worker in fleet.workers:
        wait_until_idle(worker.role, worker.address)
