import asyncio
from types import SimpleNamespace

from baton.core.errors import StartupError
from baton.engine.config import EngineConfig
from baton.engine.gpus import WorkerAssignment
from baton.launch import children


class ScriptedChild:
    """Gives these reports, raises these errors, and then is silent."""

    def __init__(self, *script):
        self.script, self.dead, self.closed = list(script), False, False

    async def report(self):
        if not self.script:
            await asyncio.Future()
        if isinstance(next_up := self.script.pop(0), Exception):
            self.dead = True
            raise next_up
        return next_up

    def kill(self):
        self.script.append(StartupError("it was killed"))

    def close(self):
        assert self.dead, "this would block the event loop"
        self.closed = True


def test_a_successor_that_hangs_while_it_loads_is_replaced(monkeypatch, caplog):
    monkeypatch.setattr(children, "_LEAST_LOADING_S", 0.01)
    monkeypatch.setattr(children, "_LONGEST_PAUSE_S", 0)
    monkeypatch.setattr(children, "time", SimpleNamespace(monotonic=lambda: 0))
    first, hung, last = (
        ScriptedChild({"address": "first:1", "metrics": "", "max_model_len": 64}, StartupError("it died")),
        ScriptedChild(),
        ScriptedChild({"address": "last:1", "metrics": "", "max_model_len": 64}),
    )

    async def addresses_until_the_last():
        members, line, serving = asyncio.Queue(), iter((first, hung, last)), asyncio.Event()
        membership = SimpleNamespace(set=lambda _role, _name, addresses: members.put_nowait(list(addresses)))
        fleet = SimpleNamespace(membership=membership, links={}, config=SimpleNamespace(peer_timeout=5))
        serving.set()
        keeper = children.Keeper(WorkerAssignment("decode", EngineConfig("model"), None), lambda _: next(line))
        async with asyncio.TaskGroup() as tasks:
            keeping = tasks.create_task(keeper.run(fleet, None, serving))
            seen = [await members.get() for _ in range(4)]
            keeping.cancel()
        return seen

    assert asyncio.run(addresses_until_the_last()) == [["first:1"], [], [], ["last:1"]]
    assert (first.closed, hung.closed, last.closed) == (True, True, False)
    assert "has not loaded the model within" in caplog.text
