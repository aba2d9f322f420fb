import asyncio
from unittest import mock

import pytest

from baton.core.errors import StartupError
from baton.rpc import file_watcher
from baton.rpc.file_watcher import FileWatcher, WatchedFile


def parse(content):
    if content == b"bad":
        raise StartupError("it is bad")
    return content


@pytest.fixture
def file(tmp_path):
    (tmp_path / "secret").write_bytes(b"first")
    return tmp_path / "secret"


def test_the_last_good_value_stays_and_each_problem_is_logged_once(file, monkeypatch, caplog):
    monkeypatch.setattr(file_watcher, "_MAX_AGE_S", -1)
    watcher = FileWatcher("the secrets", [WatchedFile("--file", file, max_bytes=1 << 20)], parse)
    for content in (b"bad", b" \n", b"x" * (2 << 20)):
        file.write_bytes(content)
        assert watcher.current() == watcher.current() == b"first"
    problems = ["it is bad", f"--file {file} is empty", f"--file {file} is over 1 MiB"]
    assert caplog.messages == [f"the secrets stay as they were: {problem}" for problem in problems]
    file.write_bytes(b"second")
    assert watcher.current() == b"second"


def test_a_failure_that_passes_is_tried_again(file, monkeypatch):
    monkeypatch.setattr(file_watcher, "_MAX_AGE_S", -1)
    parse_or_fail = mock.Mock(side_effect=["first", StartupError("too many open files"), "second"])
    watcher = FileWatcher("the secrets", [WatchedFile("--file", file)], parse_or_fail)
    file.write_bytes(b"second")
    assert [watcher.current() for _ in range(3)] == ["first", "second", "second"]


def test_polling_skips_contents_that_are_still_changing(file, monkeypatch):
    parsed = []
    watcher = FileWatcher("the keys", [WatchedFile("--file", file)], parsed.append)
    contents = iter([b"s", b"sec", b"second", b"second"])

    async def write_instead_of_sleeping(_seconds):
        content = next(contents, None)
        if content is None:
            raise asyncio.CancelledError
        file.write_bytes(content)

    monkeypatch.setattr(asyncio, "sleep", write_instead_of_sleeping)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(watcher.run())
    assert parsed == [b"first", b"second"]
