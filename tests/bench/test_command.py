import json
import signal
import socket
import ssl
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from baton.cli.errors import UsageError
from baton.core.errors import StartupError
from tests.bench.commands import measure, run_bench
from tests.bench.mock_server import MockServer
from tests.certificates import Authority, flags_for
from tests.system.processes import wait_until

SMALL = ("--requests=5", "--prompt-tokens=40", "--answer-tokens=12", "--warm-up=0")


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server


@pytest.fixture
def on_mock(mock, tmp_path):
    return lambda *flags, **expected: measure(tmp_path, "--url", mock.url, *SMALL, *flags, **expected)


@pytest.mark.parametrize("form", ["--chat", "--no-chat"])
@pytest.mark.parametrize(
    ("manner", "prompt_tokens", "note"),
    [
        ("bare", 41, ""),
        ("plain", 41, ""),
        ("merging", 41, "4.0 tokens"),
        ("uncounted", 40, "no usage"),
        ("textless", 41, "12.0 tokens"),
    ],
)
def test_tokens_are_counted_however_they_are_streamed(on_mock, mock, form, manner, prompt_tokens, note):
    (run,) = on_mock(form, "--model", manner)
    assert (run["answered"], run["prompt_tokens"], run["answer_tokens"]) == (5, 5 * prompt_tokens, 60)
    assert [note in each for each in run["notes"] if "generator" not in each] == [True] * bool(note)
    assert {"messages" in body for body in mock.bodies} == {form == "--chat"}
    for record in run["records"] if manner != "textless" else ():
        later_tokens, streaming_ms = 8 if manner == "merging" else 11, record["whole_ms"] - record["first_token_ms"]
        assert record["inter_token_ms"] * later_tokens == pytest.approx(streaming_ms, abs=record["whole_ms"] * 1e-4)


@pytest.mark.parametrize(
    ("manner", "kind"),
    [
        ("busy", "HTTP 429 rate_limit"),
        ("moved", "HTTP 307"),
        ("unstreamed", "not streamed"),
        ("dropped", "cut short"),
        ("unfinished", "cut short"),
        ("aborting", "cut short"),
        ("failing", "stream error worker_lost"),
        ("garbled", "malformed"),
        ("endless", "malformed"),
        ("empty", "empty"),
    ],
)
def test_failures_are_counted_by_kind_and_add_no_tokens(on_mock, mock, capsys, manner, kind):
    mock.good = 2
    (run,) = on_mock("--model", manner, "--first-token-limit-ms=1000000")
    assert [(each["kind"], each["count"]) for each in run["failures"]] == [(kind, 3)]
    assert (run["answered"], run["good_requests"], run["answer_tokens"], len(mock.bodies)) == (2, 2, 24, 5)
    printed = capsys.readouterr().out
    assert f"3 failed with {kind}" in printed and "40%" in printed and "\x1b" not in printed


def test_each_limit_is_kept_with_the_run(on_mock):
    (run,) = on_mock("--first-token-limit-ms=1000000", "--inter-token-limit-ms=900000", "--gap-limit-ms=800000")
    limits = [run["setting"][f"{name}_limit_ms"] for name in ("first_token", "inter_token", "gap")]
    assert (limits, run["good_requests"]) == ([1e6, 9e5, 8e5], 5)


def test_a_run_without_an_answer_is_reported_and_fails(on_mock, tmp_path):
    flags = (
        "--timeout=0.05",
        "--price-per-hour=1",
        "--inter-token-limit-ms=9",
        "--html-file",
        tmp_path / "report.html",
    )
    runs = on_mock("--model=silent", "--rate=500,900", *flags, status=1)
    assert [(run["failures"][0]["kind"], run["first_token_ms"]) for run in runs] == [("timeout", None)] * 2


