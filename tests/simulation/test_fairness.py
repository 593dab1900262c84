"""Floods, under the simulator's checks: how long an urgent request waits, and what share a polite user gets."""

import itertools
import random
from collections import Counter, defaultdict
from functools import partial

import pytest

from steadylm.engine.engine import Engine
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.dp_attention import DPAttentionScheduler, total_capacity
from steadylm.scheduler.kv_cache.spec import attention_groups
from steadylm.scheduler.preemption import PATIENCE_STEPS
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from tests.simulation import fake_runner
from tests.simulation.world import EngineProcess

MAX_SEQ_LEN = 400
NGRAMS = SpecDecodeConfig(NGramPlanner(2, True), 3, 16, 0.2)


def capacity(slots=8, tokens=128, blocks=1000, **options):
    return Capacity(slots, tokens, MAX_SEQ_LEN, blocks, 4, **options)


class RanksEndToEnd(fake_runner.Runner):
    def __init__(self, per_rank, num_ranks, rng):
        super().__init__(total_capacity(per_rank, num_ranks), rng)
        self._layout = num_ranks, per_rank.num_blocks

    def forward(self, plan):
        num_ranks, num_blocks = self._layout
        plan.new_blocks[:, -1] += plan.new_blocks[:, 1] % num_ranks * num_blocks
        return super().forward(plan)


class Server:
    """One engine. It checks each answer against the request run alone."""

    def __init__(self, capacity, overlap=False, ranks=1, adapter_slots=0, speculation=None, never_preempt=False):
        self._rng, self._ids = random.Random(0), itertools.count()
        if ranks == 1:
            modes = (True, never_preempt, overlap, speculation, adapter_slots)
            self._process = process = EngineProcess(capacity, self._rng, Counter(), *modes)
            self.scheduler, self._step = process.scheduler, lambda: process.step() or process.outbox.pop()
        else:
            self.scheduler = DPAttentionScheduler(partial(Scheduler, num_lora_slots=adapter_slots), capacity, ranks)
            self._step = Engine(self.scheduler, RanksEndToEnd(capacity, ranks, self._rng), overlap).step
        self.live, self.outputs, self.tokens = {}, defaultdict(list), Counter()

    def add(self, user="", max_tokens=300, prompt_tokens=8, **fields):
        number, prompt = next(self._ids), self._rng.choices(range(1, fake_runner.VOCAB_SIZE), k=prompt_tokens)
        sampling = SamplingParams(max_tokens, seed=0)
        self.live[number] = SequenceRequest(number, number, 0, tuple(prompt), sampling, user=user, **fields)
        self.scheduler.add(self.live[number])
        return number

    def keep(self, count, user, **fields):
        """Tops the user's live requests up to `count`."""
        for _ in range(count - sum(each.user == user for each in self.live.values())):
            self.add(user, **fields)

    def step(self, count=1):
        for _ in range(count):
            report = self._step()
            self.stats = report.stats
            for output in report.outputs:
                request = self.live[output.sequence_id]
                self.outputs[request.id].append(output.token)
                self.tokens[request.user] += 1
                if output.finish_reason:
                    del self.live[request.id]
                    assert self.outputs[request.id] == fake_runner.run_alone(request, MAX_SEQ_LEN, False)[0]

    def steps_to_first_token(self, *numbers):
        """With overlap, a step's tokens are reported one step later. That step counts too."""
        for count in range(1, 2000):
            self.step()
            if all(self.outputs[number] for number in numbers):
                return count
        raise AssertionError("starved")


