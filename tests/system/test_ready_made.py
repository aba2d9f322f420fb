"""A checkpoint that GPTQModel wrote, through real processes."""

import shutil

import pytest

from tests.checkpoints import fresh_prompt, tiny_tokenizer
from tests.models.ready_made.compare import Expected
from tests.models.ready_made.write import HERE
from tests.system.forked import Forked


def test_an_act_order_checkpoint_is_served_split_with_the_librarys_logprobs(tmp_path):
    tiny_tokenizer().save_pretrained(folder := shutil.copytree(HERE / "gptq-act-order", tmp_path / "model"))
    expected, prompt = Expected(folder), fresh_prompt(70)
    with Forked("serve", str(folder), "--split=always") as server, server.client() as client:
        prompts = [expected.tokens[:length] for length in range(1, 1 + len(expected.tokens))]
        first = client.generate(prompts, temperature=0, max_tokens=1, logprobs=0).choices
        split = client.generate([prompt], temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    with Forked("serve", str(folder), "--split=never") as server, server.client() as client:
        whole = client.generate([prompt], temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)

    rows = expected.logits.log_softmax(1).tolist()
    logprobs = [row[choice.token_ids[0]] for row, choice in zip(rows, first, strict=True)]
    assert [choice.logprobs[0].chosen.logprob for choice in first] == pytest.approx(logprobs, abs=0.1)
    assert [response.routes[0].transferred_blocks for response in (split, whole)] == [4, 0]
    assert split.choices == whole.choices
