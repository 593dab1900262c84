import asyncio

from steadylm.replicas.worker import ReplicaRequest, ReplicaWorker


def test_many_streams_share_few_messages_and_lose_no_delta():
    class Quick:
        async def generate(self, rows, origin, on_delta):
            for number in range(100):
                on_delta(number)
                await asyncio.sleep(0.001)

    async def stream(worker):
        return [message async for message in worker.run(ReplicaRequest("ensemble", [{}])) if isinstance(message, list)]

    async def streams():
        worker = ReplicaWorker("a", "same", Quick(), request_timeout_s=3600, stream_interval="auto")
        return await asyncio.gather(*(stream(worker) for _ in range(32)))

    for messages in asyncio.run(streams()):
        assert [number for message in messages for number in message] == list(range(100))
        assert len(messages) < 50


def test_queued_requests_do_not_slow_a_running_stream():
    class OneRuns:
        async def generate(self, rows, origin, on_delta):
            if rows[0].get("runs"):
                on_delta(0)
            await asyncio.Future()

    async def streams_counted():
        worker, counted = ReplicaWorker("a", "same", OneRuns(), request_timeout_s=3600), asyncio.Queue()
        worker._pacer.gap_s = lambda now_s, num_streams: counted.put_nowait(num_streams) or 0

        async def stream(row):
            async for _ in worker.run(ReplicaRequest("ensemble", [row])):
                pass

        tasks = [asyncio.create_task(stream(row)) for row in [{}] * 50 + [{"runs": True}]]
        count = await counted.get()
        for task in tasks:
            task.cancel()
        return count

    assert asyncio.run(streams_counted()) == 1
