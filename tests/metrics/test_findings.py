"""Each rule, just short of its threshold and just past it."""

import random

import pytest

from steadylm.metrics.findings import RULES, EngineRestart, LongOutput, RecentStats, evaluate_rules, loop_period
from steadylm.metrics.stats import MemoryTrend, RollingWindow, Totals, memory_trend, percentiles
from steadylm.protocol.outputs import SchedulerStats, WaitReason
from steadylm.scheduler.capacity import Capacity

CAPACITY = Capacity(8, 512, 2048, 100, 32)
WAITS = dict.fromkeys(WaitReason, SchedulerStats(running=3, queued=5, used_blocks=40))
PEERS = [50, 60, 70, 80, 100]


def output(tokens, **fields):
    return {"long_outputs": [LongOutput("0000002a", 30, tokens, 100_000, **fields)]}


def short(**totals):
    return {"short": Totals(10, **totals), "waits": WAITS}


def long(**totals):
    return {"long": Totals(60, **totals)}


CASES = [
    ("engine_stalled", {"silent_s": 9}, {"silent_s": 12}, "no step for 12 s"),
    (
        "engine_restart",
        {"restart": EngineRestart(2, 601, "It was killed.", "")},
        {"restart": EngineRestart(2, 30, "It was killed.", "a.json")},
        "restart 2 was 30 s ago. It was killed. Its last steps are in a.json",
    ),
    ("runaway", output(5000), output(300, period=7), "repeating itself every 7 tokens"),
    ("runaway", output(300, period=7) | {"typical_lengths": [290] * 5}, output(300, period=1), "every 1 token."),
    (
        "runaway",
        output(1000) | {"typical_lengths": PEERS},
        output(1024) | {"typical_lengths": PEERS, "memory": MemoryTrend(3600, 0)},
        "1,024 of up to 100,000 tokens in 30 s; its peers end after about 70. Memory is flat over the last 60 min",
    ),
    (
        "runaway",
        output(399, ignores_eos=True) | {"typical_lengths": PEERS},
        output(400, ignores_eos=True) | {"typical_lengths": PEERS},
        "It has ignore_eos",
    ),
    ("reservations", short(), short(reservation_wait_s=0.1), "5 of 8 sequences, with only 40 of 100"),
    ("kv_blocks", short(block_wait_s=1.9), short(block_wait_s=4), "40% of the last 10 s. The KV cache of 3,200"),
    (
        "batch_rows",
        short(batch_slot_wait_s=4.9),
        short(batch_slot_wait_s=10.2),
        "100% of the last 10 s. All 8 were taken",
    ),
    (
        "token_budget",
        short(token_budget_wait_s=4.9),
        short(token_budget_wait_s=9),
        "with 5 more queued and 3 of 8 batch slots taken",
    ),
    (
        "overload",
        long(refused=50, accepted=2),
        long(refused=50, refused_as_overloaded=28, accepted=2),
        "too busy for 28 requests in the last 60 s, and accepted 2.",
    ),
    ("adapter_slots", short(lora_slot_wait_s=4.9), short(lora_slot_wait_s=6), "by 3 sequences, with 5"),
    (
        "preemption",
        long(preemptions=9, computed_tokens=1000, recomputed_tokens=99),
        long(preemptions=3, computed_tokens=1000, recomputed_tokens=250),
        "wastes 25% of the work",
    ),
    (
        "memory_growth",
        {"memory": MemoryTrend(300, 9e9)},
        {"memory": MemoryTrend(600, 400e6)},
        "grows by 400 MB an hour",
    ),
    (
        "memory_growth",
        {"memory": MemoryTrend(3600, 60e6)},
        {"memory": MemoryTrend(3600, 70e6)},
        "grows by 70 MB an hour",
    ),
    ("aborts", long(aborted=9, ended=9), long(aborted=10, ended=40), "10 of the 40"),
    ("aborts", long(aborted=20, ended=100), long(aborted=25, ended=100), "25 of the 100"),
    ("stalled_reader", {}, {"stalled_readers": 2}, "2 streams"),
    ("drafts", long(draft_tokens=200, accepted_tokens=40), long(draft_tokens=200, accepted_tokens=20), "Only 10%"),
]


@pytest.mark.parametrize(("rule", "well", "unwell", "words"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_speaks_only_past_its_threshold(rule, well, unwell, words):
    assert evaluate_rules(RecentStats(CAPACITY, **well)) == []
    (finding,) = evaluate_rules(RecentStats(CAPACITY, **unwell))
    assert finding.rule == rule
    assert words in finding.evidence


def test_every_rule_has_a_case():
    assert {case[0] for case in CASES} == set(RULES)


def test_only_steady_growth_is_a_trend():
    rng = random.Random(0)
    noise = [1e9 + rng.random() * 1e6 for _ in range(720)]
    warming_up = [value + min(index, 100) * 1e7 for index, value in enumerate(noise)]
    one_jump = [value + (index > 400) * 1e9 for index, value in enumerate(noise)]
    bursts = [value + (index % 50 > 10) * index * 1e6 for index, value in enumerate(noise)]
    for readings in (noise, warming_up, one_jump, bursts):
        assert memory_trend(readings, 5)[:2] == (3600, 0)
    assert str(memory_trend(noise, 5)).startswith("is flat")
    assert str(memory_trend(one_jump, 5)).startswith("rose by 1,000 MB over the last 60 min")
    late_leak = [value + max(index - 560, 0) * 1e7 for index, value in enumerate(noise)]
    assert memory_trend(late_leak, 5)[:2] == (600, pytest.approx(7200e6, rel=0.02))
    assert str(memory_trend([0, 3e6, 6e6, 9e6], 5)).startswith("is flat")
    leak = [value + index / 720 * 500e6 for index, value in enumerate(noise)]
    assert memory_trend(leak, 5).bytes_per_hour == pytest.approx(500e6, rel=0.02)
    assert memory_trend(leak[:3], 5).bytes_per_hour is None


@pytest.mark.parametrize("period", [1, 7, 200, 512])
def test_a_loop_is_found_once_it_has_come_round_three_times(period):
    tokens = random.Random(period).sample(range(250_000), 1000)
    opening, cycle = tokens[period:], tokens[:period]
    assert loop_period(opening + cycle * 2) is None
    assert loop_period(opening + cycle * max(3, 256 // period + 1)) == period


def test_a_window_forgets_what_is_older():
    window = RollingWindow(0)
    for second in range(1, 101):
        window.totals.output_tokens += second
        assert window.snapshot(second).output_tokens == second
    assert (window.last(10).seconds, window.last(10).output_tokens) == (10, sum(range(91, 101)))
    assert window.last(60).output_tokens == sum(range(41, 101))


def test_percentiles_go_by_rank():
    assert percentiles(range(100, 0, -1), 0.5, 0.9, 0.99) == [50, 90, 99]
    assert (percentiles([7], 0.5, 0.99), percentiles([], 0.5)) == ([7, 7], [])
