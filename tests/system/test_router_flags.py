"""--seed, --max-logprobs and --max-log-len, on real routers."""

import pytest

from baton.client import RequestError
from tests.system.fleet import Fleet


@pytest.fixture(scope="module")
def routers(tiny_model):
    flags = ("--max-logprobs=3", "--enable-log-requests", "--max-log-len=14")
    with Fleet(tiny_model) as fleet:
        fleet.worker("decode")
        yield [fleet.router(f"--seed={seed}", *flags).process for seed in (5, 5, 6, 7)]


def two_answers(router):
    with router.client() as client:
        answers = [client.generate("Tell me", max_tokens=12, temperature=2) for _ in range(2)]
    return [list(answer.choices[0].token_ids) for answer in answers]


def test_a_routers_seed_repeats_a_series_of_different_answers(routers):
    first, same, other = map(two_answers, routers[:3])
    assert first == same != other
    assert first[0] != first[1]


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
def test_a_lower_limit_on_logprobs_holds(routers, field):
    with routers[3].client() as client:
        assert client.generate("a b", max_tokens=1, **{field: 3}).usage.completion_tokens == 1
        with pytest.raises(RequestError, match="from 0 to 3"):
            client.generate("a b", max_tokens=1, **{field: 4})


def test_a_logged_request_is_cut_at_the_limit(routers):
    two_answers(routers[3])
    routers[3].logged(r'request: \{"text": "Tell request_id=')
