import itertools
import random
from collections import Counter

import pytest

from baton.engine.speculation.cost_model import CostModel
from baton.kernels.cpu import CpuKernels
from benchmarks.driver import Driver
from tests.engine.engines import SIZES, requests, tiny_builder


@pytest.fixture(scope="session")
def expected():
    """The answers to `requests()`, each run alone on a plain engine."""
    with Driver(tiny_builder(CpuKernels), SIZES) as engine:
        return [engine.run([request])[0] for request in requests()]


@pytest.fixture
def random_guessing(monkeypatch):
    """Chooses how much to guess from a seeded generator, since the real choice depends on timing."""
    rng, steps = random.Random(0), itertools.count()

    def choose(_self, odds, spare_rows, _pass_share=0):
        lengths = Counter()
        for index, chances in enumerate(odds if next(steps) % 30 < 20 else ()):
            lengths[index] = min(rng.randint(0, len(list(chances))), spare_rows - lengths.total())
        return +lengths

    monkeypatch.setattr(CostModel, "choose", choose)
