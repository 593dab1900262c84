"""Makes a set of replicas look like one Triton to the gateway, and merges their reports."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from pydantic import TypeAdapter

from steadylm.gateway.triton_client import InputValues, OutputValues, RequestOrigin
from steadylm.metrics.status import MAX_LISTED_REQUESTS, LatencyPercentiles, ServerStatus
from steadylm.metrics.traces import json_list
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import SequenceDelta
from steadylm.replicas.failover import Failover, GenerationProgress, prompt_keys
from steadylm.replicas.worker import ReplicaRequest, ReplicaTransport
from steadylm.system.errors import short_repr

_NO_REPLICA_ANSWERS = "no replica answers; they may be starting"
_log = logging.getLogger(__name__)


class ReplicaPool:
    """The gateway's `Upstream` for a set of replicas."""

    def __init__(self, replicas: ReplicaTransport) -> None:
        self._replicas = replicas
        self._num_failovers = 0
        self._server_info = ""

    async def generate(
        self, prompts: Sequence[InputValues], origin: RequestOrigin, on_delta: Callable[[SequenceDelta], None]
    ) -> None:
        progress = GenerationProgress(prompts)
        request = ReplicaRequest("ensemble", prompts, origin=origin, prefix_keys=prompt_keys(prompts[0]))
        failover = Failover(self._replicas, request, self._on_failover)
        await failover.run(progress.remaining_prompts, lambda delta: on_delta(progress.record(delta)))

    def certain_refusal(self, user: str, priority: int | None) -> RequestError | None:
        """Only the replicas know whether they have room."""
        return None

    async def ask(self, model: str, inputs: InputValues, outputs: Sequence[str] = ()) -> OutputValues:
        match inputs:
            case {"describe": True}:
                return {"description": [await self._describe(inputs)]}
            case {"inspect": report}:
                return {"description": [await asyncio.to_thread(REPORTS[report], await self._gather(inputs))]}
            case {"cancel": _}:
                return {"description": [merge_cancels(await self._gather(inputs))]}
        answers: list[OutputValues] = []
        failover = Failover(self._replicas, ReplicaRequest(model, [inputs], outputs), self._on_failover)
        await failover.run(lambda: [] if answers else [inputs], answers.append)
        return answers[0]

    async def ask_batch(self, message: bytes) -> bytes:
        raise RequestError("replicas serve only models that generate text")

    async def list_hosts(self) -> list[str]:
        return ["llm"]

    def connect_to(self, host: str) -> "ReplicaPool":
        return ReplicaPool(self._replicas)

    async def metrics(self) -> str:
        reports = {name: text async for name, text in self._replicas.ask_each(None)}
        return await asyncio.to_thread(merge_metrics, reports, self._num_failovers)

    async def close(self) -> None:
        """Does nothing, because the replicas outlive a gateway."""

    async def _describe(self, inputs: InputValues) -> str:
        """Returns a healthy replica's `ServerInfo`. If none is healthy, returns the last one seen, so requests can
        wait.
        """
        trouble = _NO_REPLICA_ANSWERS
        async with contextlib.aclosing(self._replicas.ask_each(inputs)) as answers:
            async for _, self._server_info in answers:
                if not (trouble := ServerInfo.from_json(self._server_info).trouble):
                    return self._server_info
        if not self._server_info:
            raise RequestError(trouble, ErrorCode.UNAVAILABLE)
        return replace(ServerInfo.from_json(self._server_info), trouble=trouble).to_json()

    async def _gather(self, inputs: InputValues) -> dict[str, str]:
        if answers := sorted([answer async for answer in self._replicas.ask_each(inputs)]):
            return dict(answers)
        raise RequestError(_NO_REPLICA_ANSWERS, ErrorCode.UNAVAILABLE)

    def _on_failover(self, request: ReplicaRequest, cause: str) -> None:
        self._num_failovers += 1
        _log.warning(
            "Request %s has lost its replica, as %s. It goes to another.", short_repr(request.origin.client_id), cause
        )


ReportsByReplica = Mapping[str, str]

MAX_TRACED_REPLICAS = 8
_SUMMED = (
    *("output_tokens_per_s", "prompt_tokens_per_s", "requests_per_s", "used_blocks", "num_blocks", "running", "queued"),
    *("max_batch_size", "memory_bytes", "memory_risen_bytes", "num_requests", "refused_per_s"),
)
_STATUS = TypeAdapter(ServerStatus)
_SAMPLE = re.compile(r"([\w:]+)(?:\{(.*)\})? (.+)")


