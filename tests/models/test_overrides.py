"""An override gives the model that the same change to config.json would, however either is spelled."""

import json
import shutil

import pytest

from baton.core.errors import StartupError
from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.source import ModelSource
from baton.models.tokenizer import load_tokenizer, read_eos_tokens
from tests.models.families import GEMMA3, LLAMA3, folder_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.fixture
def spec(tmp_path):
    def read(config, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_config(open_model(ModelSource(str(tmp_path), hf_overrides=overrides or {}))).spec

    return read


def old(scaling, theta=500.0):
    return {"model_type": "llama", "rope_theta": theta, "rope_scaling": scaling}


def new(scaling, theta=500.0):
    return {"model_type": "llama", "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": theta}}


@pytest.mark.parametrize("spelling", [old, new])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        (None, OLD_YARN, YARN),
        (LLAMA3, YARN, YARN),
        (OLD_YARN, None, None),
        (YARN, {"factor": 2.0}, YARN | {"factor": 2.0}),
    ],
)
def test_scaling_changes_and_theta_stays(spec, spelling, key, before, change, after):
    assert spec(spelling(before), {key: change}) == spec(new(after)) != spec(spelling(before))


@pytest.mark.parametrize("spelling", [old, new])
def test_theta_changes_and_scaling_stays(spec, spelling):
    assert spec(spelling(YARN), {"rope_theta": 900.0}) == spec(new(YARN, 900.0))


def test_yarn_stretches_the_context_and_its_attn_factor_scales_attention(spec):
    assert spec(new(None), {"rope_scaling": YARN}).max_positions == 4 * 4096
    # This factor, which a published checkpoint has, is chosen to cancel that of YaRN.
    assert spec(new(YARN | {"attn_factor": 0.8782488562869419})).layers[0].rope.scale == pytest.approx(1)


@pytest.mark.parametrize("multimodal", [False, True])
def test_gemma_3_takes_them_into_its_decoder_and_its_full_layers(spec, multimodal):
    def config(**changes):
        text = GEMMA3 | {"num_hidden_layers": 3} | changes
        return {"model_type": "gemma3", "text_config": text} if multimodal else {"model_type": "gemma3_text"} | text

    ropes = GEMMA3["rope_parameters"] | {"full_attention": YARN | {"rope_theta": 5000.0}}
    expected = spec(config(sliding_window=9, rope_parameters=ropes))
    assert spec(config(), {"sliding_window": 9, "rope_scaling": YARN}) == expected
    assert spec(config(), {"text_config": {"sliding_window": 9, "rope_parameters": ropes}}) == expected


def test_end_of_sequence_tokens_follow_the_overrides_as_the_decoder_does(tmp_path):
    path = shutil.copytree(folder_of("Gemma 3 multimodal"), tmp_path / "model")
    config = json.loads((path / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 7
    (path / "config.json").write_text(json.dumps(config))
    for change, expected in [({"sliding_window": 9}, {2, 7}), ({"eos_token_id": 8}, {2, 8})]:
        model = read_config(folder := open_model(ModelSource(str(path), hf_overrides={"text_config": change})))
        assert read_eos_tokens(folder, model, load_tokenizer(folder, model)) == expected


def test_an_override_that_can_have_no_effect_is_named(spec, caplog):
    spec(new(None), {"rope_scalng": YARN, "max_position_embeddings": 99})
    assert len(caplog.records) == 1 and "'rope_scalng'" in caplog.text
    with pytest.raises(StartupError, match="must also give a rope_type"):
        spec(new(None), {"rope_scaling": {"factor": 4.0}})
    with pytest.raises(StartupError, match="RoPE, which it does not use"):
        spec({"model_type": "gpt2"}, {"rope_theta": 5.0})
