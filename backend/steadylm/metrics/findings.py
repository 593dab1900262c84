"""Findings: diagnoses in words, each with a remedy. Every rule is a pure function of recent statistics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from steadylm.metrics.stats import MemoryTrend, Totals, format_duration, kv_cache_usage, percentiles
from steadylm.protocol.outputs import SchedulerStats, WaitReason
from steadylm.protocol.request import STALLED_READER_S
from steadylm.scheduler.capacity import Capacity

LONG_OUTPUT_TOKENS = 256
_MIN_TYPICAL_LENGTHS = 5


class LongOutput(NamedTuple):
    request_id: str
    age_s: float
    tokens: int
    max_tokens: int
    ignores_eos: bool = False
    period: int | None = None


class EngineRestart(NamedTuple):
    number: int
    age_s: float
    cause: str
    timeline: str
    """The path of the saved trace, or "" if it could not be written."""


@dataclass(frozen=True)
class RecentStats:
    capacity: Capacity
    short: Totals = field(default_factory=Totals)
    """The last ten seconds."""
    long: Totals = field(default_factory=Totals)
    """The last minute."""
    waits: Mapping[WaitReason, SchedulerStats] = field(default_factory=dict)
    """For each reason, the statistics of the latest step in which a sequence waited for it."""
    long_outputs: Sequence[LongOutput] = ()
    """The longest first."""
    typical_lengths: Sequence[float] = ()
    """The lengths of the latest outputs that finished normally."""
    memory: MemoryTrend = field(default_factory=MemoryTrend)
    stalled_readers: int = 0
    silent_s: float = 0
    """How long the engine has had work and made no step."""
    restart: EngineRestart | None = None


class Advice(NamedTuple):
    evidence: str
    remedy: str
    subject: str = ""
    """What the finding is about, such as a request id. A finding is logged again when its subject changes."""


@dataclass(frozen=True)
class Finding:
    rule: str
    evidence: str
    remedy: str
    subject: str


def engine_stalled(recent: RecentStats) -> Advice | None:
    if recent.silent_s < 10:
        return None
    return Advice(
        f"The engine has work, and has made no step for {format_duration(recent.silent_s)}.",
        "It is replaced after stall_timeout_s. If steps do take that long, lower max_num_tokens.",
    )


def engine_restart(recent: RecentStats) -> Advice | None:
    restart = recent.restart
    if restart is None or restart.age_s > 600:
        return None
    timeline = f" Its last steps are in {restart.timeline}." if restart.timeline else ""
    return Advice(
        f"Engine restart {restart.number} was {format_duration(restart.age_s)} ago. {restart.cause}{timeline}",
        "If memory ran out, lower kv_cache_config.free_gpu_memory_fraction. Otherwise see the log.",
        str(restart.number),
    )


def runaway(recent: RecentStats) -> Advice | None:
    median, high = (
        percentiles(recent.typical_lengths, 0.5, 0.95)
        if len(recent.typical_lengths) >= _MIN_TYPICAL_LENGTHS
        else (0, 0)
    )
    for output in recent.long_outputs:
        threshold = LONG_OUTPUT_TOKENS if output.ignores_eos else 4 * LONG_OUTPUT_TOKENS  # some answers are simply long
        if (output.period and output.tokens >= 4 * median) or (high and output.tokens >= max(4 * high, threshold)):
            peers = f"; its peers end after about {median:,.0f}" if median else ""
            eos = " It has ignore_eos." if output.ignores_eos else ""
            loop = f" It is repeating itself every {_pluralize(output.period, 'token')}." if output.period else ""
            return Advice(
                f"Request {output.request_id} has made {output.tokens:,} of up to {output.max_tokens:,} tokens in"
                f" {format_duration(output.age_s)}{peers}.{loop}{eos}"
                f" Memory {recent.memory}.",
                f"End it with `steadylm cancel {output.request_id}`. A lower max_tokens or request_timeout_s"
                " bounds the next.",
                output.request_id,
            )
    return None


def overload(recent: RecentStats) -> Advice | None:
    totals = recent.long
    if not totals.refused_as_overloaded:
        return None
    return Advice(
        f"The server was too busy for {_pluralize(totals.refused_as_overloaded, 'request')} in the last"
        f" {format_duration(totals.seconds)}, and accepted {totals.accepted:,}.",
        "Add a server. If the load comes in bursts, raise the limit that the errors name, such as max_queued_requests.",
    )


def reservations(recent: RecentStats) -> Advice | None:
    if not recent.short.reservation_wait_s:
        return None
    stats = recent.waits[WaitReason.RESERVATIONS]
    return Advice(
        f"GUARANTEED_NO_EVICT is holding back {stats.queued} of {stats.queued + stats.running} sequences,"
        f" with only {stats.used_blocks:,} of {recent.capacity.num_blocks:,} KV blocks in use: each reserves room"
        " for its max_tokens, or without that for the whole context.",
        "Send max_tokens, or set scheduler_config.capacity_scheduler_policy to MAX_UTILIZATION.",
    )


_LARGER_POOL = "Raise kv_cache_config.max_tokens or free_gpu_memory_fraction, or set kv_cache_config.dtype to fp8."


def kv_blocks(recent: RecentStats) -> Advice | None:
    if recent.short.block_wait_s < 2:
        return None
    stats, capacity = recent.waits[WaitReason.BLOCKS], recent.capacity
    return Advice(
        f"Requests waited for KV blocks {_share_of_window(recent.short.block_wait_s, recent.short)}. The KV cache of"
        f" {capacity.kv_cache_tokens:,} tokens holds {_pluralize(stats.running, 'sequence')},"
        f" with {stats.queued:,} more queued.",
        _LARGER_POOL,
    )


def batch_rows(recent: RecentStats) -> Advice | None:
    if recent.short.batch_slot_wait_s < 5:
        return None
    stats, capacity = recent.waits[WaitReason.BATCH_SLOT], recent.capacity
    return Advice(
        f"Requests waited for a batch slot {_share_of_window(recent.short.batch_slot_wait_s, recent.short)}. All"
        f" {capacity.max_batch_size:,} were taken, with {stats.queued:,} more queued and"
        f" {kv_cache_usage(stats, capacity):.0%} of the KV cache in use.",
        "Raise max_batch_size, or add a server.",
    )


def token_budget(recent: RecentStats) -> Advice | None:
    if recent.short.token_budget_wait_s < 5:
        return None
    stats, capacity = recent.waits[WaitReason.TOKEN_BUDGET], recent.capacity
    return Advice(
        f"Requests waited for room in a step {_share_of_window(recent.short.token_budget_wait_s, recent.short)}. Other"
        f" prompts used up the token budget, with {stats.queued:,} more queued and {stats.running:,} of"
        f" {capacity.max_batch_size:,} batch slots taken.",
        "Raise max_num_tokens, which makes streams less even, or add a server.",
    )


def adapter_slots(recent: RecentStats) -> Advice | None:
    if recent.short.lora_slot_wait_s < 5:
        return None
    stats = recent.waits[WaitReason.LORA_SLOT]
    return Advice(
        f"Requests waited for an adapter slot {_share_of_window(recent.short.lora_slot_wait_s, recent.short)}. All are"
        f" in use by {_pluralize(stats.running, 'sequence')}, with {stats.queued:,} more queued.",
        "Raise max_loras.",
    )


def preemption(recent: RecentStats) -> Advice | None:
    totals = recent.long
    if totals.preemptions < 3 or totals.recomputed_tokens < 0.1 * max(totals.computed_tokens, 1):
        return None
    return Advice(
        f"Preemption wastes {min(totals.recomputed_tokens / max(totals.computed_tokens, 1), 1):.0%} of the work:"
        f" {totals.preemptions:,} preemptions in the last {format_duration(totals.seconds)} had"
        f" {totals.recomputed_tokens:,} tokens computed again.",
        f"{_LARGER_POOL} Priorities and fair shares also cause preemptions, when batch slots or LoRA slots are short.",
    )


def memory_growth(recent: RecentStats) -> Advice | None:
    span_s, bytes_per_hour, _ = recent.memory
    if span_s < 600 or (bytes_per_hour or 0) * span_s / 3600 < 64e6:
        return None
    return Advice(
        f"Memory {recent.memory}.",
        "Triton keeps what its clients have not read, so look for those first. Otherwise restart, and report a leak.",
    )


def aborts(recent: RecentStats) -> Advice | None:
    totals = recent.long
    if totals.aborted < max(10, totals.ended / 4):
        return None
    return Advice(
        f"Clients gave up on {totals.aborted:,} of the {totals.ended:,} requests that ended in the last"
        f" {format_duration(totals.seconds)}.",
        "Raise their timeouts, or lower max_queued_requests so that they are refused at once and do not wait.",
    )


def stalled_reader(recent: RecentStats) -> Advice | None:
    if not recent.stalled_readers:
        return None
    return Advice(
        f"The gateway holds output for {_pluralize(recent.stalled_readers, 'stream')} that nobody has read for"
        f" {STALLED_READER_S} s or more.",
        "Look at the client, and at any proxy on the way. A higher stream_interval makes fewer chunks.",
    )


def drafts(recent: RecentStats) -> Advice | None:
    totals = recent.long
    if totals.draft_tokens < 200 or totals.accepted_tokens >= 0.2 * totals.draft_tokens:
        return None
    return Advice(
        f"Only {totals.accepted_tokens / totals.draft_tokens:.0%} of {totals.draft_tokens:,} draft tokens were"
        f" accepted in the last {format_duration(totals.seconds)}.",
        "Lower speculative_config.max_draft_len, or leave speculative_config out.",
    )


RULES: dict[str, Callable[[RecentStats], Advice | None]] = {
    rule.__name__: rule
    for rule in (
        engine_stalled,
        engine_restart,
        runaway,
        overload,
        reservations,
        kv_blocks,
        batch_rows,
        token_budget,
        adapter_slots,
        preemption,
        memory_growth,
        aborts,
        stalled_reader,
        drafts,
    )
}
"""The most serious come first. The function names are metric labels, so renaming one breaks a public interface."""


def evaluate_rules(recent: RecentStats) -> list[Finding]:
    return [Finding(name, *advice) for name, rule in RULES.items() if (advice := rule(recent))]


def _pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _share_of_window(seconds: float, window: Totals) -> str:
    return f"{min(seconds / window.seconds, 1):.0%} of the last {format_duration(window.seconds)}"


_REPEATED_TOKENS, _MAX_PERIOD = 192, 512


def loop_period(token_ids: Sequence[int]) -> int | None:
    """Returns the length of a passage that the output has just repeated three times or more, or None."""
    text = "".join(map(chr, token_ids[-3 * _MAX_PERIOD :]))
    match_at = text.rfind(text[-_REPEATED_TOKENS:], 0, -1)
    period = len(text) - _REPEATED_TOKENS - match_at
    return period if match_at >= 0 and text.endswith(3 * text[-period:]) else None