def test_runs_have_the_same_lengths_and_no_prompt_in_common(on_mock, mock):
    flags = ("--prompt-tokens=20-90", "--answer-tokens=1-9", "--prefix-tokens=50", "--prefixes=2", "--requests=12")
    runs = on_mock(*flags, "--rate=2000,inf", "--concurrency=1") + on_mock(*flags, "--concurrency=1")
    assert [run["setting"]["rate"] for run in runs] == [2000, None, None]
    lengths = [(len(body["prompt"].split()), body["max_tokens"]) for body in mock.bodies]
    assert lengths[:12] * 3 == lengths and len(set(lengths)) > 6
    starts = [{tuple(body["prompt"].split()[:count]) for body in mock.bodies} for count in (8, 50, 58)]
    assert list(map(len, starts)) == [3 * 2, 3 * 2, 3 * 12]


def test_a_trace_keeps_its_times_lengths_and_shared_prefixes(mock, tmp_path):
    rows = [(7000, 1100, 8, [0, 1, 2]), (7010, 1500, 4, [0, 1, 3]), (7040, 600, 1, [0, 4])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    (trace := tmp_path / "t").write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    flags = ("--url", mock.url, "--trace", trace, "--warm-up=0", "--concurrency=1")
    runs = measure(tmp_path, *flags) + measure(tmp_path, *flags, "--rate=100", "--length-scale=0.25")
    assert [[record["due_s"] for record in run["records"]] for run in runs] == [[0, 0.01, 0.04], [0, 0.005, 0.02]]
    prompts = [body["prompt"].split() for body in mock.bodies]
    assert list(map(len, prompts)) == [1100, 1500, 600, 275, 375, 150]
    assert [body["max_tokens"] for body in mock.bodies] == [8, 4, 1, 2, 1, 1]
    for first, other, shared in ((0, 1, 1024), (0, 2, 512), (3, 4, 256), (3, 5, 128), (0, 3, 0)):
        assert [prompts[first][:count] == prompts[other][:count] for count in (shared, shared + 8)] == [True, False]


def test_fields_can_be_added_and_left_out(on_mock, mock):
    on_mock("--no-ignore-eos", "--extra-body", '{"top_k": 5, "stream_options": null}')
    assert mock.bodies[0].keys() == {"model", "prompt", "max_tokens", "temperature", "stream", "top_k"}


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_a_url_may_be_any_that_people_have_at_hand(mock, tmp_path, path):
    (run,) = measure(tmp_path, "--url", mock.url.removesuffix("/v1") + path, *SMALL)
    assert run["setting"]["target"] == mock.url + ("/chat/completions" if "chat" in path else "/completions")


def test_a_key_is_sent_and_never_shown(on_mock, mock, tmp_path):
    mock.key = "right-key"
    on_mock("--url-key=right-key")
    assert "right-key" not in (tmp_path / "runs.json").read_text()
    with pytest.raises(StartupError, match=r"HTTP 401: Bearer \*\*\* is wrong"):
        on_mock("--url-key=wrong-key")


def test_the_routers_key_never_goes_to_a_url(mock):
    assert run_bench("--url", mock.url, *SMALL, BATON_API_KEY="for-baton") == 0
    mock.key = "for-the-url"
    with pytest.raises(StartupError, match=r"HTTP 401.*give its key as --url-key"):
        run_bench("--url", mock.url, "--api-key=for-baton")
    assert run_bench("--url", mock.url, *SMALL, BATON_API_KEY="for-baton", BATON_URL_KEY="for-the-url") == 0
    assert mock.keys_shown == {None, "Bearer for-the-url"}


def test_an_https_url_is_checked_against_the_given_authority(tmp_path):
    tls, server = Authority(tmp_path).issue("both"), MockServer()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca_certs)
    context.load_cert_chain(tls.certfile, tls.keyfile)
    context.verify_mode = ssl.CERT_REQUIRED
    server.socket, url = context.wrap_socket(server.socket, server_side=True), server.url.replace("http", "https")
    with server:
        assert measure(tmp_path, "--url", url, *SMALL, *flags_for("router", tls))[0]["answered"] == 5
        with pytest.raises(StartupError, match=r"TLS: .*certificate verify failed"):
            run_bench("--url", url)


