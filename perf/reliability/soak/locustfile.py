"""The soak's traffic: mixed lengths, a third aborted, a twentieth invalid, and a canary."""

import argparse
import json
import random
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import grpc.experimental.gevent
import numpy as np
from locust import User, events, task
from locust.env import Environment
from locust.exception import StopUser
from tritonclient.grpc import InferResult, service_pb2_grpc

from tests.support.raw_grpc import raw_request

grpc.experimental.gevent.init_gevent()

_TIMEOUT_S = 120
_INVALID: list[dict[str, Any]] = [{"max_tokens": 0}, {"temperature": np.nan}, {"input_ids": [10**8]}, {"beam_width": 0}]
_CANARY = {"input_ids": list(range(10, 80)), "max_tokens": 32, "ignore_eos": True, "return_log_probs": True}
_PREFIXES = [random.Random(seed).choices(range(10, 300), k=seed * 24) for seed in range(8)]

tally: Counter[str] = Counter()
canary_answers: set[str] = set()


class Lost(Exception):
    """A request did not end as it should have."""


class _Caller(User):
    abstract = True

    def on_start(self) -> None:
        self._channel = grpc.insecure_channel(self.host)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self.options = self.environment.parsed_options

    def on_stop(self) -> None:
        self._channel.close()

    def call(self, fields: dict[str, Any], model: str = "ensemble") -> Any:
        return self._stub.ModelStreamInfer(iter([raw_request(model, fields)]), timeout=_TIMEOUT_S)

    def attempt(self, kind: str) -> None:
        began_at_s, failure = time.perf_counter(), None
        try:
            getattr(self, kind)()
        except (Lost, grpc.RpcError) as error:
            failure = error
            time.sleep(1)
        tally["lost" if failure else kind] += 1
        elapsed_ms = 1000 * (time.perf_counter() - began_at_s)
        self.environment.events.request.fire(
            request_type="gRPC", name=kind, response_time=elapsed_ms, response_length=0, exception=failure
        )


def _results(call: Any) -> Iterator[Any]:
    for message in call:
        if message.error_message:
            raise Lost(message.error_message)
        yield InferResult(message.infer_response)


class Traffic(_Caller):
    @task
    def send(self) -> None:
        if tally["sent"] >= self.options.requests:
            raise StopUser
        tally["sent"] += 1
        self.attempt(random.choices(["invalid", "hung_up", "stopped", "completed"], [3, 10, 10, 37])[0])

    def completed(self) -> None:
        fields = self._fields() | {"max_tokens": random.choice([1, 4, 16, 16, 48]), "return_num_output_tokens": True}
        tokens = sum(result.as_numpy("num_output_tokens").sum() for result in _results(self.call(fields)))
        if tokens != fields["max_tokens"] * fields["num_return_sequences"]:
            raise Lost(f"{tokens} tokens came instead of {fields['max_tokens']} for each sample")

    def hung_up(self) -> None:
        """In whatever state it has reached: on its way, queued, prefilling or generating."""
        call = self.call(self._fields() | {"stream": True})
        time.sleep(random.random() * 0.1)
        call.cancel()

    def stopped(self) -> None:
        ticket = uuid.uuid4().hex
        results = _results(self.call(self._fields() | {"ticket": ticket, "acknowledge": True}))
        next(results)
        time.sleep(random.random() * 0.1)
        list(self.call({"stop": True, "ticket": ticket}, "llm"))
        if [result.as_numpy("finish_reason")[-1] for result in results][-1:] not in ([b"cancelled"], [b"length"]):
            raise Lost("a stopped request had no ending")

    def invalid(self) -> None:
        errors = [message.error_message for message in self.call(self._fields() | random.choice(_INVALID))]
        if len(errors) != 1 or "INVALID_ARG" not in errors[0]:
            raise Lost(f"an invalid request got {errors}")

    def _fields(self) -> dict[str, Any]:
        length = self.options.context - random.randint(49, 100) if random.random() < 0.01 else random.randint(1, 300)
        return {
            "input_ids": (random.choice(_PREFIXES) + random.choices(range(10, 300), k=length))[:length],
            "ignore_eos": True,
            "stream": random.random() < 0.5,
            "temperature": random.choice([0.0, 0.8]),
            "num_return_sequences": random.choice([1] * 9 + [3]),
            "stop_words": "never appears",
        }


class Canary(_Caller):
    fixed_count = 1

    @task
    def send(self) -> None:
        if tally["sent"] >= self.options.requests:
            while self.environment.runner.user_count > 1:
                time.sleep(0.1)
            self.environment.runner.quit()
        self.attempt("canary")
        time.sleep(0.2)

    def canary(self) -> None:
        for result in _results(self.call(_CANARY | {"return_output_ids": True})):
            canary_answers.add(
                result.as_numpy("output_ids").tobytes().hex() + result.as_numpy("output_log_probs").tobytes().hex()
            )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--context", type=int, default=2048, help="The server's max_seq_len.")
    parser.add_argument("--tally-file", default="tally.json")


def write_tally(environment: Environment, **_: object) -> None:
    assert environment.parsed_options is not None
    Path(environment.parsed_options.tally_file).write_text(json.dumps({**tally, "canary_answers": len(canary_answers)}))


events.init_command_line_parser.add_listener(add_options)  # type: ignore[no-untyped-call]
events.quitting.add_listener(write_tally)  # type: ignore[no-untyped-call]
