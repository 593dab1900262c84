"""What the Locust files share: their options, the rows of their table and the summary."""

import argparse
import time

import gevent
from locust import events
from locust.env import Environment
from locust.runners import WorkerRunner

FIRST, LATER, WHOLE = "time to first token", "time between responses", "whole request"
_KIND = "stream"


def record(environment: Environment, row: str, since_s: float, tokens: int, failure: Exception | None = None) -> None:
    elapsed_ms = 1000 * (time.perf_counter() - since_s)
    environment.events.request.fire(  # type: ignore[no-untyped-call]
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
    first, later, whole = (stats.entries[row, _KIND] for row in (FIRST, LATER, WHOLE))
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


def reset_clock(**_: object) -> None:
    """gevent's timers count from its loop's last turn, so slow imports would be taken off the run's time."""
    gevent.get_hub().loop.update_now()


events.init.add_listener(reset_clock)  # type: ignore[no-untyped-call]
events.init_command_line_parser.add_listener(add_options)  # type: ignore[no-untyped-call]
events.quitting.add_listener(summarize)  # type: ignore[no-untyped-call]
