"""vLLM's flags are known by their exact names, and any other name is an error, whichever source it comes from."""

import json
import re
import shlex
from pathlib import Path

import pytest

from baton.cli import vllm_flags, vllm_renames
from baton.cli.errors import UsageError
from baton.engine.speculation.config import SpeculationConfig, read_speculation
from tests.cli.test_settings import read

# Every flag of `vllm serve` and `vllm run-batch` in ten versions from 0.6.6 to 0.32, with VALUE if it takes one.
VLLM_LINES = Path(__file__).with_name("vllm_flags.txt").read_text().splitlines()


@pytest.fixture(params=["arguments", "file", "variables"])
def serve(request, tmp_path):
    """Reads the settings of `baton serve` from one kind of source. A switch is True, and JSON is a dict."""

    def from_source(flags):
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in flags.items()}
        if request.param == "file":
            (tmp_path / "flags.yaml").write_text(json.dumps(flags))
            return read(f"serve m --config {tmp_path}/flags.yaml")
        if request.param == "variables":
            return read("serve m", **{f"BATON_{name.upper().replace('-', '_')}": texts[name] for name in flags})
        words = [f"--{name}" if flags[name] is True else f"--{name} {shlex.quote(texts[name])}" for name in flags]
        return read(f"serve m {' '.join(words)}")

    return from_source


def test_each_of_vllms_flags_is_known_and_takes_a_value_if_it_does_there():
    for line in VLLM_LINES:
        try:
            settings, _ = read(f"serve {line.replace('VALUE', '1')} --model m")
        except UsageError as error:
            assert not re.search("no flag|neither a flag|expected one", str(error)), line
        else:
            assert settings.model == "m"
            assert line.endswith("VALUE") or read(f"serve {line} m")[0].model == "m"


def test_no_other_name_passes_for_vllms():
    ours = {name.partition(".")[0] for name in vllm_flags.NAMES | vllm_renames.NAMES}
    assert ours <= {line.split()[0].removeprefix("--") for line in VLLM_LINES}
    assert set(vllm_flags.SHORT_NAMES.values()) | vllm_flags.ADVICE.keys() <= vllm_flags.NAMES


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("enable-auth", True, "did you mean .*api.key"),
        ("enable-tls", True, "did you mean .*ssl.certfile"),
        ("allowed-ips", "10.0.0.0/8", "use a firewall"),
        ("disable-prefix-caching", True, "did you mean (--no-enable-prefix-caching|BATON_ENABLE_PREFIX_CACHING=false)"),
        ("enable-chunked-prefil", True, "did you mean .*enable.chunked.prefill"),
        ("disable-chunked-prefill", True, "did you mean .*enable.chunked.prefill"),
        ("request-timeout", "5", ""),
        ("rate-limit-config", {"rpm": 1}, ""),
        ("auth-backend", "ldap", ""),
        ("trust-proxy", True, ""),
        ("use-https", True, "ssl.certfile"),
        ("spec-token", "3", "spec.tokens"),
    ],
)
def test_a_name_that_only_looks_like_vllms_is_an_error(serve, name, value, advice):
    with pytest.raises(
        UsageError, match=f"(?i)(no flag --{name}|{name.replace('-', '_')} stands for no flag).*{advice}"
    ):
        serve({name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("chat-template-content-format", "openai"),
        ("device-ids", "2,3"),
        ("enable-return-routed-experts", True),
        ("grpc", True),
        ("guided-decoding-backend", "xgrammar:disable-any-whitespace"),
        ("guided-decoding-disable-any-whitespace", True),
        ("h11-max-header-count", "16"),
        ("max-num-queued-tokens", "8192"),
        ("nnodes", "2"),
        ("spec-decoding-acceptance-method", "typical_acceptance_sampler"),
        ("structured-outputs-config", {"disable_any_whitespace": True}),
        ("structured-outputs-config", {"backend": "guidance", "disable_additional_properties": True}),
        ("structured-outputs-config", {"enable_in_reasoning": True}),
        ("structured-outputs-config", {"no_such_key": False}),
        ("structured-outputs-config", "xgrammar"),
        ("tokenizer-mode", "deepseek_v32"),
        ("worker-cls", "my.Worker"),
    ],
)
def test_what_changes_answers_or_guards_the_server_is_refused_by_name(serve, name, value):
    key = f".{list(value)[-1]}" if isinstance(value, dict) else ""
    with pytest.raises(UsageError, match=f"--{name}{key}"):
        serve({name: value})


