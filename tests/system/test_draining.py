"""SIGTERM, and rolling a fleet to other weights."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from safetensors.torch import load_file, save_file

from baton.client import RequestError
from tests.checkpoints import fresh_prompt
from tests.system.fleet import DOWN, DRAINING, Fleet, Stream, substance
from tests.system.forked import Forked
from tests.system.processes import wait_until
from tests.system.test_failover import LONG, is_healthy


@pytest.fixture(scope="module")
def revised_model(tiny_model, tmp_path_factory):
    """It differs in one weight."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("revised") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"][0, 0] += 1
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("drain_s", [100, 0.2], ids=["finishes", "hands over at its deadline"])
def test_a_draining_worker_takes_nothing_new_and_loses_nothing(tiny_model, tiny, drain_s):
    with Fleet(tiny_model) as fleet:
        for _ in range(2):
            fleet.worker("decode", f"--drain-timeout={drain_s}")
        fleet.router()
        client, prompt, options = fleet.client(), fresh_prompt(70), LONG | {"max_tokens": 900}
        stream, leaving = Stream(client, prompt, **options), fleet.busy_decode_worker()
        leaving.signal(signal.SIGTERM)
        if drain_s > 1:
            fleet.wait_for(leaving, DRAINING)
            assert not is_healthy(leaving, "") and is_healthy(leaving, "liveness")
            assert client.generate(prompt, max_tokens=1).routes[0].decode_worker != leaving.address
        answer = stream.result()
        assert substance(answer) == substance(tiny.generate(prompt, **options))
        assert answer.routes[0].failovers == (drain_s < 1) and leaving.process.popen.wait(30) == 0


@pytest.mark.parametrize("drain_s", [100, 0.2], ids=["finishes", "sends clients on at its deadline"])
def test_a_draining_router(tiny_model, tiny, drain_s):
    with Fleet(tiny_model) as fleet:
        fleet.worker("decode")
        first, second = fleet.router(f"--drain-timeout={drain_s}"), fleet.router()
        stream = Stream(fleet.client(), prompt := fresh_prompt(70), **(options := LONG | {"max_tokens": 900}))
        stream.reach(1)
        first.signal(signal.SIGTERM)
        assert substance(stream.result()) == substance(tiny.generate(prompt, **options))
        assert first.process.popen.wait(30) == 0
        assert ("900 generated" in first.process.log, "900 generated" in second.process.log) == (
            drain_s > 1,
            drain_s < 1,
        )


@pytest.mark.parametrize("drain_s", [100, 0.2], ids=["finishes", "says why it cannot"])
def test_a_draining_gateway(tiny_model, drain_s):
    with Fleet(tiny_model) as fleet:
        fleet.worker("decode")
        with Forked("gateway", f"--router={fleet.router().address}", f"--drain-timeout={drain_s}") as gateway:
            request = {"model": "", "prompt": [5], "max_tokens": 900, "extra_body": {"ignore_eos": True}}
            stream = gateway.openai().completions.create(**request, stream=True)
            next(stream)
            gateway.popen.send_signal(signal.SIGTERM)
            if drain_s > 1:
                assert list(stream)[-1].choices[0].finish_reason == "length"
            else:
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(stream)
            assert gateway.popen.wait(30) == 0


def test_one_changed_weight_shares_neither_blocks_nor_streams(tiny_model, revised_model):
    with Fleet(tiny_model) as fleet:
        old, new = fleet.worker("decode"), fleet.worker("decode", model=revised_model)
        fleet.worker("prefill"), fleet.router("--failover-timeout=1")
        client = fleet.client()
        streams = [Stream(client, fresh_prompt(100), **LONG) for _ in range(6)]
        served = {(route.decode_worker, bool(route.transferred_blocks)) for s in streams for route in s.result().routes}
        assert served == {(old.address, True), (new.address, False)} and not client.model_info().exact

        fleet.wait_until_empty()
        stream = Stream(client, fresh_prompt(100), **LONG)
        stream.reach(1)
        fleet.busy_decode_worker().kill()
        with pytest.raises(RequestError, match="no decode worker with this answer's weights"):
            stream.result()


def test_a_fleet_rolls_to_other_weights_and_each_answer_is_of_one_revision(tiny_model, revised_model, tiny):
    with Fleet(tiny_model) as fleet, ThreadPoolExecutor(6) as pool:
        for role in ("decode", "decode", "prefill"):
            fleet.worker(role)
        fleet.router()
        client, rolled, answers = fleet.client(), threading.Event(), []
        old_weights = client.model_info().fingerprint

        def keep_asking(options):
            while not rolled.is_set():
                answers.append((prompt := fresh_prompt(70), options, Stream(client, prompt, **options).result()))

        kinds = [LONG | {"max_tokens": 100}, {"beam_width": 2, "max_tokens": 30, "logprobs": 0}]
        clients = [pool.submit(keep_asking, options) for options in kinds * 3]
        try:
            for worker in fleet.workers:
                wait_until(lambda count=len(answers): len(answers) > count + 3, "more answers")  # noqa: B008
                worker.signal(signal.SIGTERM)
                assert worker.process.popen.wait() == 0
                fleet.wait_for(worker, DOWN)
                worker.model = revised_model
                fleet.restart(worker)
        finally:
            rolled.set()
        for each in clients:
            each.result()
        assert len({answer.fingerprint for *_, answer in answers}) == 2 and client.model_info().exact
        for prompt, options, answer in answers:
            oracle = tiny if answer.fingerprint == old_weights else client
            assert substance(answer) == substance(oracle.generate(prompt, **options, cache_salt="afresh"))