def merge_status(reports: ReportsByReplica) -> str:
    """Sums counts and rates, and takes the worst latencies. `replicas` holds each one's status without its requests."""
    parts = {name: _STATUS.validate_json(text) for name, text in reports.items()}
    each = list(parts.values())
    hit_rates = [part.prefix_hit_rate for part in each if part.prefix_hit_rate is not None]
    growths = [part.memory_growth_bytes_per_hour for part in each if part.memory_growth_bytes_per_hour is not None]
    requests = [vars(request) | {"replica": name} for name, part in parts.items() for request in part.requests]
    merged = vars(each[0]) | {name: sum(getattr(part, name) for part in each) for name in _SUMMED}
    if len({part.system_fingerprint for part in each}) > 1:  # as in a rolling update
        merged |= {"system_fingerprint": "", "fingerprint_parts": {}}
    merged |= {
        "uptime_s": max(part.uptime_s for part in each),
        "trouble": min(part.trouble for part in each),  # empty if any replica is healthy
        "first_token": _worst(part.first_token for part in each),
        "between_tokens": _worst(part.between_tokens for part in each),
        "whole_request": _worst(part.whole_request for part in each),
        "prefix_hit_rate": statistics.mean(hit_rates) if hit_rates else None,
        "memory_span_s": min(part.memory_span_s for part in each),
        "memory_growth_bytes_per_hour": sum(growths) if growths else None,
        "refused": {
            reason: sum(part.refused.get(reason, 0) for part in each) for one in each for reason in one.refused
        },
        "findings": [
            dataclasses.replace(finding, evidence=f"Replica {name}: {finding.evidence}")
            for name, part in parts.items()
            for finding in part.findings
        ],
        "requests": sorted(requests, key=itemgetter("age_s"), reverse=True)[:MAX_LISTED_REQUESTS],
        "replicas": {name: dataclasses.replace(part, requests=[]) for name, part in parts.items()},
    }
    return json.dumps(merged, default=vars)


def _worst(latencies: Iterable[LatencyPercentiles | None]) -> LatencyPercentiles | None:
    known = [dataclasses.astuple(latency) for latency in latencies if latency]
    return LatencyPercentiles(*map(max, zip(*known, strict=True))) if known else None


def merge_entries(reports: ReportsByReplica) -> str:
    return json_list(entry | {"replica": name} for name, text in reports.items() for entry in json.loads(text))


def merge_traces(reports: ReportsByReplica) -> str:
    """Gives each replica's processes their own ids. Timestamps are comparable only within one machine."""
    numbers: dict[tuple[str, int], int] = defaultdict(itertools.count(1).__next__)

    def events() -> Iterator[dict[str, Any]]:
        for name, text in itertools.islice(reports.items(), MAX_TRACED_REPLICAS):
            for event in json.loads(text)["traceEvents"]:
                if event["name"] == "process_name":
                    event["args"]["name"] += f" of {name}"
                yield event | {key: numbers[name, event[key]] for key in ("pid", "tid") if key in event}

    return f'{{"displayTimeUnit":"ms","traceEvents":{json_list(events())}}}'


def merge_cancels(reports: ReportsByReplica) -> str:
    return json.dumps({"cancelled": any(json.loads(text)["cancelled"] for text in reports.values())})


def merge_metrics(reports: ReportsByReplica, num_failovers: int) -> str:
    """Adds a `replica` label to every series, and keeps each family's lines together, as Prometheus requires.

    The lines are edited as text. prometheus_client's parser would rename Triton's counters by appending `_total`.
    """
    families: dict[str, dict[str, None]] = defaultdict(dict)
    for replica, text in reports.items():
        family = ""
        for line in text.splitlines():
            if line.startswith(("# HELP ", "# TYPE ")):
                families[family := line.split()[2]][line] = None
            elif sample := _SAMPLE.fullmatch(line):
                labels = ",".join(filter(None, (sample[2], f'replica="{replica}"')))
                families[family][f"{sample[1]}{{{labels}}} {sample[3]}"] = None
    ours = (
        "# HELP steadylm_replicas Replicas that take new requests and have answered this scrape",
        "# TYPE steadylm_replicas gauge",
        f"steadylm_replicas {len(reports)}",
        "# HELP steadylm_failovers_total Times that a request of this gateway has outlived its replica",
        "# TYPE steadylm_failovers_total counter",
        f"steadylm_failovers_total {num_failovers}",
    )
    return "".join(f"{line}\n" for line in itertools.chain(*families.values(), ours))


REPORTS: dict[str, Callable[[ReportsByReplica], str]] = {
    "status": merge_status,
    "iterations": merge_entries,
    "perf_metrics": merge_entries,
    "trace": merge_traces,
}
