"""`DPAttentionScheduler`, in which each rank has its own sequences, on the simulator's model and late device."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from steadylm.engine.engine import Engine
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.dp_attention import DPAttentionScheduler, total_capacity
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from tests.simulation import fake_runner, invariants

RANKS = 3
EACH = Capacity(max_batch_size=2, max_num_tokens=16, max_seq_len=120, num_blocks=44, block_size=4, num_cpu_blocks=60)


class SideBySide(fake_runner.Runner):
    """A runner with the ranks' pools end to end, so that a block of the wrong rank gives wrong tokens."""

    def forward(self, plan):
        new_blocks = plan.new_blocks.copy()
        new_blocks[:, -1] += new_blocks[:, 1] % RANKS * EACH.num_blocks
        copies = [
            copy._replace(
                blocks=[block + copy.id % RANKS * EACH.num_blocks for block in copy.blocks],
                cpu_blocks=[slot + copy.id % RANKS * EACH.num_cpu_blocks for slot in copy.cpu_blocks],
            )
            for copy in plan.copies
        ]
        return super().forward(replace(plan, new_blocks=new_blocks, copies=copies))


def new_engine(rng, **options):
    dp_scheduler = DPAttentionScheduler(partial(Scheduler, **options), EACH, RANKS)
    return Engine(dp_scheduler, SideBySide(total_capacity(EACH, RANKS), rng), overlap=rng.random() < 0.5)


def new_request(number, prompt, adapter="", **sampling):
    return SequenceRequest(
        number, number, 0, tuple(prompt), SamplingParams(**{"seed": 0} | sampling), lora_name=adapter
    )


def test_cancels_at_any_moment_leave_nothing_and_change_no_survivor():
    seen = Counter()
    for seed in range(4):
        rng = random.Random(seed)
        engine = new_engine(rng, speculation=SpecDecodeConfig(NGramPlanner(2, True), 3, 4, 0.05), num_lora_slots=2)
        dp_scheduler, requests, outputs, cancelled = engine.scheduler, [], {}, set()
        prefixes = [rng.choices(range(1, fake_runner.VOCAB_SIZE), k=rng.randrange(50)) for _ in range(9)]
        while len(requests) < 80 or engine.has_work:
            if len(requests) < 80 and rng.random() < 0.3:
                sampling = {"max_tokens": rng.choice([1, 5, 5, 20, 110]), "seed": rng.randrange(5)}
                requests.append(
                    new_request(len(requests), [*rng.choice(prefixes), 1], rng.choice(["", *"123"]), **sampling)
                )
                dp_scheduler.add(requests[-1])
            if requests and rng.random() < 0.15:
                cancelled.add(victim := rng.randrange(len(requests)))
                seen["cancelled in the queue"] += victim in dp_scheduler.queue.sequences
                seen["cancelled on a rank"] += any(victim in rank.sequences for rank in dp_scheduler.ranks)
                dp_scheduler.cancel(victim)
            plan = engine.schedule()
            seen.update("saves" if copy.to_cpu else "restores" for copy in plan.copies)
            seen["steps with an idle rank"] += 0 < len(set(plan.batch_slots % RANKS)) < RANKS
            report = engine.execute(plan)
            for output in report.outputs:
                assert output.token != NO_TOKEN
                outputs.setdefault(output.sequence_id, []).append(output.token)
        seen.update(preemptions=report.stats.total_preemptions, drafts=report.stats.total_accepted_tokens)

        for each in requests:
            output, (alone, _) = outputs.get(each.id, []), fake_runner.run_alone(each, EACH.max_seq_len, False)
            assert output == (alone[: len(output)] if each.id in cancelled else alone)
        for scheduler in (dp_scheduler.queue, *dp_scheduler.ranks):
            invariants.check_nothing_is_left(scheduler, scheduler.cpu_cache)
            assert scheduler.block_pool.num_free == EACH.num_blocks
        assert sorted(batch_slot for rank in dp_scheduler.ranks for batch_slot in rank.free_batch_slots) == list(
            range(2 * RANKS)
        )
    assert len(+seen) == 7, seen


def test_sequences_go_to_idle_ranks_and_the_rest_wait_in_one_queue():
    engine = new_engine(random.Random(0))
    for number in range(8):
        engine.scheduler.add(new_request(number, [1 + number], max_tokens=9))
    plan = engine.schedule()
    assert (sorted(plan.sequence_ids), sorted(plan.batch_slots % RANKS)) == (list(range(6)), [0, 0, 1, 1, 2, 2])
    stats = engine.execute(plan).stats
    assert (stats.running, stats.queued, stats.waiting_for) == (6, 2, "row")


@pytest.mark.parametrize("earlier", range(RANKS))
def test_a_prompt_returns_to_the_rank_that_has_its_prefix(earlier):
    engine, prompt = new_engine(random.Random(0)), [*range(1, 21)] * 3
    for number, each in enumerate([*[[5]] * earlier, prompt, [*prompt, 3]]):
        engine.scheduler.add(new_request(number, each, max_tokens=2))
        while engine.has_work:
            stats = engine.step().stats
    assert stats.total_reused_blocks == len(prompt) // EACH.block_size


def test_other_ranks_cannot_keep_an_adapters_slot_from_one_that_waits_for_it():
    engine, ended = new_engine(random.Random(0), num_lora_slots=1), []
    for number in range(40):
        engine.scheduler.add(new_request(number, [1], "2" if number == 4 else "1", max_tokens=3 + number % 4))
    while engine.has_work:
        ended += [output.sequence_id for output in engine.step().outputs if output.finish_reason]
    assert ended.index(4) < 2 * RANKS


def test_a_lower_priority_does_not_make_placing_a_burst_quadratic(monkeypatch):
    scheduler, burst = DPAttentionScheduler(Scheduler, Capacity(100, 8192, 120, 4000, 4), RANKS), 100 * RANKS
    scheduler.add(replace(new_request(0, [1, 2], max_tokens=9), priority=99))
    for number in range(1, burst):
        scheduler.add(new_request(number, [number, 2], max_tokens=9))
    calls, blocks_needed = [], Capacity.blocks_needed
    monkeypatch.setattr(Capacity, "blocks_needed", lambda *args: calls.append(1) or blocks_needed(*args))
    assert len(scheduler.schedule()) == burst
    assert len(calls) < 20 * burst
