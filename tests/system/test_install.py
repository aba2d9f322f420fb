"""Installs of the last commit, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from baton.v1 import inference_pb2 as pb
from tests.checkpoints import REAL_MODEL, ROOT
from tests.models.families import folder_of
from tests.models.forward import oracle_logits
from tests.system.processes import Process, request_for
from tests.uv import uv

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

DAYS = request_for("Monday, Tuesday, Wednesday, " * 20 + "Monday, Tuesday,", 1)


def run(*line, **options):
    subprocess.run(list(map(str, line)), check=True, **options)


def install(environment, *requirements, **options):
    """Returns the environment's `baton`."""
    run(sys.executable, "-m", "venv", environment)
    run(
        environment / "bin/pip",
        "install",
        "--quiet",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
        *requirements,
        **options,
    )
    return environment / "bin/baton"


def serve(baton):
    with Process("serve", REAL_MODEL, program=baton, cwd=baton.parent) as server:
        response = server.stub().Generate(DAYS)
        assert response.choices[0].text == " Wednesday" and response.routes[0].transferred_blocks
        return server.stub().GetModelInfo(pb.GetModelInfoRequest()).exact, server.log


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, which tests that too."""
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, clone)
    run(sys.executable, "-m", "build", cwd=clone)
    return next(clone.glob("dist/*.whl"))


def test_a_wheel_a_git_url_and_an_install_without_a_compiler_all_serve(wheel, tmp_path):
    exact, _ = serve(install(tmp_path, f"{wheel}[all]"))
    assert exact

    from_git = ("--force-reinstall", "--no-deps", "--no-cache-dir", f"git+file://{ROOT}")
    exact, _ = serve(install(tmp_path, *from_git))
    assert exact

    exact, log = serve(install(tmp_path, *from_git, env=os.environ | {"CC": "false", "CXX": "false"}))
    assert not exact and "native kernels were not built" in log


def test_a_router_needs_neither_torch_nor_the_web_stack(wheel, tmp_path, real_server):
    baton = install(tmp_path, f"{wheel}[router]")
    assert not [path for name in ("torch", "fastapi") for path in tmp_path.glob(f"lib/*/site-packages/{name}")]
    workers = [f"--{role}={real_server.worker_address(role)}" for role in ("prefill", "decode")]
    with Process("router", REAL_MODEL, *workers, program=baton, cwd=tmp_path) as router:
        router.worker_address("decode")
        assert router.stub().Generate(DAYS).choices[0].text == " Wednesday"

    result = subprocess.run([baton, "serve", REAL_MODEL], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "baton serve: torch is not installed; add Baton's [all] extra: pip install '.[all]'\n"


@pytest.fixture(scope="module")
def oldest(wheel, tmp_path_factory):
    """A `baton` with the lowest version of each dependency. Its torch is the index's own, so on Linux it has CUDA."""
    environment = tmp_path_factory.mktemp("oldest")
    uv("venv", "--python", sys.executable, environment)
    into = ("pip", "install", "--python", environment)
    uv(*into, "--resolution=lowest-direct", "--only-binary=:all:", "--requirement=pyproject.toml", "--extra=all")
    uv(*into, "--no-deps", wheel)
    return environment / "bin/baton"


def test_the_lowest_versions_serve_both_apis(oldest):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "capital", "parameters": schema}}]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with Process("serve", REAL_MODEL, "--split=always", program=oldest, cwd=oldest.parent) as server:
        response = server.stub().Generate(DAYS)
        assert response.choices[0].text == " Wednesday" and response.routes[0].transferred_blocks
        options = {"model": REAL_MODEL, "messages": messages, "temperature": 0, "max_tokens": 40}
        chat = server.openai().chat.completions
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chat.create(stream=True, **options))
        message = chat.create(tools=tools, tool_choice="required", **options).choices[0].message
        assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Paris"}
        for path in ("health", "metrics", "openapi.json"):
            with urllib.request.urlopen(f"{server.url}/{path}") as page:
                assert page.status == 200


def test_the_lowest_versions_read_experts_and_a_tokenizer_that_is_declared_as_llamas(oldest, tmp_path):
    folder = Path(shutil.copytree(folder_of("Qwen3-MoE"), tmp_path / "model"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizerFast"}))
    text = "the License of the Work"
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    with Process("serve", folder, "--dtype=float32", "--split=never", program=oldest, cwd=tmp_path) as server:
        assert server.stub().Detokenize(pb.DetokenizeRequest(token_ids=prompt[1:])).text == text
        (entry,) = server.stub().Generate(request_for(text, 1)).choices[0].logprobs
    expected = oracle_logits(folder_of("Qwen3-MoE"), prompt).log_softmax(1)[-1].max().item()
    assert entry.chosen.logprob == pytest.approx(expected, abs=1e-3)


def test_mistral_common_does_not_take_over_a_folder_with_both_tokenizers(wheel, tmp_path):
    uv("venv", "--python", sys.executable, tmp_path / "environment")
    into = ("pip", "install", "--python", tmp_path / "environment")
    uv(*into, "--constraint=constraints.txt", f"{wheel}[router]")
    uv(*into, "mistral-common==1.13.1")
    folder = Path(shutil.copytree(folder_of("Mistral"), tmp_path / "model"))
    shutil.copy(min(tmp_path.glob("environment/**/mistral_common/data/tekken_*.json")), folder / "tekken.json")
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("the Work").ids
    with (
        Process("decode", folder_of("Mistral")) as decode,
        Process("router", folder, f"--decode={decode.address}", program=tmp_path / "environment/bin/baton") as router,
    ):
        router.worker_address("decode")
        assert router.stub().Tokenize(pb.TokenizeRequest(text="the Work")).token_ids == expected
