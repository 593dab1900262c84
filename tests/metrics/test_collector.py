"""`MetricsCollector` and its reports, driven by a real `RequestManager` and without a server."""

import dataclasses
import io
import json
import math
import threading
from unittest.mock import ANY, Mock

import pytest

from steadylm.config.settings import Settings
from steadylm.engine.messages import EngineReady
from steadylm.frontend.request_manager import RequestManager
from steadylm.frontend.request_state import RequestState, SequenceState
from steadylm.metrics.collector import MetricsCollector
from steadylm.metrics.findings import Finding
from steadylm.metrics.request_log import RequestLogger
from steadylm.metrics.stats import RING_SIZE
from steadylm.metrics.status import StatusReporter
from steadylm.metrics.traces import MAX_FILES
from steadylm.protocol.errors import RefusalReason
from steadylm.protocol.fingerprint import Fingerprint
from steadylm.protocol.outputs import (
    AdmittedSequence,
    DraftAcceptance,
    EngineOutputs,
    FinishReason,
    PrefillProgress,
    SchedulerStats,
    StepStarted,
    TokenOutput,
    WaitReason,
)
from steadylm.protocol.request import ResponseOptions, SamplingParams, SequenceRequest
from steadylm.replicas.pool import merge_status
from steadylm.scheduler.capacity import Capacity
from steadylm.text.detokenizer import IncrementalDetokenizer, StopStrings
from tests.simulation.world import Letters
from tests.support.waiting import wait_until

READY = EngineReady(Capacity(8, 512, 2048, 1000, 4), 10**9, 0, 0)


class Bench:
    def __init__(self, **settings):
        settings, self.engine_bytes = Settings(**settings), 0
        vocabulary = Mock(decode=lambda ids, skip: "".join(chr(97 + each) for each in ids))
        self.collector = MetricsCollector(settings, "model", READY, Mock(), vocabulary, lambda: self.engine_bytes)
        self.request_manager = RequestManager(settings, READY.capacity, self.collector, [lambda message: None])
        self._reports = StatusReporter(
            settings, READY, self.collector, self.request_manager.live, lambda: "", lambda: Fingerprint({})
        )
        self.now_s, self._iteration = self.collector.began_at_s, 0
        self.request_manager.engine_ready()
        self.collector.on_engine_ready(self.now_s)

    def accept(self, number, client_id="", **sampling):
        request = SequenceRequest(number, number, 0, (0, 1, 2, 3, 4, 5), SamplingParams(**sampling))
        sample = SequenceState(request, 0, IncrementalDetokenizer(Letters(), StopStrings(()), True), (), 6)
        self.request_manager.add_request(
            RequestState(
                ResponseOptions(ticket=str(number)), [sample], Mock(), client_id, self.now_s, math.inf, f"{number:08x}"
            )
        )

    def admit(self, *numbers, preempted=()):
        self.request_manager.process_step_started(
            StepStarted(tuple(AdmittedSequence(number, 0) for number in numbers), self.now_s, preempted)
        )

    def step(self, *numbers, seconds=0.01, stats=None, **fields):
        self._iteration += 1
        stats = SchedulerStats(iteration=self._iteration, scheduled=1, **stats or {})
        outputs = tuple(TokenOutput(number, 7, 0.0, None) for number in numbers)
        report = EngineOutputs(outputs, stats, self.now_s, self.now_s + seconds, **fields)
        self.now_s += seconds
        self.request_manager.process_outputs(report, self.now_s)
        self.collector.on_step(report, self.request_manager.live)
        self.collector.tick(self.now_s, self.request_manager.live)

    def report(self, name):
        return json.loads(self._reports.write(name))

    def rules(self):
        return [finding.rule for finding in self.collector.findings]


def test_health_checks_are_not_the_peers_of_real_requests():
    bench = Bench()
    for number in range(9):
        bench.accept(number, max_tokens=1)
        bench.admit(number)
        ending = TokenOutput(number, 7, 0.0, FinishReason.LENGTH)
        bench.request_manager.process_outputs(EngineOutputs((ending,), SchedulerStats()), bench.now_s)
    assert len(bench.collector.recorder.requests) == 9
    assert bench.report("status")["whole_request"] is None


def test_each_request_has_its_state_its_blocks_and_what_it_waits_for():
    def rows():
        return [(each["state"], each["waiting_for"], each["blocks"]) for each in bench.report("status")["requests"]]

    bench = Bench()
    for number in range(4):
        bench.accept(number)
    bench.admit(0, 1, 2)
    prefilled = (PrefillProgress(0, 6), PrefillProgress(1, 6), PrefillProgress(2, 3))
    bench.step(0, 1, prefilled=prefilled, stats={"waiting_for": WaitReason.TOKEN_BUDGET})
    assert rows() == [("decode", None, 2), ("decode", None, 2), ("prefill", None, 2), ("queued", "budget", 0)]
    bench.admit(preempted=(2,))
    for _ in range(2):
        bench.step(0, stats={"waiting_for": WaitReason.BLOCKS, "starved": (1,)})
    assert rows() == [("decode", None, 3), ("decode", "blocks", 2), ("preempted", "blocks", 0), ("queued", "blocks", 0)]
    bench.request_manager.engine_lost(bench.now_s)
    assert {row[1:] for row in rows()} == {("engine", 0)}


