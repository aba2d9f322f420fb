"""A run's figures: how they follow from its answers, and the JSON file that keeps them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from baton.bench.load.generator import LoadGenerator, RequestResult
from baton.bench.load.targets import printable
from baton.core.errors import StartupError

_LATE_MS = 20
_BUSY_SHARE = 0.8

Figure = Annotated[float, Field(ge=0, le=1e18), AfterValidator(lambda value: float(f"{value:.6g}"))]
Text = Annotated[str, AfterValidator(printable)]


class RunSettings(BaseModel):
    label: Text  # runs of one label are one sweep
    target: Text
    model: Text
    workload: Text
    began: Text
    requests: int
    rate: Figure | None  # None in a closed loop
    concurrency: Annotated[int, Field(ge=1, le=1 << 32)] | None
    first_token_limit_ms: Figure | None = None
    inter_token_limit_ms: Figure | None = None
    gap_limit_ms: Figure | None = None
    price_per_hour: Figure | None = None

    @property
    def load(self) -> str:
        parts = []
        if self.rate:
            parts.append(f"{self.rate:.4g}/s")
        if self.concurrency:
            parts.append(f"{self.concurrency} at once")
        return ", ".join(parts) or "all at once"


class Distribution(BaseModel):
    mean: Figure
    p50: Figure
    p90: Figure
    p99: Figure
    max: Figure
    percentiles: Annotated[list[Figure], Field(min_length=101, max_length=101)]

    @classmethod
    def in_ms(cls, seconds: Iterable[float | None]) -> Self | None:
        values = [value * 1000 for value in seconds if value is not None]
        if not values:
            return None
        inner = statistics.quantiles(values if values[1:] else values * 2, n=100, method="inclusive")
        at = [min(values), *inner, max(values)]
        return cls(mean=statistics.fmean(values), p50=at[50], p90=at[90], p99=at[99], max=at[100], percentiles=at)


class Failures(BaseModel):
    kind: Text
    count: int
    example: Text


class Record(BaseModel):
    """The timings and lengths of one request that was answered."""

    due_s: Figure
    first_token_ms: Figure
    inter_token_ms: Figure | None
    whole_ms: Figure
    prompt_tokens: int
    answer_tokens: int


class Run(BaseModel):
    """Only requests that were answered count towards tokens, rates and latencies."""

    setting: RunSettings
    duration_s: Figure
    answered: int
    failures: list[Failures]
    prompt_tokens: int
    answer_tokens: int
    cached_share: Figure | None
    requests_per_s: Figure
    prompt_tokens_per_s: Figure
    answer_tokens_per_s: Figure
    good_requests: int | None
    goodput_per_s: Figure | None
    cost_per_million_answer_tokens: Figure | None
    cost_per_million_tokens: Figure | None
    first_token_ms: Distribution | None
    inter_token_ms: Distribution | None
    gap_ms: Distribution | None
    whole_ms: Distribution | None
    generator_late_ms: Distribution | None
    notes: list[Text]
    records: list[Record]

    @property
    def failed(self) -> int:
        return sum(failures.count for failures in self.failures)

    @property
    def remarks(self) -> list[str]:
        return [f"{each.count} failed with {each.kind}: {each.example}" for each in self.failures] + self.notes


class Results(BaseModel):
    baton_bench: Literal[1]  # the format's version
    runs: Annotated[list[Run], Field(min_length=1)]


def read_runs(path: Path) -> list[Run]:
    try:
        return Results.model_validate_json(path.read_text("utf-8-sig", "replace")).runs
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from error
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the file"
        raise StartupError(f"{path} is not a --json-file of baton bench ({where}: {fault['msg']})") from error


def sum_up(setting: RunSettings, generator: LoadGenerator) -> Run:
    duration_s = generator.duration_s
    answers = [answer for answer in generator.results if answer.end_s is not None and not answer.failure]
    prompt_tokens = sum(answer.prompt_tokens for answer in answers)
    answer_tokens = sum(answer.tokens for answer in answers)
    cached = [answer.usage.cached_tokens for answer in answers if answer.usage.cached_tokens is not None]
    limited = setting.first_token_limit_ms or setting.inter_token_limit_ms or setting.gap_limit_ms
    good = sum(_is_good(setting, answer) for answer in answers) if limited else None
    cost = setting.price_per_hour * duration_s / 3600 if setting.price_per_hour and answers else None
    failures = [answer.failure for answer in generator.results if answer.failure]
    examples = {failure.kind: failure.message for failure in reversed(failures)}
    kinds = Counter(failure.kind for failure in failures).most_common()
    records = list(map(_record, answers))
    late_ms = Distribution.in_ms(answer.late_s for answer in generator.results)
    return Run(
        setting=setting,
        duration_s=duration_s,
        answered=len(answers),
        failures=[Failures(kind=kind, count=count, example=examples[kind]) for kind, count in kinds],
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
        cached_share=sum(cached) / prompt_tokens if cached else None,
        requests_per_s=len(answers) / duration_s,
        prompt_tokens_per_s=prompt_tokens / duration_s,
        answer_tokens_per_s=answer_tokens / duration_s,
        good_requests=good,
        goodput_per_s=good and good / duration_s,
        cost_per_million_answer_tokens=cost and cost / answer_tokens * 1e6,
        cost_per_million_tokens=cost and cost / (prompt_tokens + answer_tokens) * 1e6,
        first_token_ms=Distribution.in_ms(answer.first_token_s for answer in answers),
        inter_token_ms=Distribution.in_ms(answer.inter_token_s for answer in answers),
        gap_ms=Distribution.in_ms(gap_s for answer in answers for gap_s in answer.gaps_s),
        whole_ms=Distribution.in_ms(record.whole_ms / 1000 for record in records),
        generator_late_ms=late_ms,
        notes=[*_generator_notes(setting, generator, late_ms), *_count_notes(answers)],
        records=records,
    )


def _record(answer: RequestResult) -> Record:
    inter_token_s = answer.inter_token_s
    return Record(
        due_s=answer.due_s,
        first_token_ms=answer.first_token_s * 1000,
        inter_token_ms=inter_token_s and inter_token_s * 1000,
        whole_ms=(answer.message_times_s[-1] - answer.due_s) * 1000,
        prompt_tokens=answer.prompt_tokens,
        answer_tokens=answer.tokens,
    )


def _is_good(setting: RunSettings, answer: RequestResult) -> bool:
    pairs = (
        (answer.first_token_s, setting.first_token_limit_ms),
        (answer.inter_token_s, setting.inter_token_limit_ms),
        (max(answer.gaps_s, default=None), setting.gap_limit_ms),
    )
    return not any(seconds and limit_ms and seconds * 1000 > limit_ms for seconds, limit_ms in pairs)


def _generator_notes(setting: RunSettings, generator: LoadGenerator, late_ms: Distribution | None) -> Iterator[str]:
    answers = generator.results
    ended = sum(answer.end_s is not None for answer in answers)
    if ended < setting.requests:
        yield (
            f"stopped after {ended} of {setting.requests} requests; the {len(answers) - ended} in flight are left out, "
            "so rates and latencies read low"
        )
    if late_ms and late_ms.p99 > _LATE_MS:
        yield f"the generator fell behind: it sent requests up to {late_ms.max:.0f} ms late, which counts as latency"
    if generator.duration_s > 1 and (share := generator.cpu_s / generator.duration_s) > _BUSY_SHARE:
        yield f"the generator took {share:.0%} of a core, so the limit may be its own and not the server's"
    if held := sum(answer.held for answer in answers):
        yield f"{held} requests waited under the concurrency cap, which counts as latency"


def _count_notes(answers: Sequence[RequestResult]) -> Iterator[str]:
    if not answers:
        return
    if guessed := sum(not answer.usage.answer_tokens and not answer.first_tokens for answer in answers):
        yield f"{guessed} answers had no usage, so each message is counted as one token, and each prompt word too"
    tokens = sum(answer.tokens for answer in answers)
    asked = sum(answer.request.answer_tokens for answer in answers)
    merged = tokens / sum(len(answer.message_times_s) for answer in answers)
    if merged > 1.1:
        yield f"a message held {merged:.1f} tokens on average, so a gap spans several"
    if abs(tokens / asked - 1) > 0.1:
        yield f"the answers had {tokens / asked:.0%} of the tokens that were asked for"
    tokens = sum(answer.prompt_tokens for answer in answers)
    planned = sum(answer.request.prompt_tokens for answer in answers)
    if abs(tokens / planned - 1) > 0.1:
        yield f"by the server's count, the prompts had {tokens / planned:.0%} of the tokens that were planned"
