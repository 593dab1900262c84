"""Closed-loop streamed chat on a running server's OpenAI API. From the repository's root:

    locust -f perf/locustfile_openai.py --headless --only-summary -H http://127.0.0.1:9000 -u 16 -r 16 -t 60s

Locust's table gets three rows, in milliseconds. Their "content size" is a count of output tokens, from `usage`.
"""

import argparse
import http.client
import json
import time
from collections.abc import Iterator

from locust import User, events, task
from locust.env import Environment
from locust.runners import WorkerRunner

from perf.prompts import random_text

_KIND = "HTTP"
_FIRST, _LATER, _WHOLE = "time to first token", "time between events", "whole request"
_RECONNECT_DELAY_S, _SILENCE_TIMEOUT_S = 1, 300


class ChatUser(User):
    host = "http://127.0.0.1:9000"

    def on_start(self) -> None:
        address = self.host.removeprefix("http://").partition("/")[0]
        self._connection = http.client.HTTPConnection(address, timeout=_SILENCE_TIMEOUT_S)

    def on_stop(self) -> None:
        self._connection.close()

    @task
    def chat(self) -> None:
        options = self.environment.parsed_options
        prompt, received = random_text(options.prompt_words), 0
        sent_at_s = previous_at_s = time.perf_counter()
        try:
            for total in self._token_totals(prompt, options.output_tokens):
                if total > received:
                    self._record(_LATER if received else _FIRST, previous_at_s, total - received)
                    received, previous_at_s = total, time.perf_counter()
            if received != options.output_tokens:
                raise http.client.HTTPException(f"asked for {options.output_tokens} tokens and got {received}")
        except (OSError, http.client.HTTPException) as failure:
            self._record(_WHOLE, sent_at_s, 0, failure)
            self._connection.close()  # the next request opens it again
            time.sleep(_RECONNECT_DELAY_S)
        else:
            self._record(_WHOLE, sent_at_s, received)

    def _token_totals(self, prompt: str, output_tokens: int) -> Iterator[int]:
        """The output tokens so far, at each event. Under load an event carries several."""
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        headers = {"Content-Type": "application/json"}
        self._connection.request("POST", "/v1/chat/completions", json.dumps(body).encode(), headers)
        response = self._connection.getresponse()
        if response.status != 200:
            raise http.client.HTTPException(f"{response.status} {response.read().decode()}")
        for data in (line.removeprefix(b"data: ").strip() for line in response if line.startswith(b"data: ")):
            if data == b"[DONE]":
                response.read()  # or the connection could not be used again
                return
            event = json.loads(data)
            if "error" in event:
                raise http.client.HTTPException(event["error"]["message"])
            yield event["usage"]["completion_tokens"]
        raise http.client.HTTPException("the stream ended without [DONE]")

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
