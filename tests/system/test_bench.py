import pytest

from baton.bench.load.workloads import WORDS
from baton.core.errors import StartupError
from tests.bench.commands import measure, run_bench
from tests.certificates import Authority, flags_for
from tests.system.forked import Forked


@pytest.fixture(params=["grpc", "rest"])
def target(request, tiny_server):
    return f"--router={tiny_server.address}" if request.param == "grpc" else f"--url={tiny_server.url}"


@pytest.mark.parametrize("form", ["--chat", "--no-chat"])
def test_a_sweep_is_answered_in_full_and_no_run_warms_the_next(target, form, tmp_path):
    flags = ("--requests=4", "--prompt-tokens=8", "--answer-tokens=9", "--rate=200,inf", "--concurrency=1", form)
    for run in measure(tmp_path, target, *flags, "--prefix-tokens=150"):
        assert (run["answered"], run["answer_tokens"], run["failures"]) == (4, 36, [])
        assert 0.6 < run["cached_share"] < 0.75  # all but the first find the prefix
        assert run["prompt_tokens"] > 4 * 158


def test_refusals_are_named(target, tmp_path):
    (run,) = measure(tmp_path, target, "--requests=2", "--prompt-tokens=2000", status=1)
    assert [(each["kind"].split()[-1], each["count"]) for each in run["failures"]] == [("context_length_exceeded", 2)]
    with pytest.raises(StartupError, match="model_not_found"):
        run_bench(target, "--model=another")


def test_keys_and_certificates_reach_both_apis(tiny_model, tmp_path):
    authority, small = Authority(tmp_path), ("--requests=2", "--prompt-tokens=8", "--answer-tokens=3")
    secured = (*flags_for("ssl", authority.issue("server")), "--ssl-cert-reqs=2", "--api-key=right")
    tls = flags_for("router", authority.issue("caller"))
    with Forked("serve", tiny_model, "--prefill-workers=0", *secured) as server:
        for target, key in ((f"--router={server.address}", "--api-key"), (f"--url={server.url}", "--url-key")):
            assert measure(tmp_path, target, *small, *tls, key, "right")[0]["answer_tokens"] == 6
            with pytest.raises(StartupError, match="invalid_api_key"):
                run_bench(target, *small, *tls, key, "wrong")
            with pytest.raises(StartupError, match=r"not from a trusted authority|certificate verify failed"):
                run_bench(target, *small, "--router-tls", key, "right")
        assert run_bench(f"--router={server.address}", *small, *tls, BATON_API_KEY="right") == 0


def test_a_word_is_a_token(real):
    assert len(real.tokenize("".join(WORDS))) == len(set(WORDS)) == 128