def test_rings_and_reports_stay_within_their_limits_though_nobody_reads():
    bench = Bench(log_requests=False, iter_stats_max_iterations=-1, perf_metrics_max_requests=7)
    for number in range(RING_SIZE + 700):
        bench.accept(number)
        bench.step()
        if number >= 600:
            bench.request_manager.stop(bench.now_s, str(number), "")
    status, steps = bench.report("status"), bench.report("iterations")
    assert (status["num_requests"], [each["id"] for each in status["requests"]]) == (
        600,
        [f"{n:08x}" for n in range(512)],
    )
    assert [step["iter"] for step in steps] == list(range(701, RING_SIZE + 701))
    assert [each["request_id"] for each in bench.report("perf_metrics")] == list(
        range(RING_SIZE + 693, RING_SIZE + 700)
    )
    bench.step()
    assert (len(bench.report("iterations")), bench.report("iterations"), bench.report("perf_metrics")) == (1, [], [])
    names = [event["name"].split()[0] for event in bench.report("trace")["traceEvents"]]
    assert (names.count("decode"), names.count("request")) == (RING_SIZE, RING_SIZE + 600)


def test_statistics_that_are_switched_off_are_empty():
    bench = Bench(enable_iter_perf_stats=False, return_perf_metrics=False)
    bench.accept(1)
    bench.step()
    assert bench.request_manager.cancel(bench.now_s, "00000001")
    assert bench.report("iterations") == bench.report("perf_metrics") == []


def test_drafts_are_counted_for_the_step_the_request_and_the_finding():
    bench = Bench()
    bench.accept(1)
    bench.admit(1)
    for _ in range(60):
        bench.step(1, 1, seconds=0.1, verified=(DraftAcceptance(1, 8, 1),))
    assert bench.rules() == ["drafts"]
    bench.request_manager.cancel(bench.now_s, "00000001")
    assert bench.report("iterations")[0]["specDecodingStats"]["acceptanceLength"] == 2
    drafts = {"acceptance_rate": 0.125, "total_accepted_draft_tokens": 60, "total_draft_tokens": 480}
    assert bench.report("perf_metrics")[0]["perf_metrics"]["speculative_decoding"] == drafts


@pytest.mark.parametrize(
    ("end", "rules"),
    [
        (lambda bench, number: bench.request_manager.stop(bench.now_s, str(number), ""), ["aborts"]),
        (lambda bench, number: bench.request_manager.cancel(bench.now_s, f"{number:08x}"), []),
        (lambda bench, number: bench.request_manager.end_all(bench.now_s), []),
    ],
    ids=["client", "operator", "shutdown"],
)
def test_only_a_clients_own_cancel_is_an_abort(end, rules):
    bench = Bench()
    for number in range(10):
        bench.accept(number)
        end(bench, number)
    bench.step(seconds=1.1)
    assert bench.rules() == rules


@pytest.mark.parametrize(("blocks_a_step", "rules"), [(1, []), (0, ["memory_growth"])])
def test_a_pool_that_fills_is_no_leak(blocks_a_step, rules):
    bench = Bench()
    for step in range(800):
        bench.engine_bytes += 10**6
        bench.step(seconds=1.1, stats={"touched_blocks": step * blocks_a_step})
    assert bench.rules() == rules


def test_silence_is_a_finding_only_while_there_is_work():
    bench = Bench()
    bench.collector.tick(bench.now_s + 100, bench.request_manager.live)
    bench.accept(1)
    bench.collector.tick(bench.now_s + 105, bench.request_manager.live)
    assert bench.rules() == []
    bench.collector.tick(bench.now_s + 111, bench.request_manager.live)
    assert bench.rules() == ["engine_stalled"]


@pytest.mark.parametrize("show_text", [False, True])
def test_text_appears_only_on_request_and_a_client_id_stays_on_its_line(capsys, show_text):
    bench = Bench(show_text=show_text)
    bench.accept(1, client_id='a\n\x1b[2J\u2028" outcome=stop' + "x" * 1000)
    bench.admit(1)
    bench.step(1)
    reports = json.dumps([bench.report("status"), bench.report("trace")])
    bench.request_manager.cancel(bench.now_s, "00000001")
    bench.collector.close()
    (line,) = capsys.readouterr().err.splitlines()
    assert ("abcdef" in reports, "abcdef" in line) == (show_text, show_text)
    assert r'request id=00000001 client_id="a\n\u001b[2J\u2028\" outcome=stopxxx' in line
    assert len(line) < 400


