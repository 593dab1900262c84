"""Chunks sized by time. The steps' times come from an imaginary machine, so nothing here reads a clock."""

import itertools
import statistics
from dataclasses import replace
from typing import NamedTuple

import pytest

from steadylm.scheduler.capacity import AttentionCost, Capacity
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import request

CONTEXT = 32_768
DOUBLES_AT = 3072  # the position at which SmolLM2-135M's attention equals its matmuls
CAPACITY = Capacity(
    256,
    512,
    CONTEXT,
    4096,
    32,
    max_prefill_while_decoding=320,
    attention_costs=(AttentionCost(CONTEXT, 1 / DOUBLES_AT),),
)


class Machine(NamedTuple):
    fixed_s: float
    token_s: float

    def step_s(self, plan):
        positions = (range(start, end) for start, end in zip(plan.starts, plan.ends, strict=True))
        return self.fixed_s + self.token_s * sum(1 + each / DOUBLES_AT for each in itertools.chain(*positions))


FAST, SMALL_MODEL = Machine(0.005, 0.0003), Machine(0.01, 0.0014)


class Server:
    def __init__(self, machine, capacity=CAPACITY):
        self.machine, self.scheduler, self.now_s = machine, Scheduler(capacity), 0.0
        self._ids, self.times_s = itertools.count(), {}  # of each request: its arrival, and then its tokens

    def add(self, prompt_length, max_tokens, first_token=None):
        number = next(self._ids)
        first_token = CONTEXT * number if first_token is None else first_token
        self.scheduler.add(request(number, prompt_length, first_token, max_tokens=max_tokens, detect_loops=False))
        self.times_s[number] = [self.now_s]
        return number

    def step(self):
        """Returns the tokens that each sequence computed."""
        plan = self.scheduler.schedule()
        count, step_s = int(plan.sampled.sum()), self.machine.step_s(plan)
        self.now_s += step_s
        result = ModelRunnerOutput([7] * count, [0.0] * count, forward_s=step_s)
        for output in self.scheduler.complete(plan, result).outputs:
            self.times_s[output.sequence_id].append(self.now_s)
        return dict(zip(plan.sequence_ids.tolist(), plan.counts.tolist(), strict=True))

    def start_stream(self):
        self.add(128, max_tokens=10_000)
        self.step()
        self.step()
        return self

    def chunks(self, prompt_length, first_token=None):
        """Prefills a prompt. A chunk after the first includes the token that every running sequence gets."""
        number, sizes = self.add(prompt_length, 1, first_token), []
        while number in self.scheduler.sequences:
            sizes.append(self.step()[number] - bool(sizes))
        return sizes


def test_chunks_shrink_along_a_prompt_and_come_in_few_sizes():
    *sizes, _ = Server(FAST).start_stream().chunks(30_000)
    assert sizes == sorted(sizes, reverse=True)
    assert set(sizes) == set(range(32, 320, 32))


def test_chunks_stop_shrinking_past_a_sliding_window():
    windowed = replace(CAPACITY, attention_costs=(AttentionCost(1024, 1 / DOUBLES_AT),))
    assert min(Server(FAST, windowed).start_stream().chunks(8000)[:-1]) == 224


@pytest.mark.parametrize(
    ("machine", "size"),
    [
        (FAST, 288),
        (Machine(0.01, 0.003), 128),
        (Machine(0.07, 0.006), 160),
        (Machine(0.06, 0.1), 32),
    ],
    ids=["the most", "half a second", "16 times the fixed time", "the least"],
)
def test_a_slower_model_gets_smaller_chunks_unless_its_fixed_time_would_show(machine, size):
    assert Server(machine).start_stream().chunks(1000)[0] == size


def test_chunks_follow_a_change_of_speed():
    server = Server(FAST).start_stream()
    server.machine = Machine(0.005, 0.005)
    server.chunks(2000)
    assert server.chunks(1000)[0] == 96
    server.machine = FAST
    server.chunks(2000)
    assert server.chunks(1000)[0] == 288


def test_a_chunk_after_a_cached_prefix_is_sized_for_its_position():
    server = Server(FAST).start_stream()
    server.chunks(8192, first_token=10**8)
    assert server.chunks(9000, first_token=10**8)[0] == 64


def test_a_late_chunk_that_finds_the_limit_spent_still_advances_and_ends_the_admissions():
    server = Server(FAST).start_stream()
    server.chunks(8192, first_token=10**8)
    early, late, _ = server.add(200, 1), server.add(9000, 1, first_token=10**8), server.add(200, 1)
    assert server.step() == {0: 1, early: 200, late: 1}


@pytest.mark.parametrize("machine", [FAST, SMALL_MODEL])
def test_in_a_closed_loop_of_long_prompts_a_first_token_takes_about_one_prefill(machine):
    """The benchmark's W3. With small chunks, each stream ends early, and its successor queues behind three prompts."""
    server = Server(machine).start_stream()
    server.scheduler.cancel(0)
    del server.times_s[0]
    while len(server.times_s) < 8 or server.scheduler.sequences:
        while len(server.times_s) < 8 and len(server.scheduler.sequences) < 4:
            server.add(1024, max_tokens=16)
        server.step()
    first_tokens_s = [times_s[1] - times_s[0] for times_s in server.times_s.values()]
    assert statistics.median(first_tokens_s) < 1.1 * min(first_tokens_s)


@pytest.mark.parametrize("machine", [FAST, SMALL_MODEL])
def test_a_streams_gap_beside_long_prompts_is_below_that_of_256_tokens_at_position_1024(machine):
    """The benchmark's W5."""
    server = Server(machine)
    streams = [server.add(64, max_tokens=256) for _ in range(8)]
    server.step()
    server.add(2048, 16)
    server.add(2048, 16)
    while server.scheduler.sequences:
        server.step()
    gaps_s = [later - earlier for each in streams for earlier, later in itertools.pairwise(server.times_s[each][1:])]
    assert max(gaps_s) < machine.fixed_s + 256 * (1 + 1024 / DOUBLES_AT) * machine.token_s


@pytest.mark.parametrize("num_earlier_prompts", [0, 1])
def test_a_pause_shrinks_one_chunk_at_most(num_earlier_prompts):
    """It may come in the very first step, as a compilation does."""
    server = Server(FAST)
    for _ in range(num_earlier_prompts):
        server.chunks(1000)
    server.machine = FAST._replace(fixed_s=60)
    server.add(128, max_tokens=10_000)
    server.step()
    server.machine = FAST
    assert min(server.chunks(1000)[1:-1]) >= 224


def test_tiny_prompts_between_long_ones_do_not_make_the_machine_look_slow():
    server = Server(Machine(0.07, 0.006)).start_stream()
    for _ in range(2):
        server.chunks(2)
    assert server.chunks(1000)[0] == 160
