"""What the GPU's runner does that is not CUDA, on the CPU's exact kernels: padding, overlap, retries and sizing."""

import copy
import random
import threading
from array import array
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from baton.core.errors import StartupError
from baton.core.request import Request, Sampling
from baton.core.step import Step
from baton.engine import devices
from baton.engine.builder import EngineBuilder
from baton.engine.config import EngineConfig
from baton.engine.forward import buckets_for
from baton.engine.input_batch import InputBatch
from baton.engine.logits_processor import LogitsProcessor
from baton.engine.sizing import GpuMemory, Sizes
from baton.kernels.cpu import CpuKernels
from baton.kernels.shared_memory import SharedMemory, create_file
from benchmarks.adapters import draw_adapter
from benchmarks.driver import Driver
from benchmarks.weights import build_model
from tests.checkpoints import TINY_SIZES
from tests.kernels.backends import NATIVE

SIZES = Sizes(blocks=400, max_model_len=1024)


class LikeAGpu(CpuKernels):
    """Is given padded steps, two at a time, and runs out of memory on those of over `most_rows` rows."""

    pads, most_rows = True, None
    device = torch.device("cpu", 0)  # to which torch copies, as if it had memory of its own

    def capture(self, compute):
        return super().capture(compute) if self.graphs else compute

    def embed(self, ids, *rest, **options):
        if self.most_rows is not None and len(ids) > self.most_rows:
            raise torch.OutOfMemoryError
        return super().embed(ids, *rest, **options)


def blueprint(kind, graphs=True, **flags):
    torch.manual_seed(0)
    kernels = kind(NATIVE[0], 1, SharedMemory(create_file()))
    kernels.graphs = graphs
    spec, weights = build_model(AutoConfig.for_model("llama", **TINY_SIZES), kernels, torch.bfloat16)
    flags = {"max_num_batched_tokens": 700, "max_num_seqs": 20} | flags
    return EngineBuilder(EngineConfig("", **flags), spec, weights, kernels, spec.vocab_size)


class Alternating:
    """A grammar that allows even and odd tokens in turn, so it must have heard of each token before the next mask."""

    def __init__(self):
        self.last = 1

    def mask(self):
        return (b"\x55" if self.last % 2 else b"\xaa") * 60

    def advance(self, token):
        self.last = token

    def fork(self):
        return copy.copy(self)


