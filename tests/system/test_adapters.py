"""An adapter's answer is PEFT's, and is the same whatever the company, the topology, the slots or the pool."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from baton.client import Code, RequestError
from tests.adapters import ATTENTION, peft_logits, save_adapter
from tests.checkpoints import fresh_prompt
from tests.mock_hub import COMMIT, Hub
from tests.models.forward import oracle_logits
from tests.system.fleet import Fleet, Stream, substance
from tests.system.processes import Process, load_of, wait_until, wait_until_idle
from tests.system.test_hub import hub  # noqa: F401 (a fixture)

SETTINGS = [
    {"r": 1, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"]},
    {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION},
    {"r": 7, "target_modules": ["gate_proj", "down_proj"], "layers_to_transform": [0, 2]},
    {"r": 8, "dtype": torch.bfloat16},
    {"r": 16},
    {"r": 16, "dtype": torch.float16},
    {"r": 16, "lora_alpha": 4, "use_rslora": True},
    {"r": 2, "lora_alpha": 4, "rank_pattern": {"up_proj": 32}, "alpha_pattern": {"k_proj": 1}},
]
MODELS = ["", *(f"adapter-{index}" for index in range(len(SETTINGS)))]
PROMPT = fresh_prompt(70)  # the same for all, so that a block shared by mistake shows
OPTIONS = {"max_tokens": 100, "ignore_eos": True, "temperature": 1, "seed": 3, "logprobs": 2}
LORA = ("--enable-lora", "--max-lora-rank=32")
SLOW_STEP_S = 0.01  # so that the last to start meets the first
BLOCK_BYTES = 3 * 2 * 2 * 16 * 22 * 2


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {
        name: save_adapter(tmp_path_factory.mktemp(name), tiny_model, seed, **settings)
        for seed, (name, settings) in enumerate(zip(MODELS[1:], SETTINGS, strict=True))
    }


def start_router(fleet, folders):
    fleet.router("--enable-lora", "--lora-modules", *(f"{name}={folder}" for name, folder in folders.items()))
    return fleet.client()


def together(client, **more):
    return [Stream(client, PROMPT, model=model, **OPTIONS | more) for model in MODELS]


def answers(streams):
    return [substance(stream.result()) for stream in streams]


@pytest.fixture(scope="module")
def colocated(tiny_model, folders):
    with Fleet(tiny_model, SLOW_STEP_S) as fleet:
        fleet.worker("decode", *LORA)
        yield fleet, start_router(fleet, folders)


@pytest.fixture(scope="module")
def solo(colocated):
    """Each with a cache of its own."""
    responses = [colocated[1].generate(PROMPT, model=model, cache_salt=f"solo {model}", **OPTIONS) for model in MODELS]
    assert len({tuple(response.choices[0].token_ids) for response in responses}) == len(MODELS)
    return list(map(substance, responses))


def run_in_one_batch(fleet, client):
    streams = together(client)
    wait_until(lambda: fleet.status_of(fleet.workers[0]).running == len(MODELS), "all to run at once", 30)
    return streams


def test_logprobs_are_pefts_through_a_hand_off(tiny_model, folders):
    with Fleet(tiny_model, step_s=0) as fleet:
        for role in ("decode", "prefill"):
            fleet.worker(role, *LORA, "--dtype=float32")
        for model, stream in zip(MODELS, together(start_router(fleet, folders)), strict=True):
            choice, tokens = stream.result().choices[0], [*PROMPT, *stream.result().choices[0].token_ids]
            assert stream.result().routes[0].transferred_blocks == 4
            logits = peft_logits(tiny_model, folders[model], tokens) if model else oracle_logits(tiny_model, tokens)
            expected = logits.log_softmax(1)[range(len(PROMPT) - 1, len(tokens) - 1), choice.token_ids]
            assert [entry.chosen.logprob for entry in choice.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_base_model_answers_as_it_does_without_adapters(solo, tiny):
    assert substance(tiny.generate(PROMPT, **OPTIONS)) == solo[0]


def test_one_batch_colocated(colocated, solo):
    assert answers(run_in_one_batch(*colocated)) == solo


def test_one_batch_split_and_then_cached(tiny_model, folders, solo):
    with Fleet(tiny_model, SLOW_STEP_S) as fleet:
        for role in ("decode", "prefill"):
            fleet.worker(role, *LORA, "--max-num-batched-tokens=50")
        client = start_router(fleet, folders)
        assert answers(cold := run_in_one_batch(fleet, client)) == solo == answers(warm := together(client))
        assert {stream.result().routes[0].transferred_blocks for stream in cold} == {4}
        assert {stream.result().usage.cached_tokens for stream in warm} == {64}


def test_few_slots_a_small_pool_and_a_death(tiny_model, folders, solo):
    with Fleet(tiny_model) as fleet:
        small = (*LORA, "--max-cpu-loras=0", "--max-model-len=192")
        for _ in range(2):
            fleet.worker("decode", *small, "--max-loras=3", f"--kv-cache-memory-bytes={24 * BLOCK_BYTES}")
        fleet.worker("prefill", *small, "--max-loras=1")
        client = start_router(fleet, folders)
        assert answers(together(client)) == solo
        assert any(load_of("decode", worker.address).preemptions for worker in fleet.workers[:2])

        streams = together(client, cache_salt="again")
        wait_until(lambda: sum(stream.tokens for stream in streams) > 60, "some tokens")
        fleet.busy_decode_worker().kill()
        assert answers(streams) == solo
        assert any(stream.result().routes[0].failovers for stream in streams[1:])
        fleet.wait_until_empty()


def test_files_that_have_gone_harm_only_the_workers_that_have_yet_to_read_them(tiny_model, folders, solo, tmp_path):
    copies = {name: shutil.copytree(folders[name], tmp_path / name) for name in MODELS[1:3]}
    with Fleet(tiny_model, step_s=0) as fleet:
        for role in ("decode", "prefill"):
            fleet.worker(role, *LORA)
        client = start_router(fleet, copies)
        client.generate([5], model=MODELS[1], max_tokens=1)  # too short for the prefill worker
        for copy in copies.values():
            shutil.rmtree(copy)
        response = client.generate(PROMPT, model=MODELS[1], **OPTIONS)
        assert substance(response) == solo[1] and response.routes[0].computed_tokens == len(PROMPT)
        fleet.workers[0].process.logged("computed here: .* its files are gone")
        with pytest.raises(RequestError, match="its files are gone") as caught:
            client.generate(PROMPT, model=MODELS[2], regex="a+")
        assert caught.value.code is Code.FAILED_PRECONDITION
        assert substance(client.generate(PROMPT, **OPTIONS)) == solo[0]
        fleet.wait_until_empty()


class HesitantHub(Hub):
    """Its branch is main, and it sends weights only while `flowing` is set."""

    def do_GET(self):
        self.path = self.path.replace("/main", "/v2")
        if self.path.endswith(".safetensors"):
            self.server.asked.append(self.path)
            self.server.flowing.wait(60)
        super().do_GET()

    do_HEAD = do_POST = do_GET


def test_a_slow_download_of_the_pinned_commit_holds_up_only_its_own_requests(hub, tiny_model, folders, solo):  # noqa: F811
    hub.RequestHandlerClass, hub.folder = HesitantHub, Path(folders[MODELS[1]])
    hub.asked, hub.flowing = [], threading.Event()
    hub.flowing.set()
    flags = (*LORA, "--lora-modules", "remote=org/adapter", "--split=always", "--peer-timeout=2")

    def stall():
        shutil.rmtree(Path(hub.environment["HF_HOME"], "hub"))
        hub.asked.clear()
        hub.flowing.clear()

    with Process("serve", tiny_model, *flags, env=hub.environment) as server, ThreadPoolExecutor() as threads:
        client = server.client()
        assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
        stall()  # for the decode worker
        patient = threads.submit(client.generate, [5], model="remote", max_tokens=1)
        assert COMMIT in wait_until(lambda: hub.asked, "the decode worker to ask")[0]
        with pytest.raises(RequestError) as caught:
            client.generate([5], model="remote", timeout_s=0.3)
        assert caught.value.code is Code.DEADLINE_EXCEEDED
        assert substance(client.generate(PROMPT, **OPTIONS)) == solo[0] and not patient.done()
        hub.flowing.set()
        assert patient.result().usage.completion_tokens == 1

        stall()  # for the prefill worker, and for longer than its caller waits for a heartbeat
        split = threads.submit(client.generate, PROMPT, model="remote", **OPTIONS)
        wait_until(lambda: hub.asked, "the prefill worker to ask")
        time.sleep(2.5)
        hub.flowing.set()
        assert substance(split.result()) == solo[1] and split.result().routes[0].transferred_blocks == 4
        for role in ("prefill", "decode"):
            wait_until_idle(role, server.worker_address(role))