def test_a_server_that_cannot_be_used_stops_the_command_at_once(on_mock, mock):
    with pytest.raises(StartupError, match="HTTP 429"):
        on_mock("--model=busy", "--warm-up=1")
    assert len(mock.bodies) == 1
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for flag in ("--url=http://", "--router="):
            with pytest.raises(StartupError, match=r"unreachable.*start a server"):
                run_bench(f"{flag}127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--rate=1,nan", "'nan' is not a number"),
        ("--rate=0", "'0' is not a number"),
        ("--concurrency=5000", "from 1 to 4096"),
        ("--prompt-tokens=9-3", "nor a range"),
        ("--prefixes=3", "needs --prefix-tokens"),
        ("--length-scale=0.5", "needs --trace"),
        ("--trace=absent.csv", "absent.csv cannot be read"),
        ("--trace=one-time --answer-tokens=5", "--answer-tokens is for made-up requests"),
        ("--trace=one-time --rate=5", "no --rate can space them"),
        ("--trace=one-time --json-file=one-time", "would overwrite"),
        ("--html-file=absent/report.html", "cannot be written"),
        ("--plot one-time", "one-time is not a --json-file"),
        ("--url=ftp://127.0.0.1", "give http"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(mock, tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one-time").write_text('{"timestamp": 3, "input_length": 1, "output_length": 1}\n' * 2)
    with pytest.raises((UsageError, StartupError), match=complaint):
        run_bench("--url", mock.url, *flags.split())
    assert not mock.bodies


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.texts, self.links = [], set(), [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}
        self.links += [value for name, value in attributes if name.endswith(":href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_earlier_files_are_plotted_together_and_their_text_stays_text(on_mock, mock, tmp_path):
    label, files = '"><script>alert($1^$)</script>', [tmp_path / "before.json", tmp_path / "after.json"]
    for file in files:
        mock.good = len(mock.bodies) + 9
        on_mock("--rate=500,1000", "--label", label, "--model=busy")
        (tmp_path / "runs.json").rename(file)
    assert run_bench("--plot", *files, "--html-file", tmp_path / "report.html") == 0
    page = Page(tmp_path / "report.html")
    assert {f"{label} ({file.stem}), {rate}/s" for file in files for rate in (500, 1000)} < {*page.texts}
    assert "As the load grows" in page.texts and any("<b>slow</b>" in text for text in page.texts)
    assert page.tags.count("svg") == 9 and page.tags.count("tr") == 2 + 4
    assert "script" not in page.tags and not page.attributes & {"src", "href"}
    assert page.links and all(link.startswith("#") for link in page.links)
    assert any(text.startswith(f"{label} (before): ") and text.endswith(" at 500") for text in page.texts)  # a tooltip


def test_ctrl_c_keeps_what_was_measured_and_nothing_needs_torch_or_matplotlib(mock, tmp_path):
    mock.good, file = 5 + 3, tmp_path / "runs.json"
    program = "import sys; sys.modules.update(torch=None, matplotlib=None); from baton.cli.main import main; main()"
    flags = ["--url", mock.url, *SMALL, "--model=silent", "--concurrency=2,1,4", "--json-file", file]
    with subprocess.Popen([sys.executable, "-c", program, "bench", *flags], stdout=subprocess.PIPE, text=True) as bench:
        wait_until(lambda: len(mock.bodies) > mock.good or bench.poll() is not None, "a request that hangs")
        bench.send_signal(signal.SIGINT)
        assert "stopped after 3 of 5 requests; the 1 in flight" in bench.communicate()[0]
    assert bench.returncode == 130
    assert [(run["answered"], run["failures"]) for run in json.loads(file.read_text())["runs"]] == [(5, []), (3, [])]