def requests():
    rng, made = random.Random(0), []
    for seed in range(30):
        sampling = Sampling(seed=seed, temperature=rng.choice([0, 1]), frequency_penalty=rng.choice([0, 2]))
        prompt = rng.choices(range(400), k=rng.choice([1, 3, 17, 90, 600]))
        extras = {"grammar": rng.choice([None, Alternating()]), "score_from": rng.choice([0, 0, len(prompt) // 2])}
        made.append(Request(0, prompt, rng.randint(1, 30), sampling, 0, frozenset(range(20)), seed % 3, **extras))
    return made


@pytest.fixture(scope="module")
def expected():
    with Driver(blueprint(CpuKernels), SIZES) as engine:
        return [engine.run([request])[0] for request in requests()]


@pytest.mark.parametrize(("graphs", "blocks"), [(True, 400), (False, 400), (True, 45)])
def test_padded_and_overlapped_steps_give_the_answers_of_plain_ones(expected, graphs, blocks):
    with Driver(blueprint(LikeAGpu, graphs), replace(SIZES, blocks=blocks)) as engine:
        assert engine.run(requests()) == expected


@pytest.mark.parametrize(("graphs", "most_rows"), [(True, None), (False, 4)])
def test_adapters_that_share_steps_and_take_turns_in_the_slots_answer_as_they_do_alone(expected, graphs, most_rows):
    plan = blueprint(LikeAGpu, graphs, enable_lora=True, max_loras=3, max_lora_rank=40)
    adapters = [None, *(draw_adapter(plan.spec, rank, seed=rank) for rank in (1, 4, 8, 16, 17))]

    def mixed():
        return [replace(request, adapter=adapters[i % 6]) for i, request in enumerate(requests())]

    with Driver(blueprint(CpuKernels, enable_lora=True, max_loras=1, max_lora_rank=17), SIZES) as engine:
        alone = [engine.run([request])[0] for request in mixed()]
    assert [own == base for own, base in zip(alone, expected, strict=True)] == [i % 6 == 0 for i in range(30)]
    with Driver(plan, SIZES) as engine:
        plan.kernels.most_rows = most_rows
        assert engine.run(mixed()) == alone


def test_a_step_reaches_a_device_by_a_copy():
    batch = InputBatch(4, 2, 8, LikeAGpu.device)
    (step := Step()).add_rows([5, 6], 30, array("i", [7, 3]))
    batch.load(step)
    batch._staging.zero_()  # as the next step may, while this one runs
    inputs, _ = batch.views(2, 1)
    assert inputs.token_ids.tolist() == [5, 6] and inputs.rows.block_tables[:2].tolist() == [7, 3]


def test_a_step_is_launched_before_the_result_of_the_last_is_known(monkeypatch):
    plan, launched, overlaps = blueprint(LikeAGpu, graphs=False), threading.Semaphore(0), []
    with Driver(plan, SIZES) as engine:
        embed, advance = plan.kernels.embed, LogitsProcessor.advance
        plan.kernels.embed = lambda *arguments: (launched.release(), embed(*arguments))[1]

        def hold_the_first_result(steering, tokens):
            if not overlaps:
                overlaps.append(launched.acquire(timeout=30) and launched.acquire(timeout=30))
            return advance(steering, tokens)

        monkeypatch.setattr(LogitsProcessor, "advance", hold_the_first_result)
        engine.run([Request(0, [5], 3)])
    assert overlaps == [True]


@pytest.mark.parametrize(("graphs", "most_rows"), [(True, 0), (False, 4)])
def test_a_step_that_runs_out_of_memory_is_counted_and_computed_in_parts(expected, graphs, most_rows, caplog):
    with Driver(plan := blueprint(LikeAGpu, graphs), SIZES) as engine:
        plan.kernels.most_rows = most_rows  # a graph allocates nothing
        assert engine.run(requests()) == expected
        assert engine.load.memory_retries == caplog.text.count("ran out of GPU memory") > 0


def test_without_memory_for_one_token_the_engine_stops_and_names_the_flag():
    with Driver(plan := blueprint(LikeAGpu, graphs=False), SIZES) as engine:
        plan.kernels.most_rows = 0
        with pytest.raises(StartupError, match="lower --gpu-memory-utilization"):
            engine.run([Request(0, [5, 6, 7], 3)])


def test_running_out_of_memory_in_the_warm_up_names_the_flag():
    (plan := blueprint(LikeAGpu)).kernels.most_rows = 600
    with pytest.raises(StartupError, match="a step of 700 tokens; lower --max-num-batched-tokens"):
        plan.build(SIZES)


def test_the_pool_gets_what_the_largest_step_leaves(monkeypatch):
    plan, rows = blueprint(LikeAGpu, gpu_memory_utilization=0.5), [0]
    embed = plan.kernels.embed
    plan.kernels.embed = lambda ids, *rest: (rows.append(len(ids)), embed(ids, *rest))[1]
    monkeypatch.setattr(devices, "gpu_memory", lambda _: GpuMemory(2 << 30, 2 << 30, peak=max(rows) << 20))
    assert plan.profile(SIZES) == Sizes(((1024 - 700) << 20) // plan.kv_shape.block_bytes, 1024)


def test_buckets_end_at_the_largest_step():
    assert buckets_for(20, pads=True) == [1, 2, 4, 8, 16, 20] and buckets_for(16, pads=True) == [1, 2, 4, 8, 16]
    assert buckets_for(8192, pads=True)[-1] == 512 and buckets_for(8192, pads=False) == [8192]
