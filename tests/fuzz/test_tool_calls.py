import pytest

from baton.router.text import cursor, json_reader
from baton.router.text.cursor import Cursor
from tests.fuzz.tool_calls import KINDS, fuzz


def test_a_slice_finds_no_fault():
    cases, faults = fuzz(0, range(500))
    assert faults == [] and set(cases) == {kind.__name__ for kind in KINDS}


def answering(answer):
    def reader(_cursor):
        yield from ()
        return answer

    return reader


def reading_to_the_last_marker(self, *markers, text_until=Cursor.text_until):
    return text_until(self, markers[-1])


@pytest.mark.parametrize(
    ("owner", "name", "planted", "sign"),
    [
        (cursor, "possible_start", lambda text, *_: len(text), "depends on the pieces"),
        (Cursor, "rewind", Cursor.unmark, "has no call, and became"),
        (json_reader, "_string_goes_on", answering(True), "leaks into"),
        (json_reader, "_string_goes_on", answering(False), "sound"),
        (Cursor, "text_until", reading_to_the_last_marker, "reads of"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, owner, name, planted, sign):
    monkeypatch.setattr(owner, name, planted)
    assert any(sign in fault for number in range(3000) for fault in fuzz(0, [number])[1])
