import asyncio

import httpx

from baton.cli.settings import read_settings
from baton.launch import monitoring


def test_probes_pass_while_a_model_loads_and_fail_when_the_event_loop_hangs(monkeypatch):
    monkeypatch.setattr(monitoring, "HUNG_S", 0)

    def probes(address):
        return [httpx.get(f"http://{address}{path}", trust_env=False).status_code for path in ("/live", "/health")]

    async def service():
        settings = read_settings(["gateway", "--metrics-port=0"], {}, print)
        address = monitoring.Monitoring(settings, "", lambda: True, lambda: True).address
        loading = probes(address)
        await asyncio.sleep(0)
        return loading, probes(address)

    assert asyncio.run(service()) == ([200, 200], [503, 503])
