"""Log lines about requests, refusals, findings and steps.

They go to stderr, because Triton's logger would wrap and escape them. A thread writes them, because stderr can block.
"""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TextIO

from steadylm.metrics.findings import Finding
from steadylm.metrics.stats import RequestRecord, StepRecord
from steadylm.protocol.errors import RefusalReason
from steadylm.system.worker import BackgroundWorker

_MAX_QUEUED_LINES = 4096
_QUIET_S = 60
"""A finding that returns within this time is not logged again."""
_REFUSALS_PERIOD_S = 10
_PLAIN = re.compile(r"[\w.:/-]+", re.ASCII)

Fields = Mapping[str, Any]


def _as_logfmt(event: str, fields: Fields) -> str:
    """Quotes unusual values as ASCII JSON strings, so that no value can start a line or control a terminal."""
    given = ((name, value) for name, value in fields.items() if value not in (None, ""))
    return " ".join([event, *(f"{k}={v if _PLAIN.fullmatch(str(v)) else json.dumps(v)}" for k, v in given)])


def _as_trtllm(event: str, fields: Fields) -> str:
    return ", ".join(f"{name} = {value}" for name, value in fields.items()).replace("_ms = ", " = ") + "ms"


class RequestLogger:
    def __init__(self, stream: TextIO, as_json: bool, model: str = "") -> None:
        """Every line of a named `model` has that name."""
        self._model = {"model": model} if model else {}
        self._stream, self._as_json = stream, as_json
        self._writer = BackgroundWorker(_MAX_QUEUED_LINES)
        self._num_dropped = 0
        self._last_findings: dict[str, tuple[str, float]] = {}  # by rule: its subject, and when it last held
        self._logged_refusals: Counter[RefusalReason] = Counter()
        self._refusals_logged_at_s = -math.inf

    def request(self, record: RequestRecord, more_fields: Fields) -> None:
        fields = {
            "id": record.id,
            "client_id": record.client_id,
            "outcome": record.state,
            "samples": record.num_samples,
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_tokens,
            "output_tokens": record.output_tokens,
            "preemptions": record.preemptions,
            "queue_s": round(record.queue_s, 3),
            "first_token_s": record.first_token_s and round(record.first_token_s, 3),
            "total_s": round(record.age_s, 3),
        }
        adapters = {"adapter": ",".join(record.adapters)} if record.adapters else {}
        self._log("request", {**fields, **adapters, **more_fields})

    def refusals(self, totals: Counter[RefusalReason], now_s: float) -> None:
        """Logs how far the totals have grown since the last such line, unless that line is recent."""
        new = totals - self._logged_refusals
        if new and now_s - self._refusals_logged_at_s >= _REFUSALS_PERIOD_S:
            self._logged_refusals, self._refusals_logged_at_s = totals, now_s
            self._log("refused", {"total": new.total(), **{reason.value: count for reason, count in new.items()}})

    def findings(self, findings: list[Finding], now_s: float) -> list[Finding]:
        """Logs and returns the findings that are new."""
        new_findings = []
        for finding in findings:
            subject, held_at_s = self._last_findings.get(finding.rule, (None, now_s))
            self._last_findings[finding.rule] = finding.subject, now_s
            if subject != finding.subject or now_s - held_at_s > _QUIET_S:
                new_findings.append(finding)
                self._log("finding", {"rule": finding.rule, "evidence": finding.evidence, "remedy": finding.remedy})
        return new_findings

    def step(self, step: StepRecord, num_blocks: int) -> None:
        stats = step.stats
        fields = {
            "iter": stats.iteration,
            "global_rank": 0,
            "rank": 0,
            "num_scheduled_requests": stats.scheduled,
            "kv_cache_util": round(stats.used_blocks / max(num_blocks, 1), 3),
            "states": {
                "num_ctx_requests": stats.prefilling,
                "num_ctx_tokens": stats.prefill_tokens,
                "num_generation_tokens": stats.scheduled - stats.prefilling + step.draft_tokens,
            },
            "host_step_time_ms": round((step.ended_at_s - step.began_at_s) * 1000, 3),
        }
        self._log("step", fields, _as_trtllm)

    def warn(self, message: str) -> None:
        self._log("warning", {"message": message})

    def close(self) -> None:
        self._writer.wait(timeout_s=1)

    def _log(self, event: str, fields: Fields, as_text: Callable[[str, Fields], str] = _as_logfmt) -> None:
        at_s, num_dropped = time.time(), self._num_dropped

        def write() -> None:
            if num_dropped:
                self._write(at_s, "warning", {"message": f"{num_dropped} lines were dropped, as the log was not read"})
            self._write(at_s, event, fields, as_text)

        self._num_dropped = 0 if self._writer.try_submit(write) else num_dropped + 1

    def _write(
        self, at_s: float, event: str, fields: Fields, as_text: Callable[[str, Fields], str] = _as_logfmt
    ) -> None:
        fields = {**self._model, **fields}
        stamp = datetime.fromtimestamp(at_s, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line = (
            json.dumps({"time": stamp, "event": event, **fields})
            if self._as_json
            else f"{stamp} {as_text(event, fields)}"
        )
        self._stream.write(line + "\n")
        self._stream.flush()
