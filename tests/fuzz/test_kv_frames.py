import asyncio

import pytest

from baton.kv_transfer.frames import Assembler
from tests.fuzz import kv_frames


def test_damaged_hand_offs_break_cleanly_and_messages_parse_as_protobuf_has_them():
    counts = asyncio.run(kv_frames.fuzz(seed=0, cases=range(150)))
    broken = [
        f"hand-offs broken: a frame {how}" for how in ("fails its checksum", "is out of order", "has the wrong shape")
    ]
    assert all(counts[outcome] for outcome in ("hand-offs complete", "messages read", "messages refused", *broken))


def test_the_fuzzer_notices_an_assembler_that_trusts_headers(monkeypatch):
    monkeypatch.setattr(Assembler, "check", lambda *_: None)
    with pytest.raises(Exception, match="To repeat it"):
        asyncio.run(kv_frames.fuzz(seed=0, cases=range(150)))
