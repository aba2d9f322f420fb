"""Times the engine on random weights, beside transformers and the card's own ceilings."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.bench.plan.cost import ModelCost
from baton.core.blocks import blocks_for
from baton.core.request import Request, Sampling
from baton.engine import devices
from baton.engine.backends import gpu_kernels
from baton.engine.builder import EngineBuilder
from baton.engine.config import EngineConfig
from baton.engine.sizing import Sizes
from baton.kernels.protocol import Attention, Rows
from benchmarks.adapters import draw_adapter
from benchmarks.driver import Driver
from benchmarks.weights import build_model

Lengths = list[tuple[int, int]]  # each request's tokens in and out
Row = tuple[str, str]

_TRANSFORMERS_BATCH = 32  # for mixed lengths, padded to the longest


@dataclass(frozen=True)
class SpeedChecks:
    device: torch.device
    dtype: str
    model: Mapping[str, int]  # a Llama's sizes
    batches: tuple[int, ...]
    short: int  # tokens in and out, when timing decode
    long: int  # tokens in, when timing prefill and attention
    square: int  # the side of the ceilings' matrices

    def rows(self) -> Iterator[Row]:
        yield "ceiling: copying memory", f"{self._bandwidth / 1e9:,.0f} GB/s, read and written"
        yield "ceiling: matrix product", f"{self._matmul_rate / 1e12:,.0f} TFLOP/s"
        theirs = self._transformers()
        for deterministic in (False, True):
            devices.release_memory(self.device)
            suffix = ", --deterministic" if deterministic else ""
            yield from ((name + suffix, figure) for name, figure in self._ours(deterministic, theirs))

    def _ours(self, deterministic: bool, theirs: Mapping[str, float]) -> Iterator[Row]:
        flags = {"max_num_seqs": self.batches[-1], "max_num_batched_tokens": 4 * self.long}
        config = EngineConfig("", dtype=self.dtype, deterministic=deterministic, **flags)  # type: ignore[arg-type]
        kernels = gpu_kernels(config, self.device)
        spec, weights = build_model(AutoConfig.for_model("llama", **self.model), kernels, getattr(torch, self.dtype))
        builder = EngineBuilder(config, spec, weights, kernels, spec.vocab_size)
        cost = ModelCost(spec)
        token_bytes = builder.kv_shape.block_bytes / builder.kv_shape.block_tokens

        def row(name: str, rate: float, remark: str) -> Row:
            return name, f"{rate:,.0f} tokens/s, {rate / theirs[name]:.1f} times transformers; {remark}"

        for name, cache in (("decode attention", "auto"), ("decode attention, int8 cache", "int8")):
            rate = self._attention_rate(replace(builder, config=replace(config, kv_cache_dtype=cache)))
            yield name, f"{rate / self._bandwidth:.0%} of the bandwidth (target 80%)"
        with Driver(builder, builder.profile(Sizes(4096, 2 * self.long))) as engine:
            engine.run(self._requests([(self.short, 2)]))
            for batch in self.batches:
                rate = _decode_rate(engine, self._requests([(self.short, self.short)] * batch))
                share = rate * (2 * cost.weights_read(batch) / batch + 1.5 * self.short * token_bytes) / self._bandwidth
                yield row(
                    f"decode, batch {batch}", rate, f"{share:.0%} of the bandwidth{' (target 80%)' * (batch == 1)}"
                )
            rate = 4 * self.long / self._time(lambda: engine.run(self._requests([(self.long, 1)] * 4)))
            share = rate * cost.prompt_flops / self._matmul_rate  # attention's own work is not counted
            yield row("prefill", rate, f"{share:.0%} of the product's rate (target 65%)")
            seconds = self._time(lambda: engine.run(self._requests(self._mixed)), repeats=1)
            yield row("mixed lengths", sum(out for _, out in self._mixed) / seconds, "the target is 15 times")
        if not deterministic:
            yield self._adapters(replace(builder, config=replace(config, enable_lora=True)))

    def _adapters(self, builder: EngineBuilder) -> Row:
        lengths = [(self.short, self.short)] * self.batches[1]
        adapters = itertools.cycle([draw_adapter(builder.spec, 16, seed) for seed in range(8)])
        with Driver(builder, Sizes(len(lengths) * blocks_for(2 * self.short), 2 * self.short)) as engine:
            base = _decode_rate(engine, self._requests(lengths))
            rate = _decode_rate(engine, [replace(own, adapter=next(adapters)) for own in self._requests(lengths)])
        return f"decode, batch {len(lengths)}, 8 adapters of rank 16", f"{rate / base:.0%} of the rate without them"

    def _transformers(self) -> dict[str, float]:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would slow transformers down
        config = AutoConfig.for_model("llama", **self.model)
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, self.dtype)).eval()

        def seconds(lengths: Lengths) -> float:
            prompt, new = map(max, zip(*lengths, strict=True))
            ids = torch.randint(config.vocab_size, (len(lengths), prompt), device=self.device)
            mask = torch.tensor([[0] * (prompt - own) + [1] * own for own, _ in lengths], device=self.device)
            settings = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
            return self._time(lambda: model.generate(ids, attention_mask=mask, **settings), repeats=1)

        rates = {}
        steps = max(2, self.short // 4)
        some = self._mixed[:_TRANSFORMERS_BATCH]
        for batch in self.batches:
            first, all_steps = (seconds([(self.short, new)] * batch) for new in (1, 1 + steps))
            rates[f"decode, batch {batch}"] = batch * steps / (all_steps - first)
        rates["prefill"] = 4 * self.long / seconds([(self.long, 1)] * 4)
        return rates | {"mixed lengths": sum(out for _, out in some) / seconds(some)}

    def _attention_rate(self, builder: EngineBuilder) -> float:
        """Bytes of the cache read each second, for one layer of the largest batch, with blocks in no order."""
        batch = self.batches[-1]
        each = blocks_for(self.long)
        shape = builder.kv_shape
        kernels = builder.kernels
        cache = kernels.kv_cache(replace(shape, layers=1), batch * each)
        if shape.scaled:
            cache.data.random_(56, 64)  # any four of these bytes make a plausible scale
        else:
            cache.data.normal_()
        with self.device:
            fields = (torch.tensor(batch), torch.full((batch,), self.long - 1), torch.arange(batch) * each)
            count, positions, starts, tables = (tensor.int() for tensor in (*fields, torch.randperm(batch * each)))
            rows = Rows(count, positions, starts, tables)
            queries = torch.randn(batch, builder.spec.heads * shape.head_dim, dtype=getattr(torch, self.dtype))
        attention = Attention(0, shape.head_dim**-0.5, None)
        return (
            10
            * cache.data.nbytes
            / self._time(lambda: [kernels.attend(queries, attention, cache, rows) for _ in range(10)])
        )

    @functools.cached_property
    def _bandwidth(self) -> float:
        source = torch.randn(8 * self.square**2, device=self.device)
        target = torch.empty_like(source)
        return 10 * 2 * source.nbytes / self._time(lambda: [target.copy_(source) for _ in range(10)])

    @functools.cached_property
    def _matmul_rate(self) -> float:
        a, b, out = torch.randn(3, self.square, self.square, dtype=getattr(torch, self.dtype), device=self.device)
        return 10 * 2 * self.square**3 / self._time(lambda: [torch.mm(a, b.T, out=out) for _ in range(10)])

    @functools.cached_property
    def _mixed(self) -> Lengths:
        draw = random.Random(0).randint
        return [(draw(2, self.long // 2), draw(2, 2 * self.short)) for _ in range(self.batches[-1])]

    def _requests(self, lengths: Lengths) -> list[Request]:
        """The prompts are new each time, so that no cache has them."""
        prompts = [torch.randint(self.model["vocab_size"], (length,)).tolist() for length, _ in lengths]
        return [
            Request(0, prompt, out, Sampling(temperature=0)) for prompt, (_, out) in zip(prompts, lengths, strict=True)
        ]

    def _time(self, work: Callable[[], object], repeats: int = 3) -> float:
        """Returns the median time, after one run that warms up."""
        fence = devices.Fence(self.device)
        moments = []
        for _ in range(1 + repeats):
            work()
            fence.record()
            fence.wait()
            moments.append(time.perf_counter())
        return statistics.median(end - start for start, end in itertools.pairwise(moments))


def _decode_rate(engine: Driver, requests: list[Request]) -> float:
    answers = engine.run(requests)
    # From when the last has begun until the first has ended, all are decoding.
    start = max(answer.times[0] for answer in answers)
    end = min(answer.times[-1] for answer in answers)
    return sum(start < moment <= end for answer in answers for moment in answer.times) / (end - start)
