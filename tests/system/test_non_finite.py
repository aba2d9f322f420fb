"""What a client and an operator see when finite weights give logits that are not."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file

from baton.core.errors import Code, RequestError
from tests.checkpoints import fresh_prompt
from tests.models.test_loading import NORM, edit_tensors
from tests.system.fleet import substance
from tests.system.forked import Forked
from tests.system.rest import COMPLETIONS, Rest
from tests.system.telemetry import Scrape

BAD = 399  # the logits that follow this token overflow
SOUND = {"max_tokens": 6, "ignore_eos": True, "temperature": 0, "logit_bias": {BAD: -100}, "logprobs": 1}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """Only that token has anything in the first hidden dimension, which the last norm multiplies by 3e38."""
    folder = Path(shutil.copytree(tiny_model, tmp_path_factory.mktemp("overflow") / "model"))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][BAD, 0] = 100
    tensors[NORM][0] = 3e38
    edit_tensors(folder, **tensors)
    guessing = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    with Forked("serve", folder, "--split=always", "--served-model-name=m", "--speculative-config", guessing) as server:
        yield server


def prompt_of(length):
    return [token for token in fresh_prompt(length) if token != BAD]


def failures(server):
    return Scrape(server.url)("baton_non_finite_logits_total")


@pytest.mark.parametrize(
    ("tail", "options"),
    [
        ([BAD], {}),
        ([BAD], {"temperature": 0, "logprobs": 2}),
        ([BAD, 5, 6], {"prompt_logprobs": 1}),
        ([BAD], {"beam_width": 2}),
    ],
)
def test_the_request_fails_once_and_is_counted(server, tail, options):
    with server.client() as client:
        prompt, before = prompt_of(70), failures(server)
        sound = substance(client.generate(prompt, **SOUND))
        with pytest.raises(RequestError, match="NaN or infinite") as failure:
            client.generate(prompt + tail, max_tokens=4, **options)
        assert (failure.value.code, failure.value.reason) == (Code.INTERNAL, "NON_FINITE_LOGITS")
        assert failures(server) == before + 1
        assert substance(client.generate(prompt, **SOUND)) == sound
    assert "gave logits that are NaN or infinite" in server.log


def test_rest_gives_500_or_ends_the_stream_after_the_sound_tokens(server, schemas):
    body = {"model": "m", "prompt": prompt_of(70), "max_tokens": 4, "logit_bias": {BAD: 100}}
    assert Rest(server, schemas).refusal(COMPLETIONS, body, status=500)["code"] == "non_finite_logits"
    lines = httpx.post(server.url + COMPLETIONS, json=body | {"stream": True}, trust_env=False).text.splitlines()
    first, last = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))
    assert first["choices"][0]["text"] and last["error"]["code"] == "non_finite_logits"


def test_a_wrong_guess_that_overflows_fails_nothing(server):
    """The guess that follows the prompt's last tokens is the bad one, and the bias makes it wrong."""
    repeated = prompt_of(20)
    with server.client() as client:
        guessed = Scrape(server.url)("vllm:spec_decode_num_draft_tokens_total")
        answer = client.generate([*repeated, 7, BAD, *repeated], **SOUND | {"logit_bias": {7: 100}, "max_tokens": 20})
    assert answer.usage.completion_tokens == 20
    assert Scrape(server.url)("vllm:spec_decode_num_draft_tokens_total") > guessed
