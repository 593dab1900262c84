"""Closed-loop streamed chat on a running server's OpenAI API. From the repository's root:

    locust -f perf/locustfile_openai.py --headless --only-summary -H http://127.0.0.1:9000 -u 16 -r 16 -t 60s

Locust's table gets three rows, in milliseconds. Their "content size" is a count of output tokens, from `usage`.
"""

import http.client
import json
import time
from collections.abc import Iterator

from locust import User, task

from perf.load.locust_report import FIRST, LATER, WHOLE, record
from tests.support.prompts import random_text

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
                    record(self.environment, LATER if received else FIRST, previous_at_s, total - received)
                    received, previous_at_s = total, time.perf_counter()
            if received != options.output_tokens:
                raise http.client.HTTPException(f"asked for {options.output_tokens} tokens and got {received}")
        except (OSError, http.client.HTTPException) as failure:
            record(self.environment, WHOLE, sent_at_s, 0, failure)
            self._connection.close()  # the next request opens it again
            time.sleep(_RECONNECT_DELAY_S)
        else:
            record(self.environment, WHOLE, sent_at_s, received)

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
