"""Writes a plan as a page of text."""

import textwrap
from collections.abc import Callable, Iterator, Sequence

from baton.bench.plan.memory import MemoryEstimate
from baton.bench.plan.planner import Advice, Flags, Plan
from baton.bench.plan.workers import NIXL_RATE, Deployment
from baton.core.blocks import BLOCK_TOKENS
from baton.core.units import readable

_WIDTH = 100


def format_plan(plan: Plan, spell: Callable[[Flags], str], command: str | None) -> str:
    """`spell` writes flags as they are typed."""
    parts = [_heading(plan), _fit(plan, plan.fit) if plan.fit else _prose(f"It does not fit: {plan.problem}.")]
    if plan.options:
        rows = [(spell(each.flags), f"{each.max_model_len:,}", f"{each.sequences:,}") for each in plan.options]
        parts.append(_table([("With", "Context", "Requests at once"), *rows]))
    elif not plan.fit:
        last = "more GPUs of this kind" if plan.hardware.is_gpu else "--prefill-workers 0"
        parts.append(f"Neither quantization, an int8 KV cache nor {last} would make it fit.")
    if plan.advice:
        parts.append("\n".join(_advice(plan, plan.advice)))
    parts.append("\n".join(map(_prose, _assumptions(plan))))
    if command:
        parts.append(f"{_where(plan)}:\n  {command}")
    return "\n\n".join(parts)


def _heading(plan: Plan) -> str:
    hardware = plan.hardware
    count = plan.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    rates = f"{hardware.bandwidth / 1e9:,.0f} GB/s, {hardware.flops / 1e12:.3g} TFLOP/s"
    memory = readable(hardware.memory_bytes) + ("" if hardware.is_gpu else " free")
    return f"An estimate for {plan.model} ({size} parameters)\non {hardware.name}: {memory}, {rates}"


def _fit(plan: Plan, fit: MemoryEstimate) -> str:
    load = plan.load
    on_gpu = plan.hardware.is_gpu
    sizes = {
        "Weights": fit.weight_bytes,
        "Adapters' slots": fit.adapter_bytes,
        "CUDA's context" if on_gpu else "Python and its libraries": fit.process_bytes,
        "The largest step": fit.step_bytes,
        f"KV cache, {fit.blocks * BLOCK_TOKENS:,} tokens a worker": fit.blocks * fit.block_bytes,
    }
    sizes |= {"Each GPU": fit.full_bytes} if on_gpu else {"Idle": fit.idle_bytes, "With a full cache": fit.full_bytes}
    of_model = f" of the model's {plan.max_positions:,}" if fit.max_model_len < plan.max_positions else ""
    summary = (
        f"It fits, with a context of {fit.max_model_len:,} tokens{of_model}. With {load.prompt:,} tokens in and "
        f"{load.answer_tokens:,} out, a worker has room for {plan.sequences:,} requests at once. One alone is read at "
        f"{plan.prompt_tokens_per_s:,.0f} tokens/s and answered at {plan.output_tokens_per_s:,.1f}."
    )
    return f"{_prose(summary)}\n\n{_table([(name, readable(size)) for name, size in sizes.items() if size])}"


def _advice(plan: Plan, advice: Advice) -> Iterator[str]:
    load = plan.load
    verdict = {"split": "split", "colocated": "it is better not split", None: "no layout will do"}[advice.choice]
    yield _prose(
        f"For {load.rate:g} requests/s, with a first token within {load.first_token_limit_s:g} s and gaps within "
        f"{load.gap_limit_s * 1000:g} ms, {verdict}: {advice.reason}."
    )

    def row(name: str, deployment: Deployment) -> tuple[str, ...]:
        counts = (deployment.devices, deployment.prefill, deployment.decode, deployment.step_tokens, deployment.streams)
        return name, *map(str, counts), f"{deployment.ttft_s:.2f} s", f"{deployment.gap_s * 1000:.0f} ms"

    rows = [row(name, each) for name, each in (("Colocated", advice.colocated), ("Split", advice.split)) if each]
    if rows:
        unit = "GPUs" if plan.hardware.is_gpu else "Hosts"
        yield "\n" + _table([("", unit, "Prefill", "Decode", "Step", "Streams", "First token", "Longest gap"), *rows])


def _assumptions(plan: Plan) -> Iterator[str]:
    hardware = plan.hardware
    shares = (
        f"Speeds assume {hardware.bandwidth_share:.0%} of the bandwidth "
        f"and {hardware.flops_share:.0%} of the matrix rate"
    )
    if plan.advice and plan.advice.split and plan.advice.split.kv_transport == "nixl":
        shares += f", and NIXL at {NIXL_RATE / 1e9:g} GB/s"
    yield f"{shares}. Nothing has been measured on a GPU." if hardware.is_gpu else f"{shares}."
    yield from (f"Note: {note}." for note in plan.notes)


def _where(plan: Plan) -> str:
    deployment = getattr(plan.advice, plan.advice.choice) if plan.advice and plan.advice.choice else None
    if deployment and deployment.devices > 1 and not plan.hardware.is_gpu:
        return f"Run on each of {deployment.devices} hosts"
    if deployment and deployment.devices > 8:
        return (
            f"Run on a host with {deployment.devices} GPUs, or spread these workers over several behind `baton router`"
        )
    return "Run" if plan.fit else "To make it fit, run"


def _prose(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False)


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(["", name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in rows)
