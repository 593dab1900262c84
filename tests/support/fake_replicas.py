"""A `ReplicaTransport` without Ray: real `ReplicaWorker`s on a real Triton, behind streams that a test can cut."""

import asyncio
import contextlib
import threading
from dataclasses import replace

from steadylm.gateway.upstream import TritonUpstream
from steadylm.replicas.worker import ReplicaLost, ReplicaWorker, RequestAccepted


class FakeReplicas:
    def __init__(self, server):
        self._server, self.connected = server, threading.Event()

    def connect(self):
        triton = TritonUpstream(self._server.grpc, self._server.metrics_address)
        self.workers = [ReplicaWorker(name, "same", triton, request_timeout_s=3600) for name in "abc"]
        self.connected.set()
        return self

    def reset(self):
        self.cuts = []
        """For each of the next accepted requests, how many responses get through before its stream is cut."""
        self.ending = ReplicaLost("it was cut off")
        """How a cut stream ends. An exception is raised, and any other value is sent as the last message."""
        self.pause_s = 0
        self.accepted = []
        for worker in self.workers:
            worker.failover_key, worker.trouble = "same", ""

    async def run(self, request):
        worker = min(self.workers, key=lambda worker: worker.name in request.tried_replicas)
        left, prompts = None, request.prompts
        if request.model == "ensemble":  # so that each has a cache of its own
            prompts = [{**row, "cache_salt": f"{worker.name} {row.get('cache_salt')}"} for row in prompts]
        async with contextlib.aclosing(worker.run(replace(request, prompts=prompts))) as messages:
            async for message in messages:
                # Requests to `llm` are the gateway's own reports, which it sends at any time.
                if isinstance(message, RequestAccepted) and request.model != "llm":
                    self.accepted.append((worker.name, request))
                    left = self.cuts.pop(0) if self.cuts else None
                if left is None or not isinstance(message, list):
                    yield message
                    continue
                if passed := message[:left]:
                    yield passed
                if not (left := left - len(passed)):
                    break
        if left == 0:
            await asyncio.sleep(self.pause_s)
            if isinstance(self.ending, Exception):
                raise self.ending
            yield self.ending

    async def ask_each(self, inputs):
        for worker in self.workers:
            if not worker.trouble and (answer := await worker.report(inputs)):
                yield answer
