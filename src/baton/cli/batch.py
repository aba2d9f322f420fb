"""`baton batch`: answers a file of requests."""

import argparse
import asyncio
import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from baton.cli.batch_files import Line, Results, read_lines
from baton.core.errors import Code, RequestError, StartupError
from baton.gateway.openai.bodies import Json
from baton.gateway.openai.errors import error_body, status_of
from baton.gateway.openai.generation import GenerationHandler
from baton.rpc.api import Api

# Pauses before each new try of a request that the server could not take. After the last, the batch stops.
# A server that is only busy says how long to wait, and is waited for without end.
_BACK_OFF_S = (0.5, 1, 2, 4)


class Batch:
    """Reads its files at once, so that a wrong name is refused before a model is loaded."""

    def __init__(self, args: argparse.Namespace) -> None:
        requests, self._output = args.input_file, args.output_file
        self._lines = read_lines(requests)
        if self._output.exists() and self._output.samefile(requests):
            raise StartupError("--output-file is the input file")
        self._results = Results(self._output, self._lines)
        self._concurrency = args.concurrency
        self._kept = len(self._results.records)
        self._failed = 0

    @property
    def complete(self) -> bool:
        return len(self._results.records) == len(self._lines)

    def check_model(self, name: str, adapters: Sequence[str]) -> None:
        if others := self._results.earlier_models - {name, *adapters}:
            raise StartupError(
                f"{self._output} holds answers from {min(others)}, not {name}; choose another --output-file"
            )

    async def run(self, api: Api) -> None:
        due = iter([line for line in self._lines if line.id not in self._results.records])
        with tqdm(total=len(self._lines), initial=self._kept, unit="request", disable=None) as bar:
            lanes = [asyncio.create_task(self._work(api, due, bar)) for _ in range(self._concurrency)]
            try:
                await asyncio.gather(*lanes)
            finally:
                for lane in lanes:
                    lane.cancel()

    def close(self) -> int:
        """Puts the results in order, says how things stand, and returns the exit status."""
        self._results.rewrite()
        total, done = len(self._lines), len(self._results.records)
        kept = f" ({self._kept} by an earlier run)" if self._kept else ""
        rest = "" if self.complete else "; run the same command again to resume"
        summary = f"{done - self._failed} of {total} answered{kept}, {self._failed} failed, in {self._output}{rest}"
        print(summary, file=sys.stderr)
        return 0 if self.complete else 130

    async def _work(self, api: Api, due: Iterator[Line], bar: tqdm) -> None:
        for line in due:
            try:
                answer = await _answer(api, line)
            except RequestError as error:
                self._fail(line, error)
            else:
                self._results.add(line, {"status_code": 200, "request_id": answer["id"], "body": answer}, None)
            bar.update()

    def _fail(self, line: Line, error: RequestError) -> None:
        self._failed += 1
        body, message = error_body(error), f"line {line.number}: {error.message}"
        response = None if line.fault else {"status_code": status_of(error), "request_id": line.id, "body": body}
        details = {"code": error.reason.lower() or "invalid_request", "param": error.field or None, "line": line.number}
        self._results.add(line, response, {"message": message, **details})
        tqdm.write(message if message.isprintable() else ascii(message), sys.stderr)


async def _answer(api: Api, line: Line) -> Json:
    if line.fault:
        raise line.fault
    pauses_s = iter(_BACK_OFF_S)
    while True:
        try:
            return await GenerationHandler(line.url, line.body).whole(api)
        except RequestError as error:
            if error.code not in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED):
                raise
            if not (pause_s := error.retry_after_s or next(pauses_s, 0)):
                raise StartupError(f"the server stopped taking requests: {error.message}") from error
        await asyncio.sleep(pause_s)
