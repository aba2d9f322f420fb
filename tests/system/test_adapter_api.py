"""Adapters by name: through every route, loaded and unloaded while the server runs, and across a fleet."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from baton.client import Client, Code, RequestError, build_request
from baton.rpc.retries import Progress
from tests.adapters import peft_logits, save_adapter
from tests.checkpoints import fresh_prompt
from tests.system.fleet import DOWN, Fleet, Stream, free_port, substance
from tests.system.forked import Forked
from tests.system.processes import wait_until
from tests.system.rest import COMPLETIONS, Rest
from tests.system.test_commands import baton, request_line, results_in

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
LONG = GREEDY | {"max_tokens": 400}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    """Beside it lies an adapter that must stay out of reach, in a folder whose name begins alike."""
    folder = tmp_path_factory.mktemp("adapters") / "allowed"
    for seed, (name, rank) in enumerate({"red": 4, "blue": 8, "wide": 32, "../allowed-not": 4}.items()):
        save_adapter(folder / name, tiny_model, seed, r=rank)
    outside = folder.with_name("allowed-not")
    (folder / "link").symlink_to(outside)
    (folder / "loop").symlink_to("loop")
    (folder / "latest").symlink_to("blue")
    shutil.copytree(outside, folder / "linked-file", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "linked-file/adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    modules = (f"red={folder}/red", json.dumps({"name": "team/blue", "path": f"{folder}/blue"}))
    flags = ("--split=always", "--served-model-name=base", "--enable-lora", f"--lora-folder={folder}")
    with Forked("serve", tiny_model, *flags, "--lora-modules", *modules) as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def rest(server, schemas):
    return Rest(server, schemas)


def refusal_of(call, *arguments, **options):
    with pytest.raises(RequestError) as refusal:
        call(*arguments, **options)
    return refusal.value


def names_on(client):
    return [adapter.name for adapter in client.model_info().adapters]


def test_a_name_picks_its_own_weights(client, tiny_model, folder):
    prompt = fresh_prompt(70)
    client.generate(prompt, **GREEDY)
    for name, path in (("red", "red"), ("team/blue", "blue")):
        answer = client.generate(prompt, model=name, n=2, **GREEDY)
        assert (answer.model, answer.usage.cached_tokens, answer.routes[0].transferred_blocks) == (name, 0, 4)
        beams = client.generate(prompt, model=name, beam_width=2, max_tokens=4, ignore_eos=True, logprobs=0)
        assert beams.usage.cached_tokens == 64
        for choice in (*answer.choices, *beams.choices):
            logits = peft_logits(tiny_model, str(folder / path), [*prompt, *choice.token_ids])[69:-1]
            expected = logits.log_softmax(-1)[range(len(logits)), list(choice.token_ids)]
            got = torch.tensor([each.chosen.logprob for each in choice.logprobs])
            torch.testing.assert_close(got, expected, atol=0.02, rtol=0)


def test_every_route_takes_an_adapters_name(server, client, rest):
    sdk, options = server.openai(), {"model": "red", "temperature": 0}
    base, red = (client.generate(HI, model=name, temperature=0, max_tokens=16).choices[0].text for name in ("", "red"))
    assert base != red
    chat = sdk.chat.completions.create(messages=HI, max_tokens=16, **options)
    assert (chat.model, chat.choices[0].message.content) == ("red", red)
    response = sdk.responses.create(input="Hi", max_output_tokens=16, **options)
    assert (response.model, response.output_text) == ("red", red)
    tokens = rest.whole("/tokenize", {"model": "red", "messages": HI})["tokens"]
    assert "Hi" in rest.whole("/detokenize", {"model": "red", "tokens": tokens})["prompt"]
    chunks = list(sdk.completions.create(prompt=tokens, stream=True, **options))
    assert {chunk.model for chunk in chunks} == {"red"}
    assert (
        "".join(chunk.choices[0].text for chunk in chunks)
        == client.generate(tokens, **options, max_tokens=16).choices[0].text
    )
    with pytest.raises(openai.NotFoundError, match="'green' does not exist"):
        sdk.chat.completions.create(model="green", messages=HI)


def test_adapters_are_listed_without_their_paths(server, client, rest, folder):
    listed = rest.whole("/v1/models")["data"]
    assert [(each["id"], each["parent"]) for each in listed] == [("base", None), ("red", "base"), ("team/blue", "base")]
    assert server.openai().models.retrieve("team/blue").root == "team/blue"
    info = client.model_info()
    assert [adapter.rank for adapter in info.adapters] == [4, 8] and str(folder) not in f"{info}{listed}"


def test_chat_and_batch_choose_adapters(server, client, tmp_path):
    chat = ("chat", "--router", server.address, "--temperature=0", "--max-tokens=8")
    red = client.generate(HI, model="red", temperature=0, max_tokens=8).choices[0].text
    assert baton(*chat, "--model-name=red", "-q", "Hi", check=True).stdout.split() == red.split()
    assert "'green' does not exist" in baton(*chat, "--model-name=green", input="").stderr

    (tmp_path / "in").write_text("\n".join(request_line(i, model=name) for i, name in enumerate(["red", "base", "x"])))
    for _ in range(2):
        ran = baton("batch", "-i", tmp_path / "in", "-o", tmp_path / "out", "--router", server.address, check=True)
    red, base, unknown = (result["response"] for result in results_in(tmp_path / "out"))
    assert (red["body"]["model"], base["body"]["model"], unknown["status_code"]) == ("red", "base", 404)
    assert "2 by an earlier run" in ran.stderr


def test_an_adapter_that_is_overwritten_and_loaded_in_place_shares_nothing_with_the_old(rest, folder):
    prompt, body = fresh_prompt(70), {"lora_name": "live", "lora_path": str(folder / "live")}

    def ask(model, **more):
        answer = rest.whole(COMPLETIONS, {"model": model, "prompt": prompt, **GREEDY, **more})
        return answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    (red, _), (blue, _) = ask("red", cache_salt="apart"), ask("team/blue", cache_salt="apart")
    shutil.copytree(folder / "red", folder / "live")
    assert rest.send(LOAD, body).getresponse().status == 200
    assert [ask("live"), ask("live")] == [(red, 0), (red, 64)]
    shutil.copytree(folder / "blue", folder / "live", dirs_exist_ok=True)
    assert "already been loaded" in rest.refusal(LOAD, body)["message"] and ask("live") == (red, 64)
    assert rest.send(LOAD, body | {"load_inplace": True}).getresponse().status == 200
    assert ask("live") == (blue, 0) and blue != red
    assert rest.send(UNLOAD, {"lora_name": "live"}).getresponse().status == 200
    assert rest.refusal(COMPLETIONS, {"model": "live", "prompt": "Hi"}, 404)["code"] == "model_not_found"
    assert rest.refusal(UNLOAD, {"lora_name": "live"}, 404)["param"] == "lora_name"


def test_a_stream_resumes_only_with_the_content_that_it_began_with(server, client):
    client.load_adapter("moving", "latest")
    progress = Progress(request := build_request("Hi", model="moving", **LONG))
    call = server.stub().GenerateStream(request)
    progress.add(first := next(call))
    call.cancel()
    rest = client.generate(progress.request()).choices[0].token_ids
    assert [*first.choices[0].token_ids, *rest] == client.generate(request, model="team/blue").choices[0].token_ids
    client.load_adapter("moving", "red", replace=True)
    for model in ("moving", "base"):
        assert refusal_of(client.generate, progress.request(), model=model).reason == "ADAPTER_CHANGED"
    client.unload_adapter("moving")


@pytest.mark.parametrize(
    "path", ["../allowed-not", "red/../../allowed-not", "{}-not", "link", "linked-file", "../absent", "{}-absent"]
)
def test_a_path_may_not_leave_the_folder(rest, folder, path):
    error = rest.refusal(LOAD, {"lora_name": "out", "lora_path": path.format(folder)})
    assert error["param"] == "lora_path" and "must lie within" in error["message"]


@pytest.mark.parametrize(
    ("name", "path", "status", "param", "words"),
    [
        ("new", "owner/repository", 404, "lora_path", "not a folder"),
        ("new", "loop", 404, "lora_path", "not a folder"),
        ("new", "x" * 300, 404, "lora_path", "cannot be served"),
        ("new", ".", 400, "lora_path", "no adapter_config.json"),
        ("new", "wide", 400, "lora_path", "rank is 32, and --max-lora-rank is 16"),
        ("red", "wide", 400, "lora_path", "rank is 32"),
        ("new", "red\0", 400, "lora_path", "control characters"),
        ("new", "./" * 600 + "red", 400, "lora_path", "the limit is 1024"),
        ("new", None, 400, "lora_path", "is missing"),
        ("base", "red", 400, "lora_name", "the base model's"),
        ("", "red", 400, "lora_name", "one word"),
        ("two\nlines", "red", 400, "lora_name", "one word"),
        ("n" * 257, "red", 400, "lora_name", "the limit is 256"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_load_that_is_refused_changes_nothing(client, rest, name, path, status, param, words):
    before = client.model_info()
    error = rest.refusal(LOAD, {"lora_name": name, "lora_path": path, "load_inplace": True}, status)
    assert error["param"] == param and words in error["message"] and client.model_info() == before


def test_of_simultaneous_loads_of_one_name_one_succeeds(client):
    with ThreadPoolExecutor(6) as threads:
        loads = [threads.submit(client.load_adapter, "wanted", "red") for _ in range(6)]
    assert sorted(getattr(load.exception(), "reason", "") for load in loads) == ["", *["ADAPTER_ALREADY_LOADED"] * 5]
    client.unload_adapter("wanted")


def test_loading_is_off_without_a_folder(tiny, tiny_rest, folder):
    error = tiny_rest.refusal(LOAD, {"lora_name": "red", "lora_path": str(folder / "red")}, 404)
    assert "--lora-folder" in error["message"] and not names_on(tiny)
    assert refusal_of(tiny.unload_adapter, "red").reason == "ADAPTER_LOADING_OFF"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-modules a={0}/wide", "its rank is 32, and --max-lora-rank is 16"),
        ("--lora-modules a={0}/red a={0}/blue", "has the name 'a' twice"),
        ("--lora-modules a={0}/red --served-model-name base a", "'a' is the base model's"),
        ("--lora-folder {0}/absent", "absent is not a folder"),
    ],
)
def test_a_faulty_flag_stops_the_start_in_one_line(tiny_model, folder, flags, words):
    with Forked("serve", tiny_model, "--prefill-workers=0", "--enable-lora", *flags.format(folder).split()) as server:
        assert server.popen.wait() == 1 and words in server.log.splitlines()[-1]


def test_a_stream_outlives_its_adapters_name_and_moves_to_a_worker_that_joined_later(tiny_model, folder):
    with Fleet(tiny_model, step_s=0.01) as fleet:
        first, later = (fleet.worker("decode", "--enable-lora") for _ in range(2))
        later.kill()
        fleet.router(f"--lora-folder={folder}")
        client = fleet.client()
        client.load_adapter("red", "red")
        expected = client.generate("Hi", model="red", **LONG)
        fleet.restart(later)
        fleet.restart(first)
        stream = Stream(client, "Hi", model="red", **LONG)
        stream.reach(5)
        client.unload_adapter("red")
        assert refusal_of(client.generate, "Hi", model="red").code is Code.NOT_FOUND
        client.load_adapter("red", "blue")
        fleet.busy_decode_worker().kill()
        assert substance(stream.result()) == substance(expected) and stream.result().routes[0].failovers == 1


def test_routers_that_share_a_decode_worker_agree_as_far_as_their_flags_allow(tiny_model, folder):
    with Fleet(tiny_model) as fleet:
        worker = fleet.worker("decode", "--enable-lora")
        flags = (f"--lora-folder={folder}", f"--lora-modules=fixed={folder}/red")
        routers = [fleet.router(*each) for each in (flags, flags, [f"--lora-folder={folder}/red"], flags[1:])]
        one, two, narrow, closed = (fleet.enter_context(Client(router.address)) for router in routers)
        one.load_adapter("a", "red")
        wait_until(lambda: names_on(two) == ["a", "fixed"], "a load to spread")
        two.unload_adapter("fixed")
        two.load_adapter("a", "blue", replace=True)
        two.load_adapter("b", "red")
        wait_until(lambda: names_on(one) == ["a", "b"] and "b" in names_on(narrow), "more changes to spread")
        agreed = two.model_info().adapters
        assert one.model_info().adapters == agreed and names_on(closed) == ["fixed"]
        assert names_on(narrow) == ["b"]

        # Only the routers remember, and then only the new worker does.
        fleet.restart(worker)
        for router in routers:
            router.kill()
        fleet.restart(routers[0])
        assert one.generate("Hi", model="a", **GREEDY).model == "a" and one.model_info().adapters == agreed


def test_an_adapter_goes_only_to_workers_that_can_serve_it(tiny_model, folder):
    with Fleet(tiny_model) as fleet:
        fleet.worker("prefill")
        fleet.worker("decode")
        small, large = (fleet.worker("decode", "--enable-lora", f"--max-lora-rank={rank}") for rank in (4, 8))
        modules = (f"--lora-modules={name}={folder}/{name}" for name in ("red", "blue", "wide"))
        fleet.router(*modules, f"--lora-folder={folder}", "--failover-timeout=1000")
        client = fleet.client()
        ask = functools.partial(client.generate, **GREEDY)
        routes = {name: [ask(fresh_prompt(40), model=name).routes[0] for _ in range(4)] for name in ("blue", "red")}
        assert {(route.decode_worker, route.prefill_worker) for route in routes["blue"]} == {(large.address, "")}
        assert {route.decode_worker for route in routes["red"]} in ({small.address}, {large.address})
        reload = functools.partial(client.load_adapter, replace=True)
        for error in (refusal_of(ask, "Hi", model="wide"), refusal_of(reload, "wide", "wide")):
            assert error.code is Code.FAILED_PRECONDITION and "'wide': its rank is 32" in error.message

        large.kill()
        fleet.wait_for(large, DOWN)
        waiting = Stream(client, "Hi", model="blue", **GREEDY)
        large.start()
        assert waiting.result().routes[0].decode_worker == large.address


def test_a_worker_that_has_yet_to_answer_makes_the_refusal_worth_a_retry(tiny_model, folder):
    with Fleet(tiny_model) as fleet:
        fleet.worker("decode")
        fleet.router(f"--lora-modules=red={folder}/red", f"--decode=127.0.0.1:{free_port()}")
        error = refusal_of(fleet.client().generate, "Hi", model="red")
        assert error.code is Code.UNAVAILABLE and "'red': none was started with --enable-lora" in error.message
