"""A short form of the delivery benchmark. It checks what arrives, and not how fast."""

from perf.serving.delivery.clients import StreamLoad, stream_through_gateway, stream_through_grpc
from perf.serving.delivery.stand_in import stand_in_server


def test_many_streams_get_every_token_in_fewer_chunks(tiny_model):
    with stand_in_server(tiny_model, max_batch_size=1024, step_s=0.024) as server:
        for drive, num_streams in ((stream_through_gateway, 1024), (stream_through_grpc, 64)):
            streams = drive(server, StreamLoad(num_streams, output_tokens=100, ramp_s=1, duration_s=0))
            assert [sum(tokens for _, tokens in stream.chunks) for stream in streams] == [100] * num_streams
            assert {stream.chunks[0][1] for stream in streams} == {1}
            assert sum(len(stream.chunks) for stream in streams) < 100 * num_streams
