import asyncio
import subprocess
import sys
import time

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from steadylm.gateway.event_loop import GatewayEventLoop


async def turns_for_a_burst_of_calls(address):
    async with grpc.aio.insecure_channel(address) as channel:
        await channel.channel_ready()
        stub, turns = service_pb2_grpc.GRPCInferenceServiceStub(channel), 0
        calls = asyncio.gather(*(stub.ServerLive(service_pb2.ServerLiveRequest()) for _ in range(500)))
        while not calls.done():
            time.sleep(0.02)  # the rest of a busy turn
            await asyncio.sleep(0)
            turns += 1
        return turns


def test_grpc_calls_do_not_stall_for_hundreds_of_turns_of_a_busy_loop(tiny_server):
    """If both loops take few turns, grpc.aio has been mended, and the workaround can go.

    This needs a process of its own. Any other event loop that uses gRPC would read the wake-ups, and hide the stall.
    """
    output = subprocess.check_output([sys.executable, "-P", __file__, tiny_server.grpc])
    plain_turns, our_turns = map(int, output.split())
    assert our_turns < plain_turns / 2


if __name__ == "__main__":
    for loop_factory in (asyncio.SelectorEventLoop, GatewayEventLoop):
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            print(runner.run(turns_for_a_burst_of_calls(sys.argv[1])))
