"""Other families and other real weights, through real processes."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import PROSE, fresh_prompt
from tests.models.families import folder_of
from tests.models.forward import oracle_logits
from tests.system.forked import Forked


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"]
)
def test_real_models_give_transformers_text_and_logprobs(name):
    tokenizer, prompt = AutoTokenizer.from_pretrained(name), PROSE[3000:3700]
    inputs, model = (
        tokenizer(prompt, return_tensors="pt"),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    oracle = model.generate(
        **inputs, do_sample=False, max_new_tokens=32, output_logits=True, return_dict_in_generate=True
    )
    tokens = oracle.sequences[0, inputs["input_ids"].shape[1] :]
    with Forked("serve", name) as server:
        response = server.client().generate(prompt, temperature=0, max_tokens=32, logprobs=0)
        assert ("/chat/" in server.logged("curl .*")[0]) == bool(tokenizer.chat_template)
    choice, expected = response.choices[0], torch.cat(oracle.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    assert response.routes[0].transferred_blocks > 4
    assert (choice.token_ids, choice.text) == (tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True))
    assert [entry.chosen.logprob for entry in choice.logprobs] == pytest.approx(expected.tolist(), abs=0.02)


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3-MoE", "Gemma 3 multimodal", "Phi-4 mini"])
def test_random_models_split_and_in_a_crowd(name):
    prompts, folder = [fresh_prompt(length) for length in (300, 70, 5)], folder_of(name)
    with Forked("serve", folder, "--dtype=float32", "--max-num-batched-tokens=50", "--split=always") as server:
        response = server.client().generate(prompts, seed=0, max_tokens=20, logprobs=0, ignore_eos=True)
    assert [route.transferred_blocks for route in response.routes] == [18, 4, 0]
    for prompt, choice in zip(prompts, response.choices, strict=True):
        padded = [*prompt, *choice.token_ids, *[5] * 64]  # so that transformers takes LongRoPE's long factors too
        logprobs = oracle_logits(folder, padded).log_softmax(1)[len(prompt) - 1 :]
        expected = logprobs[range(20), list(choice.token_ids)].tolist()
        assert [entry.chosen.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-3)


def test_a_vllm_line_with_a_sentence_piece_tokenizer(tiny_model):
    tokenizer, chat = AutoTokenizer.from_pretrained(folder_of("Mistral")), [{"role": "user", "content": "Hi"}]
    flags = ["--max-model-len", "512", "--gpu-memory-utilization", "0.90", "--tokenizer", folder_of("Mistral")]
    with Forked("serve", tiny_model, *flags) as server:
        client, the = server.client(), {"logit_bias": {tokenizer.convert_tokens_to_ids("▁the"): 100}, "max_tokens": 2}
        assert [client.generate(prompt, **the).choices[0].text for prompt in ("Hi", "", chat)] == [
            " the the",
            *["the the"] * 2,
        ]
        assert client.generate(chat, choice=[" the 你"]).choices[0].text == " the 你"
        assert "--gpu-memory-utilization has no effect on a CPU" in server.log
