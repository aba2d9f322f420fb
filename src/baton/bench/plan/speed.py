"""How long a worker's step takes: its bytes over the bandwidth, or its operations over the rate, whichever is more."""

from dataclasses import dataclass

from baton.bench.plan.hardware import Hardware
from baton.bench.plan.work import Work
from baton.engine.config import EngineConfig
from baton.models.spec import ModelSpec


@dataclass(frozen=True)
class Speed:
    hardware: Hardware
    config: EngineConfig
    spec: ModelSpec
    work: Work
    weight_bytes: int  # of the whole model
    token_bytes: float  # of KV, likewise

    @property
    def lanes(self) -> int:
        """A pipeline has a step in each stage. On a host the stages divide the same cores."""
        return self.config.pipeline_parallel_size if self.hardware.is_gpu else 1

    def step_s(self, streams: int, context: float, prompt: float = 0, prompt_context: float = 0) -> float:
        """For a token of each of `streams`, and `prompt` tokens of a prompt. The contexts are their mean positions."""
        hardware, work, rows = self.hardware, self.work, streams + prompt
        devices = self.config.tensor_parallel_size if hardware.is_gpu else 1
        bandwidth = devices * hardware.bandwidth * hardware.bandwidth_share
        flops = devices * hardware.flops * hardware.flops_share
        products_s = max(
            self.weight_bytes * work.weights_read(rows) / work.weights / bandwidth,
            (streams * work.token_flops + prompt * work.prompt_flops) / flops,
        )
        stream_s = max(self.token_bytes * work.seen(context) / bandwidth, work.attention_flops(context) / flops)
        attention_s = streams * stream_s + prompt * work.attention_flops(prompt_context) / flops
        return hardware.step_s + products_s + attention_s + self._collectives_s(rows)

    def _collectives_s(self, rows: float) -> float:
        """A layer has two sums on GPUs, and four gathers on a host, whose ranks keep a single rank's bits."""
        hardware, ranks = self.hardware, self.config.tensor_parallel_size
        if ranks == 1:
            return 0
        sent = 4 * rows * self.spec.hidden_size * (ranks - 1) / ranks
        return (2 if hardware.is_gpu else 4) * len(self.spec.layers) * (hardware.collective_s + sent / hardware.link)
