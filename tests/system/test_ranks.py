"""Workers of several processes: they start together, answer as one does, and end together."""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.checkpoints import fresh_prompt, save_tiny_model
from tests.system.fleet import DRAINING, Fleet, Stream, free_port, substance
from tests.system.forked import PARALYSING, Forked
from tests.system.hosts import Hosted, two_hosts
from tests.system.processes import BATON, Process, wait_until
from tests.system.refusals import complaints_in, only_complaint
from tests.system.test_failover import LONG
from tests.system.test_lifecycle import gone, refusal

SMALL = ["--kv-cache-memory-bytes=40M", "--max-model-len=1024"]
DIVISIBLE = {"intermediate_size": 102}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("divisible"), **DIVISIBLE)


@pytest.fixture(scope="module")
def plain_router(model):
    """Of a worker of one rank."""
    with Fleet(model, step_s=0) as fleet:
        fleet.worker("decode")
        yield fleet.router().process


@pytest.fixture
def plain(plain_router):
    with plain_router.client() as client:
        yield client


def complaints(process):
    return complaints_in(process.log)


def test_a_grid_answers_as_one_rank_does_and_is_started_again_when_a_rank_dies(model, plain):
    sizes = ["-tp=2", "-pp=2", "--prefill-tensor-parallel-size=1", "--prefill-pipeline-parallel-size=1"]
    with Process("serve", model, "--split=always", *sizes, *SMALL) as server, server.client() as client:
        prompt, options = fresh_prompt(70), LONG | {"max_tokens": 20}
        answer, expected = (each.generate(prompt, **options) for each in (client, plain))
        assert substance(answer) == substance(expected) and answer.routes[0].transferred_blocks == 4
        assert server.log.count("4 ranks (tensor 2 by pipeline 2)") == 1

        everyone = server.children()
        listening = [c for each in everyone for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
        (leader,) = (child for child in everyone if child.cmdline()[4:5] == ["decode"])
        followers = leader.children()
        (victim := max(followers, key=lambda follower: follower.pid)).kill()
        server.logged(rf"rank \d of the decode worker \(pid {victim.pid}\) was killed by SIGKILL; starting another")
        assert gone([leader, *followers])
        assert substance(client.generate(prompt, **options)) == substance(expected)
        everyone = server.children()
    assert gone(everyone)


@pytest.fixture(scope="module")
def shared_fleet(model):
    with Fleet(model) as fleet:
        fleet.worker("decode", "-tp=2"), fleet.worker("decode", "-pp=3")
        fleet.router()
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet
    for worker in shared_fleet.workers:
        if worker.exited:
            shared_fleet.restart(worker)


@pytest.mark.parametrize(
    ("rank", "fault", "words"),
    [
        (1, "kill", r"rank 1 of the decode worker \(pid \d+\) was killed by SIGKILL"),
        (0, "kill", "rank 0 of the decode worker has died"),
        (1, "suspend", r"rank 1 of the decode worker \(pid \d+\) has been silent for 2 s"),
        (0, "suspend", "rank 0 of the decode worker has been silent for 2 s"),
    ],
    ids=["killed follower", "killed leader", "frozen follower", "frozen leader"],
)
def test_a_lost_rank_ends_its_worker_and_the_answer_goes_on_unchanged(fleet, plain, rank, fault, words):
    stream = Stream(fleet.client(), prompt := fresh_prompt(70), **LONG)
    stream.reach(30)
    ranks = (process := fleet.busy_decode_worker().process).ranks()
    getattr(ranks[rank], fault)()
    assert gone(ranks) and process.popen.wait() != 0
    (complaint,) = complaints(process)
    assert re.fullmatch(f"baton decode: {words}", complaint)
    answer = stream.result()
    assert substance(answer) == substance(plain.generate(prompt, **LONG)) and answer.routes[0].failovers == 1


@pytest.mark.parametrize("signalled", [slice(None), slice(1, 2)], ids=["every rank", "one follower"])
def test_sigterm_drains_the_whole_worker(fleet, signalled):
    stream = Stream(fleet.client(), fresh_prompt(5), **LONG)
    stream.reach(5)
    ranks = (worker := fleet.busy_decode_worker()).process.ranks()
    for rank in reversed(ranks[signalled]):
        rank.terminate()
        fleet.wait_for(worker, DRAINING)
    assert stream.result().routes[0].failovers == 0
    assert gone(ranks) and worker.process.popen.wait() == 0 and not complaints(worker.process)


def test_a_step_that_hangs_ends_every_rank(model):
    with Fleet(model) as fleet:
        worker = fleet.worker("decode", "-tp=2", "--step-timeout=1")
        fleet.router()
        ranks = worker.process.ranks()
        Stream(fleet.client(), [5], **LONG, priority=PARALYSING)
        assert gone(ranks) and worker.process.popen.wait() == 1
        assert complaints(worker.process) == [
            "baton decode: a step has passed the --step-timeout of 1 s, so all ranks end"
        ]


def test_ctrl_c_stops_every_rank(fleet):
    for rank in (ranks := (process := fleet.workers[0].process).ranks()):
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.send_signal(signal.SIGINT)
    assert gone(ranks) and process.popen.wait() == 0 and not complaints(process)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_while_the_worker_starts(model, rank):
    with Forked("prefill", model, "-pp=3") as worker:
        ranks = wait_until(lambda: len(ranks := worker.ranks()) == 3 and ranks, "the ranks")
        ranks[rank].kill()
        assert gone(ranks)
        (complaint,) = complaints(worker)
        assert complaint.startswith(f"baton prefill: rank {rank} of the prefill worker")


def test_a_size_that_does_not_divide_the_model(model):
    assert "the sizes that do are 1, 2, 6" in refusal(model, "-tp=1000")


def test_a_failure_of_one_follower_or_of_all_is_told_once(model):
    with socket.create_server(("127.0.0.1", port := free_port())):
        for flag, words in [
            (f"--grpc-port={port - 2}", f"127.0.0.1:{port}: address already in use"),
            ("--kv-cache-memory-bytes=900000G", "--kv-cache-memory-bytes is 900000.0 GiB"),
        ]:
            with Forked("decode", model, "-pp=3", flag) as worker:
                assert worker.popen.wait() == 1
                assert words in only_complaint(worker.log)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([], [], "WORLD_SIZE is 2, but --tensor-parallel-size 1 times --pipeline-parallel-size 1 is 1"),
        (["-tp=2"], ["-pp=2"], "--tensor-parallel-size is 2 on rank 0 and 1 on rank 1"),
        (["-pp=2"], ["-pp=2"], "the digest of the model's files is"),
    ],
    ids=["size", "settings", "weights"],
)
def test_ranks_that_do_not_belong_together(model, tmp_path, first, second, words):
    shutil.copytree(model, tmp_path / "0/model"), save_tiny_model(tmp_path / "1/model", seed=1, **DIVISIBLE)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def start(rank, flags):
        variables = shared | {"RANK": rank}
        return Forked("decode", "./model", *flags, *SMALL, variables=variables, folder=tmp_path / rank)

    with start("0", first) as leader, start("1", second) as follower:
        assert leader.popen.wait() == follower.popen.wait() == 1
        for host in (leader, follower):
            (complaint,) = complaints(host)
            assert words in complaint


