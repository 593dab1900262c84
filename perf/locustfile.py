"""Closed-loop streaming load on a running server. From the repository's root:

    locust -f perf/locustfile.py --headless --only-summary -H 127.0.0.1:8001 -u 16 -r 16 -t 60s

Locust's table gets three rows, in milliseconds. Their "content size" is a count of output tokens.
"""

import argparse
import time

import grpc.experimental.gevent
from locust import User, events, task
from locust.env import Environment
from locust.runners import WorkerRunner

from perf.prompts import random_text
from perf.stream import RequestFailed, Stream

# Locust's users are greenlets on one thread. Without this, the first to wait in gRPC's C core would block them all.
grpc.experimental.gevent.init_gevent()

_KIND = "gRPC"
_FIRST, _LATER, _WHOLE = "time to first token", "time between responses", "whole request"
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
        row = _FIRST
        sent_at_s = previous_at_s = time.perf_counter()
        try:
            for chunk in self._stream.generate(prompt, options.output_tokens):
                if chunk.output_tokens:
                    self._record(row, previous_at_s, chunk.output_tokens)
                    row, previous_at_s = _LATER, time.perf_counter()
        except RequestFailed as failure:
            self._record(_WHOLE, sent_at_s, 0, failure)
            self._stream.close()
            time.sleep(_RECONNECT_DELAY_S)
            self._stream = Stream(self.host)
        else:
            self._record(_WHOLE, sent_at_s, options.output_tokens)

    def _record(self, row: str, since_s: float, tokens: int, failure: Exception | None = None) -> None:
        elapsed_ms = 1000 * (time.perf_counter() - since_s)
        self.environment.events.request.fire(
            request_type=_KIND, name=row, response_time=elapsed_ms, response_length=tokens, exception=failure
        )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt-words", type=int, default=128, help="Random words in a prompt, about a token each.")
    parser.add_argument("--output-tokens", type=int, default=128, help="Tokens that each request must generate.")


def summarize(environment: Environment, **_: object) -> None:
    """Locust itself exits with 1 after a failure. A run in which nothing finished proves as little."""
    if isinstance(environment.runner, WorkerRunner):
        return
    stats = environment.stats
    first, later, whole = (stats.entries[row, _KIND] for row in (_FIRST, _LATER, _WHOLE))
    finished = whole.num_requests - whole.num_failures
    print(f"Requests: {finished} finished, {whole.num_failures} failed")
    if not finished:
        print("No request finished, so there are no figures. If none failed either, raise --run-time.")
        environment.process_exit_code = 1
        return
    # Counted as they arrive, so that the requests cut short by the end of the run are not lost.
    tokens = first.total_content_length + later.total_content_length
    elapsed_s = (stats.last_request_timestamp or time.time()) - stats.start_time
    median_ms, tail_ms = (first.get_response_time_percentile(share) for share in (0.5, 0.99))
    print(f"Time to first token: median {median_ms:,} ms, 99th percentile {tail_ms:,} ms")
    print(f"Output tokens a second: {tokens / elapsed_s:,.1f}")


events.init_command_line_parser.add_listener(add_options)  # type: ignore[no-untyped-call]
events.quitting.add_listener(summarize)  # type: ignore[no-untyped-call]