def test_faults_leave_only_the_latest_timelines_and_a_folder_that_cannot_be_written_is_named(tmp_path, capsys):
    bench = Bench(trace_dir=str(tmp_path))
    for number in range(MAX_FILES):
        (tmp_path / f"fault-{number}-1.json").touch()
    (tmp_path / "notes.json").touch()
    bench.collector.on_engine_lost(bench.now_s, "It died.", [])
    assert len(list(tmp_path.iterdir())) == MAX_FILES + 1
    assert "It died." in max(tmp_path.glob("fault-*"), key=lambda path: path.stat().st_size).read_text()

    bench = Bench(trace_dir=str(tmp_path / "notes.json"))
    bench.collector.on_engine_lost(bench.now_s, "It died.", [])
    bench.step(seconds=1.1)
    bench.collector.close()
    assert (bench.rules(), "cannot be written" in capsys.readouterr().err) == (["engine_restart"], True)


def test_a_finding_is_logged_again_only_for_another_subject_or_after_a_quiet_minute():
    logger, first = RequestLogger(io.StringIO(), as_json=True), Finding("runaway", "", "", "a")
    other = dataclasses.replace(first, subject="b")
    moments = [(first, 0), (first, 1), (first, 55), (first, 110), (other, 111), (other, 172)]
    assert [len(logger.findings([finding], now_s)) for finding, now_s in moments] == [1, 0, 0, 0, 1, 1]


def test_a_log_that_nobody_reads_holds_nobody_up_and_says_what_it_lost():
    reading, lines = threading.Event(), []
    logger = RequestLogger(Mock(write=lambda line: reading.wait() and lines.append(json.loads(line))), as_json=True)
    for _ in range(5000):
        logger.warn("again")
    reading.set()
    wait_until(lambda: len(lines) >= 4096)
    logger.warn("last")
    wait_until(lambda: lines[-1]["message"] == "last")
    messages = [line["message"] for line in lines]
    (loss,) = (message for message in messages if "dropped" in message)
    assert messages.count("again") + int(loss.split()[0]) == 5000


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_refusals_are_logged_at_a_bounded_rate_and_none_is_left_out(capsys, log_format):
    bench = Bench(log_format=log_format, log_requests=False)
    for _ in range(15):
        bench.collector.on_refused(RefusalReason.INVALID_INPUT, 100)
        bench.collector.on_refused(RefusalReason.NOT_FOUND)
        bench.step(seconds=1.01)
    bench.collector.close()
    lines = capsys.readouterr().err.splitlines()
    counts = [{"total": 101 * n, "invalid_input": 100 * n, "not_found": n} for n in (1, 10, 4)]
    if log_format == "json":
        assert [json.loads(line) for line in lines] == [{"time": ANY, "event": "refused", **each} for each in counts]
    else:
        assert [line.split()[1:] for line in lines] == [
            ["refused", *(f"{name}={count}" for name, count in each.items())] for each in counts
        ]


def test_the_status_counts_every_refusal_and_only_overload_is_a_finding():
    bench = Bench()
    bench.collector.on_refused(RefusalReason.UNAUTHORIZED, 30)
    bench.step(seconds=2)
    status = bench.report("status")
    assert status["refused"] == dict.fromkeys(RefusalReason, 0) | {"unauthorized": 30}
    assert (status["refused_per_s"], bench.rules()) == (pytest.approx(15), [])
    bench.collector.on_refused(RefusalReason.OVERLOADED, 27)
    bench.collector.on_refused(RefusalReason.TOO_MANY_CONNECTIONS)
    bench.step(seconds=2)
    assert "too busy for 28 requests" in bench.collector.findings[0].evidence
    for _ in range(60):
        bench.step(seconds=1.01)
    assert bench.rules() == []


def test_the_refusals_of_replicas_add_up_though_one_is_of_an_earlier_release():
    bench = Bench()
    bench.collector.on_refused(RefusalReason.OVERLOADED, 4)
    bench.step(seconds=2)
    status = bench.report("status")
    earlier = {name: value for name, value in status.items() if not name.startswith("refused")}
    merged = json.loads(merge_status({"a": json.dumps(earlier), "b": json.dumps(status), "c": json.dumps(status)}))
    assert (merged["refused"]["overloaded"], merged["refused_per_s"]) == (8, pytest.approx(4))


def test_a_queue_that_waits_for_the_token_budget_is_a_finding():
    bench = Bench()
    for _ in range(6):
        bench.step(seconds=1.01, stats={"waiting_for": WaitReason.TOKEN_BUDGET, "queued": 75})
    assert bench.rules() == ["token_budget"]