@pytest.mark.interop
def test_ranks_on_two_hosts_under_torchrun_until_the_link_is_cut(model, plain_router, tmp_path):
    def answer(run, router):
        files = ["-i", tmp_path / "requests", "-o", results := tmp_path / f"results-{router}"]
        run(BATON, "batch", *files, f"--router={router}")
        return json.loads(results.read_text())["response"]["body"]["choices"]

    body = {"prompt": fresh_prompt(70), "max_tokens": 20, "seed": 5, "logprobs": 2, "ignore_eos": True}
    (tmp_path / "requests").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    flags = [model, "--host=0.0.0.0", *SMALL]
    with two_hosts() as hosts, contextlib.ExitStack() as stack:

        def start(host, command, *arguments, launcher=None):
            return stack.enter_context(Hosted(command, *arguments, host=host, launcher=launcher))

        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={hosts[0].address}"]
        nodes = [
            start(
                host,
                "decode",
                *flags,
                "-tp=2",
                "--grpc-port=7000",
                launcher=[*torchrun, f"--node-rank={n}", "-m", "baton"],
            )
            for n, host in enumerate(hosts)
        ]
        start(hosts[0], "prefill", *flags, "--grpc-port=7100")
        workers = [f"--decode={hosts[0].address}:7000", f"--prefill={hosts[0].address}:7100"]
        router = start(hosts[1], "router", model, *workers, "--split=always")
        nodes[0].logged("2 ranks .* at 10.9.0.1:7000, 10.9.0.2:7001")
        router.worker_address("decode"), router.worker_address("prefill")
        expected = answer(lambda *line: subprocess.run(line, check=True), plain_router.address)
        assert answer(hosts[1].run, router.address) == expected
        router.logged("4 blocks from prefill")

        ranks = [rank for node in nodes for rank in node.children()]
        hosts[1].run("ip", "link", "set", "cable", "down")
        assert gone(ranks)
        for node, other in zip(nodes, (1, 0), strict=True):
            assert f"baton decode: rank {other} of the decode worker has been silent for 5 s" in node.log
