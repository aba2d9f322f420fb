"""--quantization, through real processes."""

from tests.checkpoints import fresh_prompt
from tests.system.fleet import Fleet, Stream, substance
from tests.system.test_lifecycle import refusal

OPTIONS = {"max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 2, "n": 3}


def test_a_quantized_answer_is_the_same_split_batched_and_failed_over(tiny_model, tiny):
    with Fleet(tiny_model) as fleet:
        for role in ("decode", "decode", "prefill"):
            fleet.worker(role, "--quantization=int4")
        fleet.router(), fleet.workers[0].process.logged("int4 and int8 weights")
        client, prompt = fleet.client(), fresh_prompt(100)
        stream = Stream(client, prompt, **OPTIONS)
        stream.reach(30)
        fleet.busy_decode_worker().kill()
        answer = stream.result()
        assert answer.routes[0].transferred_blocks and answer.routes[0].failovers and client.model_info().exact
        fleet.workers[2].kill()
        alone = client.generate(prompt, **OPTIONS | {"n": 1}, cache_salt="afresh")
        assert alone.choices[0] == answer.choices[0] and not alone.routes[0].transferred_blocks
    plain = tiny.generate(prompt, **OPTIONS)
    assert plain.fingerprint != answer.fingerprint and substance(plain) != substance(answer)


def test_a_scheme_that_is_not_there_is_refused_by_name(tiny_model):
    assert "Baton lacks 'bitsandbytes'" in refusal(tiny_model, "-q", "bitsandbytes")
    assert "--quantization awq is for a checkpoint in that format" in refusal(tiny_model, "--quantization=awq")
