"""The gateway's view of several models, when one of them hangs."""

import asyncio

from steadylm.gateway.model_registry import ModelRegistry
from steadylm.protocol.response import ServerInfo


class TwoModels:
    """An upstream whose hosts describe themselves, unless they are in `frozen`."""

    def __init__(self, frozen, host="llm"):
        self._frozen, self._host = frozen, host

    def connect_to(self, host):
        return TwoModels(self._frozen, host)

    async def list_hosts(self):
        return ["ant", "bee"]

    async def ask(self, model, inputs, outputs=()):
        if self._host in self._frozen:
            await asyncio.Future()
        return {"description": [ServerInfo(self._host, 8, 8, "", False).to_json()]}

    async def close(self):
        pass


def test_a_probe_does_not_wait_for_the_timeout_of_a_model_that_hangs():
    async def probe_before_and_after():
        frozen = set()
        registry = ModelRegistry(TwoModels(frozen))
        before = await registry.health()
        frozen.add("ant")
        after = await registry.health()
        await registry.close()
        return before, after

    assert asyncio.run(probe_before_and_after()) == ({"ant": "", "bee": ""}, {"ant": "it is slow to answer", "bee": ""})
