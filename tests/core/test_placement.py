import pytest

from baton.core.placement import Candidate, Split, place

DECODE = [Candidate("d0", "new", 3), Candidate("d1", "old", 1)]
PREFILL = [Candidate("p0", "new", 0), Candidate("p1", "old", 900), Candidate("p2", "old", 500)]


def test_the_least_loaded_workers_that_share_a_fingerprint_are_paired():
    placement = place(500, Split.AUTO, DECODE, PREFILL)
    assert (placement.decode, placement.source.address) == ("d1", "p2")
    assert place(500, Split.ALWAYS, DECODE, PREFILL[:1]).source is None


@pytest.mark.parametrize(
    ("split", "tokens", "splits"),
    [("auto", 64, False), ("auto", 65, True), ("always", 16, False), ("always", 17, True), ("never", 5000, False)],
)
def test_which_prompts_are_split(split, tokens, splits):
    assert bool(place(tokens, Split(split), DECODE, PREFILL).source) == splits
