"""`python -m perf.serving.slow_readers MODEL`: what Triton holds for gRPC streams that nobody reads."""

import sys
import time

import grpc
from tritonclient.grpc import service_pb2_grpc

from tests.support.raw_grpc import raw_request
from tests.support.server import running_server

_STREAMS, _TOKENS = 8, 2000
_SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]  # or the client would buffer them


def main(model: str) -> None:
    request = raw_request("ensemble", {"input_ids": [9], "max_tokens": _TOKENS, "ignore_eos": True, "stream": True})
    with (
        running_server(model, "--stream_interval=1") as server,
        grpc.insecure_channel(server.grpc, _SMALL_WINDOW) as channel,
    ):
        stub, triton = service_pb2_grpc.GRPCInferenceServiceStub(channel), server.find_process("bin/tritonserver")
        list(stub.ModelStreamInfer(iter([request])))
        before, unread = triton.memory_info().rss, []
        for count in range(1, _STREAMS + 1):
            unread.append(stub.ModelStreamInfer(iter([request])))
            while server.metrics()["steadylm_requests_ended_total{length}"] <= count:
                time.sleep(0.1)
        held = triton.memory_info().rss - before
        responses = sum(len(list(stream)) for stream in unread)
    print(f"{responses:,} unread responses held {held / 1e6:.1f} MB, {held / responses / 1e3:.1f} kB each")


if __name__ == "__main__":
    main(*sys.argv[1:])