def test_a_value_that_asks_for_nothing_gets_a_warning(serve):
    structured = {"backend": "xgrammar", "disable_any_whitespace": False}
    flags = {"tokenizer-mode": "mistral", "swap-space": "4", "structured-outputs-config": structured}
    settings, warnings = serve(flags)
    assert settings == serve({})[0] and len(warnings) == 4


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"spec-method": "ngram", "spec-tokens": "3"}, SpeculationConfig(3)),
        ({"spec-model": "7", "speculative-config": {"quantization": "int8"}}, SpeculationConfig(4, "7", None, "int8")),
        (
            {"speculative-model": "[ngram]", "num-speculative-tokens": "5", "ngram-prompt-lookup-max": "4"},
            SpeculationConfig(5, prompt_lookup_max=4),
        ),
        ({"speculative-model": "None"}, None),
    ],
)
def test_the_short_forms_of_speculation_work(serve, flags, expected):
    settings, warnings = serve(flags)
    assert (read_speculation(settings.speculative_config), warnings) == (expected, [])


def test_flags_that_baton_has_under_another_name_work(serve):
    settings, warnings = serve({"max-num-queued-reqs": "9", "structured-outputs-config": {"reasoning_parser": "qwen3"}})
    assert (settings.max_requests, settings.reasoning_parser, warnings) == (9, "think", [])


@pytest.mark.parametrize("limit", ["100", "-1"])
def test_the_limit_on_logprobs_cannot_be_raised(serve, limit):
    settings, (warning,) = serve({"max-logprobs": limit})
    assert settings.max_logprobs == 20 and "cannot be raised above 20" in warning


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace affects answers"),
        ("serve m --auth-config.token=1", "no flag --auth-config"),
        ("serve m --no-enable-auth", "no flag --no-enable-auth"),
        ("serve m --no-exclude-tools-when-tool-choice-none", "affects answers"),
        ("serve m --swap-space 4 stray", "'stray' is neither a flag"),
        ("serve m --middleware", "--middleware: expected one argument"),
        ("decode m --no-enable-prefix-caching", "give it to the router"),
        ("gateway --no-enforce-eager", "no flag --no-enforce-eager here, only on `baton serve`"),
        ("decode m --ssl-certfile f", "workers take --cluster-certfile"),
    ],
)
def test_faulty_lines(line, message):
    with pytest.raises(UsageError, match=message):
        read(line)


def test_a_shared_file_gives_a_renamed_flag_only_to_the_services_that_have_it(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("spec-method: ngram\nmax-num-queued-reqs: 9")
    assert read(f"decode m --config {file}")[0].speculative_config == {"method": "ngram"}
    assert read(f"router m --decode d:1 --config {file}")[0].max_requests == 9
    assert read(f"gateway --config {file}")[1] == read(f"chat --config {file}")[1] == []


def test_a_line_of_run_batch_starts_unchanged():
    assert len(read("batch -i a -o b --model m --disable-log-stats --enable-metrics --max-log-len 0")[1]) == 3


def test_a_harmless_flag_of_another_service_gets_a_warning():
    settings, warnings = read("router m --decode d:1 --enable-lora --lora-modules a=b --spec-method ngram")
    assert len(settings.lora_modules) == 1 and len(warnings) == 2
    assert len(read("decode m --enable-prefix-caching")[1]) == 1