SHORTAGES = {
    "batch slots": {"capacity": capacity()},
    "blocks": {"capacity": capacity(slots=32, blocks=150)},
    "blocks, with windows": {"capacity": capacity(slots=32, blocks=220, groups=attention_groups(0, 16))},
    "batch slots, with drafts": {"capacity": capacity(), "speculation": NGRAMS},
    "batch slots, on three ranks": {"capacity": capacity(slots=3), "ranks": 3},
}
ONLY_FOR_PRIORITY = {
    "blocks, on two ranks": {"capacity": capacity(slots=32, blocks=150), "ranks": 2},
    "tokens": {"capacity": capacity(slots=64, tokens=32, blocks=2000)},
    "LoRA slots": {"capacity": capacity(slots=64, blocks=2000), "adapter_slots": 1},
    "LoRA slots, on three ranks": {"capacity": capacity(slots=4), "adapter_slots": 1, "ranks": 3},
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("shortage", SHORTAGES | ONLY_FOR_PRIORITY)
def test_an_urgent_request_has_its_first_token_within_three_steps(shortage, overlap):
    server = Server(overlap=overlap, **(SHORTAGES | ONLY_FOR_PRIORITY)[shortage])
    flood_adapter, own_adapter = ("1", "2") if "LoRA" in shortage else ("", "")
    server.keep(40, "flooder", max_tokens=100, lora_name=flood_adapter)
    for _ in range(3):
        server.step(20)
        assert server.stats.queued or "LoRA" in shortage
        assert server.steps_to_first_token(server.add(max_tokens=4, priority=1, lora_name=own_adapter)) <= 3
    while server.live:
        server.step()


@pytest.mark.parametrize("overlap", [False, True])
def test_several_urgent_requests_start_together_and_preempt_no_more_than_they_need(overlap):
    server = Server(capacity(), overlap)
    server.keep(20, "flooder")
    server.step(10)
    assert server.steps_to_first_token(*(server.add(priority=1) for _ in range(5))) <= 3
    server.step(20)
    assert server.stats.total_preemptions == 5


def test_an_urgent_prompt_takes_the_token_budget_from_a_long_prefill():
    server = Server(capacity(tokens=16))
    server.add(prompt_tokens=390, max_tokens=1)
    server.step()
    assert server.steps_to_first_token(server.add(prompt_tokens=45, priority=1)) == 3


def test_nobody_is_preempted_for_a_request_that_would_still_not_fit():
    server = Server(capacity(blocks=110))
    server.add(prompt_tokens=200, max_tokens=30, priority=1)
    server.add(max_tokens=30, priority=99)
    server.step(5)
    server.add(prompt_tokens=300, max_tokens=1)
    server.step(10)
    assert (server.stats.queued, server.stats.total_preemptions) == (1, 0)


def test_guaranteed_no_evict_only_puts_an_urgent_request_first_in_line():
    server = Server(capacity(slots=1), never_preempt=True)
    server.keep(5, "flooder", max_tokens=20)
    server.step()
    assert server.steps_to_first_token(server.add(priority=1)) == 20


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("shortage", SHORTAGES)
def test_a_polite_user_does_not_wait_for_a_flooders_long_outputs(shortage, overlap):
    server = Server(overlap=overlap, **SHORTAGES[shortage])
    server.keep(40, "flooder")
    for _ in range(3):
        server.step(15)
        assert server.stats.queued
        assert server.steps_to_first_token(server.add("polite", max_tokens=4)) <= PATIENCE_STEPS + 4


@pytest.mark.parametrize("flood_tokens", [5, 300])
@pytest.mark.parametrize("shortage", SHORTAGES)
def test_a_user_who_comes_late_gets_half_and_no_credit_for_the_time_before(shortage, flood_tokens):
    server = Server(overlap=flood_tokens == 300, **SHORTAGES[shortage])
    for step in range(900):
        if step == 300:
            server.tokens.clear()
            recomputed_before = server.stats.total_recomputed_tokens
        server.keep(40, "flooder", max_tokens=flood_tokens, prompt_tokens=1)
        server.keep(24 if step >= 300 else 0, "polite", max_tokens=30, prompt_tokens=1)
        server.step()
    recomputed = server.stats.total_recomputed_tokens - recomputed_before  # these count for the flooder too
    assert 0.4 < server.tokens["polite"] / (server.tokens.total() + recomputed) < 0.6
    assert server.stats.total_preemptions < 60, "the users preempt each other in turns"


def test_prompts_count_and_one_request_at_a_time_is_no_way_around_the_counter():
    server = Server(capacity(slots=1, tokens=400))
    for _ in range(800):
        server.keep(1, "long prompts", prompt_tokens=99, max_tokens=1)
        server.keep(5, "short prompts", prompt_tokens=9, max_tokens=1)
        server.step()
    assert server.tokens["short prompts"] / server.tokens["long prompts"] == pytest.approx(11, rel=0.1)


def test_an_endless_supply_of_new_users_starves_no_old_one():
    server = Server(capacity(slots=1))
    server.keep(3, "old", max_tokens=20)
    for number in range(600):
        while len(server.live) < 6:
            server.add(f"new {number} {len(server.live)}", max_tokens=20)
        server.step()
    assert server.tokens["old"] == 60


def test_a_full_pool_takes_from_the_user_who_holds_most():
    server = Server(capacity(blocks=150))
    server.keep(4, "flooder")
    server.step(10)
    polite = server.add("polite", max_tokens=200)
    server.step(210)
    assert server.stats.total_preemptions
    assert polite not in server.live


@pytest.mark.parametrize("overlap", [False, True])
def test_a_trickle_of_urgent_requests_does_not_starve_a_polite_user(overlap):
    server = Server(capacity(), overlap)
    server.keep(40, "flooder")
    for step in range(60):
        if step == 20:
            polite = server.add("polite", max_tokens=20)
        server.keep(1, "urgent", max_tokens=2, priority=1)
        server.step()
    assert polite not in server.live


def test_an_urgent_request_preempts_the_user_who_holds_most():
    server = Server(capacity())
    server.keep(7, "flooder")
    polite = server.add("polite")
    server.step(10)
    server.keep(5, "urgent", priority=1)
    server.step(3)
    assert (server.stats.total_preemptions, len(server.outputs[polite])) == (5, 13)


@pytest.mark.parametrize("num_users", [1, 2, 16])
def test_short_requests_that_end_often_do_not_switch_fairness_off(num_users):
    server = Server(capacity(slots=32, tokens=512, blocks=4000))
    server.keep(40, "flooder")
    for _ in range(20):
        server.keep(1, "polite 0", max_tokens=3, prompt_tokens=1)
        server.step()
    for step in range(60):
        if step == 20:
            server.tokens.clear()
        for user in range(num_users):
            server.keep(32 // num_users, f"polite {user}", max_tokens=3, prompt_tokens=1)
        server.step()
    assert server.tokens["flooder"] / server.tokens.total() < 0.65


@pytest.mark.parametrize(("slots", "num_users"), [(8, 3), (8, 6), (32, 4), (32, 24)])
def test_users_with_like_shares_whose_sequences_end_often_are_hardly_preempted(slots, num_users):
    server, rng = Server(capacity(slots=slots, tokens=512, blocks=4000)), random.Random(0)
    for _ in range(200):
        for user in range(num_users):
            server.keep(2 * slots // num_users + 1, str(user), max_tokens=rng.randint(4, 20))
        server.step()
    assert server.stats.total_preemptions <= 0.02 * (len(server.outputs) - len(server.live))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("priority", "max_steps"), [(1, 3), (50, 3), (99, PATIENCE_STEPS + 4)])
def test_a_request_preempts_although_the_one_before_it_waits_for_a_lora_slot(priority, max_steps, ranks, overlap):
    server = Server(capacity(blocks=2000), overlap, ranks, adapter_slots=1)
    server.add("holder", priority=1, lora_name="1")
    server.keep(20, "flooder", priority=99)
    server.step(10)
    server.add("waiter", priority=1, lora_name="2")
    assert server.steps_to_first_token(server.add("polite", priority=priority)) <= max_steps


@pytest.mark.parametrize("slots", [2, 8])
def test_an_urgent_request_goes_to_the_rank_whose_blocks_it_can_take(slots):
    server = Server(capacity(slots=slots, blocks=110), ranks=2)
    server.add(priority=1, prompt_tokens=250, max_tokens=140)
    server.step(3)
    server.keep(3, "flooder", priority=99, max_tokens=200)
    server.step(3)
    for _ in range(2):
        assert server.steps_to_first_token(server.add(priority=1, prompt_tokens=120, max_tokens=40)) == 1


def test_sequences_that_resume_from_the_cache_do_not_use_up_the_prefill_limit():
    server = Server(capacity(max_prefill_while_decoding=2))
    flood = [server.add("flooder", prompt_tokens=1) for _ in range(8)]
    server.step(40)  # each has filled ten blocks, so it resumes with one token to compute
    urgent = [server.add(priority=1, prompt_tokens=1) for _ in range(5)]
    server.step()
    for number in urgent:
        server.scheduler.cancel(number)
    server.step()
    assert (server.stats.total_preemptions, server.stats.running) == (5, len(flood))


def test_an_urgent_prompt_gets_the_tokens_of_its_victims():
    server = Server(capacity(tokens=9), adapter_slots=1)
    server.keep(3, "flooder", prompt_tokens=1, lora_name="1")
    server.step(3)
    assert server.steps_to_first_token(server.add(prompt_tokens=9, priority=1, lora_name="2")) == 1
