"""`baton serve` starts cleanly or says why not, and leaves nothing behind."""

import os
import signal
import socket
import subprocess

import psutil
import pytest

from tests.system.processes import BATON, Process, wait_until


def gone(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_until(lambda: not any(map(running, processes)), "the workers to exit", patience_s=20)


@pytest.mark.parametrize("ready", [False, True], ids=["while starting", "while serving"])
@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM", "SIGKILL"])
def test_no_process_is_left_behind(tiny_model, how, ready):
    with Process(
        "serve", tiny_model, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    ) as server:
        if ready:
            server.logged("curl http")
        wait_until(lambda: sum("--grpc-port=0" in child.cmdline()[5:] for child in server.children()) == 2, "workers")
        workers = server.children()
        assert sorted(worker.cmdline()[4] for worker in workers) == ["decode", "prefill"]
        if how == "Ctrl-C":
            os.killpg(server.popen.pid, signal.SIGINT)
        else:
            server.popen.send_signal(getattr(signal, how))
        status = server.popen.wait(30)
        assert gone(workers)
        if ready and how != "SIGKILL":
            assert status == 0


def test_the_server_outlives_its_prefill_worker_but_ends_with_its_decode_worker(tiny_model):
    with Process("serve", tiny_model) as server:
        server.logged("curl http")
        workers = server.children()
        workers[1].kill()
        server.logged("the prefill worker .* serving goes on")
        assert server.client().generate([5] * 100, max_tokens=1).routes[0].computed_tokens == 100
        workers[0].kill()
        assert server.popen.wait(30) == 1 and gone(workers)
        assert server.log.endswith(f"worker (pid {workers[0].pid}) was killed by SIGKILL\n")


def refusal(*arguments):
    line = [BATON, "serve", "--port=0", "--grpc-port=0", *arguments]
    result = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode != 0 and not result.stdout
    (message,) = result.stderr.splitlines()
    return message


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port(tiny_model, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: address already in use; change {flag}" in refusal(tiny_model, f"{flag}={port}")


@pytest.mark.parametrize("name", ["no-such/model", "./missing", "not a name"])
def test_a_wrong_model_name(name):
    assert refusal(name).startswith(f"baton serve: {name} is ")


def test_too_little_memory(tiny_model):
    assert "--kv-cache-memory-bytes is 900000.0 GiB, but" in refusal(tiny_model, "--kv-cache-memory-bytes=900000G")


def test_a_bad_flag(tiny_model):
    assert "--host is empty" in refusal(tiny_model, "--host=")
    assert "--max-num-seqs: '0' is not a whole number from 1" in refusal(tiny_model, "--max-num-seqs=0")
