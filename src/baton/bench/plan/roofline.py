"""How long a worker's step takes: its bytes over the bandwidth, or its operations over the rate, whichever is more."""

from dataclasses import dataclass

from baton.bench.plan.cost import ModelCost
from baton.bench.plan.hardware import Hardware
from baton.engine.config import EngineConfig
from baton.models.spec import ModelSpec


@dataclass(frozen=True)
class Roofline:
    hardware: Hardware
    config: EngineConfig
    spec: ModelSpec
    cost: ModelCost
    weight_bytes: int  # for the whole model, over all ranks
    token_bytes: float  # one token's KV, over all ranks

    @property
    def steps_in_flight(self) -> int:
        """A pipeline has a step in each stage. On a host the stages divide the same cores."""
        return self.config.pipeline_parallel_size if self.hardware.is_gpu else 1

    def step_s(self, streams: int, context: float, prompt: float = 0, prompt_context: float = 0) -> float:
        """Times a step with a token for each of `streams`, and `prompt` tokens. Contexts are mean positions."""
        hardware = self.hardware
        cost = self.cost
        rows = streams + prompt
        devices = self.config.tensor_parallel_size if hardware.is_gpu else 1
        bandwidth = devices * hardware.bandwidth * hardware.bandwidth_share
        flops = devices * hardware.flops * hardware.flops_share
        products_s = max(
            self.weight_bytes * cost.weights_read(rows) / cost.weights / bandwidth,
            (streams * cost.token_flops + prompt * cost.prompt_flops) / flops,
        )
        stream_s = max(
            self.token_bytes * cost.attended_positions(context) / bandwidth, cost.attention_flops(context) / flops
        )
        attention_s = streams * stream_s + prompt * cost.attention_flops(prompt_context) / flops
        return hardware.step_s + products_s + attention_s + self._collectives_s(rows)

    def _collectives_s(self, rows: float) -> float:
        """A layer has two all-reduces on GPUs. On a host it has four all-gathers, which keep results exact."""
        hardware = self.hardware
        ranks = self.config.tensor_parallel_size
        if ranks == 1:
            return 0
        sent = 4 * rows * self.spec.hidden_size * (ranks - 1) / ranks
        return (2 if hardware.is_gpu else 4) * len(self.spec.layers) * (hardware.collective_s + sent / hardware.link)
