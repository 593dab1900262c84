"""Seeded streams, each of which fails unless it equals its undisturbed run.

`python -m perf.reliability.replicas` runs this.
"""

import argparse
import functools
import http.client
import itertools
import json
import time
from pathlib import Path

from locust import User, events, task

from perf.reliability.replicas.streams import chat, seeded

_numbers = itertools.count()


@functools.cache
def _undisturbed(path: str) -> list[str]:
    return list(json.loads(Path(path).read_text()))


class SeededUser(User):
    @task
    def stream(self) -> None:
        options = self.environment.parsed_options
        undisturbed = _undisturbed(options.undisturbed)
        number, pause_s = next(_numbers) % len(undisturbed), 0.0
        failure: Exception | None = None
        try:
            answer = chat(str(self.host), seeded(number, options.output_tokens))
            pause_s = max(answer.gaps_s)
            if answer.content() != undisturbed[number]:
                failure = ValueError("a stream differs from its undisturbed run")
        except (OSError, http.client.HTTPException) as error:
            failure = error
            time.sleep(1)
        self.environment.events.request.fire(
            request_type="stream",
            name="longest pause",
            response_time=1e3 * pause_s,
            response_length=0,
            exception=failure,
        )


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--undisturbed", help="A JSON list of each seed's answer.")
    parser.add_argument("--output-tokens", type=int)


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]
