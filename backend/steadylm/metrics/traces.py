"""Writes the flight recorder's contents in the Trace Event Format, which Perfetto opens."""

import contextlib
import heapq
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steadylm.metrics.stats import Recording, RequestRecord, StepRecord

MAX_FILES = 8
_ENGINE, _REQUESTS = 1, 2
_STEPS, _EVENTS, _FIRST_LANE = 3, 4, 5
_OTHER_ENGINES_TID = 2**20  # the tracks of the engines after the first, beyond any lane
_ITEMS_PER_YIELD = 32

TraceEvent = dict[str, Any]


def json_list(items: Iterable[Any]) -> str:
    """Serializes a long list while releasing the GIL often, so that the streams' responses are not delayed."""
    parts = []
    for index, item in enumerate(items):
        parts.append(json.dumps(item, separators=(",", ":")))
        if index % _ITEMS_PER_YIELD == 0:
            time.sleep(0)
    return f"[{','.join(parts)}]"


def timeline_json(recording: Recording) -> str:
    return f'{{"displayTimeUnit":"ms","traceEvents":{json_list(_trace_events(recording))}}}'


def save_timeline(recording: Recording, folder: Path) -> Path:
    """Saves the trace of an engine fault, and deletes all but the model's latest `MAX_FILES`. Raises `OSError`."""
    folder.mkdir(parents=True, exist_ok=True)
    prefix = f"{recording.model}.fault" if recording.model else "fault"
    path = folder / f"{prefix}-{time.time_ns() // 10**6}-{os.getpid()}.json"
    path.write_text(timeline_json(recording))
    for old in sorted(folder.glob(f"{prefix}-[0-9]*-[0-9]*.json"))[:-MAX_FILES]:
        with contextlib.suppress(FileNotFoundError):  # another server may share the folder
            old.unlink()
    return path


def _trace_events(recording: Recording) -> Iterator[TraceEvent]:
    of_model = f" of {recording.model}" if recording.model else ""
    yield _metadata_event("process", _ENGINE, _ENGINE, f"engine{of_model}")
    yield _metadata_event("thread", _ENGINE, _STEPS, "steps")
    yield _metadata_event("thread", _ENGINE, _EVENTS, "events")
    yield _metadata_event("process", _REQUESTS, _REQUESTS, f"requests{of_model}")
    yield from _steps(recording.steps)
    for at_s, name, detail in recording.events:
        yield {
            "ph": "i",
            "s": "t",
            "pid": _ENGINE,
            "tid": _EVENTS,
            "name": name,
            "ts": _us(at_s),
            "args": {"detail": detail},
        }
    yield from _requests(recording.requests)


def _steps(steps: list[StepRecord]) -> Iterator[TraceEvent]:
    shown: dict[str, int] = {}
    for engine in {step.engine for step in steps} - {0}:
        yield _metadata_event("thread", _ENGINE, _OTHER_ENGINES_TID + engine, f"steps of engine {engine + 1}")
    for step in steps:
        stats, track = step.stats, _OTHER_ENGINES_TID + step.engine if step.engine else _STEPS
        yield _slice(_ENGINE, track, "prefill" if stats.prefilling else "decode", step.began_at_s, step.ended_at_s) | {
            "args": {
                "step": stats.iteration,
                "sequences": stats.scheduled,
                "prefill_tokens": stats.prefill_tokens,
                "output_tokens": step.output_tokens,
                "waiting_for": stats.waiting_for or "",
            }
        }
        for name, value in (("running", stats.running), ("queued", stats.queued), ("KV blocks", stats.used_blocks)):
            if shown.get(name) != value:
                shown[name] = value
                yield {"ph": "C", "pid": _ENGINE, "name": name, "ts": _us(step.ended_at_s), "args": {"count": value}}


def _requests(records: list[RequestRecord]) -> Iterator[TraceEvent]:
    """Slices of one track must nest, so requests that overlap go in different lanes."""
    lanes: list[tuple[int, int]] = []  # a heap of when each is free
    for record in sorted(records, key=lambda record: record.arrived_at_s):
        if lanes and lanes[0][0] < _us(record.arrived_at_s):
            _, lane = heapq.heappop(lanes)
        else:
            lane = _FIRST_LANE + len(lanes)
            yield _metadata_event("thread", _REQUESTS, lane, "lane")
        phases = record.phases()
        heapq.heappush(lanes, (_us(phases[-1].ended_at_s), lane))
        shown = ("client_id", "state", "prompt_tokens", "cached_tokens", "output_tokens", "preemptions")
        whole = _slice(_REQUESTS, lane, f"request {record.id}", record.arrived_at_s, phases[-1].ended_at_s)
        yield whole | {"args": {name: getattr(record, name) for name in shown}}
        yield from (_slice(_REQUESTS, lane, *phase) for phase in phases)


def _slice(pid: int, tid: int, name: str, began_at_s: float, ended_at_s: float) -> TraceEvent:
    start = _us(began_at_s)
    return {"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start, "dur": _us(ended_at_s) - start}


def _metadata_event(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "pid": pid, "tid": tid, "name": f"{kind}_name", "args": {"name": name}}


def _us(at_s: float) -> int:
    return round(at_s * 1e6)
