"""Closed-loop streaming load on a running server. From the repository's root:

    locust -f perf/locustfile.py --headless --only-summary -H 127.0.0.1:8001 -u 16 -r 16 -t 60s

Locust's table gets three rows, in milliseconds. Their "content size" is a count of output tokens.
"""

import time

import grpc.experimental.gevent
from locust import User, task

from perf.load.grpc_client import RequestFailed, Stream
from perf.load.locust_report import FIRST, LATER, WHOLE, record
from tests.support.prompts import random_text

# Locust's users are greenlets on one thread. Without this, the first to wait in gRPC's C core would block them all.
grpc.experimental.gevent.init_gevent()

_RECONNECT_DELAY_S = 1


class StreamingUser(User):
    host = "127.0.0.1:8001"

    def on_start(self) -> None:
        self._stream = Stream(self.host)

    def on_stop(self) -> None:
        self._stream.close()

    @task
    def generate(self) -> None:
        options = self.environment.parsed_options
        prompt = random_text(options.prompt_words)
        row = FIRST
        sent_at_s = previous_at_s = time.perf_counter()
        try:
            for chunk in self._stream.generate(prompt, options.output_tokens):
                if chunk.output_tokens:
                    record(self.environment, row, previous_at_s, chunk.output_tokens)
                    row, previous_at_s = LATER, time.perf_counter()
        except RequestFailed as failure:
            record(self.environment, WHOLE, sent_at_s, 0, failure)
            self._stream.close()
            time.sleep(_RECONNECT_DELAY_S)
            self._stream = Stream(self.host)
        else:
            record(self.environment, WHOLE, sent_at_s, options.output_tokens)
