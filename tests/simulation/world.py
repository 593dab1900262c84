"""The real step loop, scheduler, block pool, caches and `llm` request records, under a seed's worth of bad luck.

Messages between `llm` and the engine are delayed at random, and so are the device's steps and copies.
"""

import dataclasses
import itertools
import math
import random
from collections import Counter, deque
from concurrent.futures import Future

from steadylm.config.settings import Settings
from steadylm.engine.beam_driver import BeamDriver
from steadylm.engine.engine import Engine
from steadylm.frontend.pacer import TRITON_BUDGET, Pacer
from steadylm.frontend.request_manager import RequestManager
from steadylm.frontend.request_state import RequestState, SequenceState
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.outputs import StepStarted, WaitReason
from steadylm.protocol.request import ResponseOptions, SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import AttentionCost, Capacity
from steadylm.scheduler.kv_cache.spec import attention_groups
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.speculation import DraftModelPlanner, MTPPlanner, NGramPlanner, SpecDecodeConfig
from steadylm.text.detokenizer import IncrementalDetokenizer, StopStrings
from tests.simulation import fake_runner, invariants

TICK_S = 0.02
NO_STOPS, STOP_STRING = StopStrings(()), StopStrings([chr(97 + fake_runner.STOP_TOKEN)])


class Letters:
    """A vocabulary."""

    drops_first_space = False

    def token_bytes(self, token_id, skip_special_tokens=False):
        return b"%c" % (97 + token_id)

    def join_bytes(self, token_ids, skip_special_tokens):
        return b"".join(map(self.token_bytes, token_ids))


TOKEN_BYTES = [Letters().token_bytes(token) for token in range(fake_runner.VOCAB_SIZE)]


class Ledger:
    """In place of the observer."""

    def __init__(self):
        self.counts = Counter()

    def on_request_accepted(self, live):
        self.counts["accepted"] += 1

    def on_refused(self, reason, count=1):
        self.counts[reason.value] += count

    def on_request_finished(self, request, outcome, live, now_s):
        self.counts["ended"] += 1
        self.counts[outcome.value] += 1
        assert self.counts["accepted"] == live + self.counts["ended"], "accepted is not live plus ended"

    def _ignore(self, *_):
        pass

    on_sequence_started = on_preemption = on_first_token = on_token_gap = _ignore


class Client:
    """Checks its answer against each of its samples run alone."""

    probed_by_replies = counts_own_refusals = False
    needs_probes = True

    def __init__(self, requests, max_seq_len, has_stop_string, pacer):
        self.pacer = pacer
        self.requests, self._max_seq_len, self._has_stop_string = requests, max_seq_len, has_stop_string
        self._outputs, self._reasons = [[] for _ in requests], [None] * len(requests)
        self.ended = self.displaced = self.gone = self.stopped = self.has_deadline = False

    @property
    def conversation(self):
        """What its next turn would start with."""
        return [token % fake_runner.VOCAB_SIZE for token in self.requests[0].prompt_ids] + self._outputs[0]

    def probe(self, heartbeat):
        assert not self.ended, "probed after its end"
        return not self.gone

    def close(self):
        assert not self.ended, "a second ending"
        assert self.gone, "closed while it was reading"
        self.ended = True

    def send(self, reply):
        assert not self.ended, "a second ending"
        for update in reply.updates:
            assert self._reasons[update.sequence_index] is None, "output after a sample's end"
            self._outputs[update.sequence_index] += update.token_ids or update.pooled
            self._reasons[update.sequence_index] = update.finish_reason
        if reply.last:
            self.ended = True
            self._check(reply.error)

    def _run_alone(self, request):
        return fake_runner.run_alone(request, self._max_seq_len, self._has_stop_string)

    def _check(self, error):
        prompt = self.requests[0].prompt_ids
        if error and RequestError.from_wire(error).code is ErrorCode.OVERLOADED:
            assert not any(self._outputs), "displaced after it had been sent tokens"
            self.displaced = True
            return
        if error:
            assert fake_runner.DEADLY_TOKEN in prompt or fake_runner.NAN_TOKEN in prompt, f"an innocent failed: {error}"
            return
        for request, output, reason in zip(self.requests, self._outputs, self._reasons, strict=True):
            alone, alone_reason = self._run_alone(request)
            if reason in ("cancelled", "timeout"):
                assert self.has_deadline if reason == "timeout" else self.gone or self.stopped, f"{reason} unasked"
                alone, alone_reason = alone[: len(output)], reason
            assert (output, reason) == (alone, alone_reason), (
                f"{output, reason} differs from {alone, alone_reason} alone"
            )


class WatchedScheduler(Scheduler):
    """Checks each admission and each choice of victims as it is made, because a later one reorders the queue."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.overtakers, self.fairness_victims = [], []  # of this step
        self._machine = random.Random(self.capacity.num_blocks)

    def complete(self, plan, result):
        """The machine's speed varies wildly, and now and then it stalls."""
        token_s = self._machine.choice([1e-4, 0.01, 0.02, 0.05])
        stall_s = 60 if self._machine.random() < 0.01 else 0
        return super().complete(plan, result._replace(forward_s=token_s * int(plan.counts.sum()) + stall_s))

    def _try_admit(self, sequence, budget, plan):
        if sequence is not self.waiting.first():
            invariants.check_overtaking(self, sequence)
            self.overtakers.append(sequence.request.id)
        return super()._try_admit(sequence, budget, plan)

    def _find_victims(self, first, *others):
        victims = super()._find_victims(first, *others)
        self.fairness_victims += invariants.check_victims(self, first, victims)
        return victims


class GrammarQueue:
    """It compiles a grammar at once."""

    def __init__(self, scheduler):
        self._scheduler, self.cancel = scheduler, scheduler.cancel

    def add(self, request):
        self._scheduler.add(request, fake_runner.Matcher(request.output_ids) if request.grammar else None)


class EngineProcess:
    """The real step loop, between an inbox and an outbox."""

    runner_class, pooled_positions = fake_runner.Runner, None

    def __init__(self, capacity, rng, counts, reuse, never_preempt, overlap, speculation=None, adapter_slots=0):
        self._unfair_waits = invariants.UnfairWaits()
        self.scheduler = WatchedScheduler(
            capacity, reuse, never_preempt, speculation, adapter_slots, self.pooled_positions
        )
        self.engine = Engine(
            self.scheduler,
            self.runner_class(capacity, rng, bool(speculation and speculation.planner.lookahead)),
            overlap,
        )
        self.beams = BeamDriver(self.scheduler, GrammarQueue(self.scheduler), TOKEN_BYTES)
        self._never_evict = never_preempt or not capacity.has_kv_cache
        self._counts, self._fetches = counts, capacity.num_cpu_blocks > 0
        self.inbox, self.outbox = deque(), deque()
        self.add, self.cancel, self.stats = self.beams.add, self.beams.cancel, None

    def step(self):
        prefill_bound = invariants.PrefillBound(self.scheduler)
        plan, (earlier, _) = self.engine.schedule(), self.engine.in_flight
        self._counts["late chunks cut short"] += prefill_bound.check(plan)
        if not len(earlier) and not self.scheduler.cpu_cache.in_flight:
            invariants.check_progress(self.scheduler, plan, self._never_evict)
        invariants.check_copies(self.scheduler)
        invariants.check_adapters(self.scheduler, plan)
        self._counts["passed for want of a slot"] += invariants.check_order(self.scheduler, plan)
        if not self._never_evict:
            invariants.check_priority(self.scheduler, plan)
            self._counts["unfair waits"] += self._unfair_waits.check(self.scheduler, plan)
        self._count_preemptions(plan)
        invariants.check_drafts(self.scheduler, plan, earlier)
        self._inspect(plan)
        if admitted := self.beams.step_started(plan):
            self.outbox.append(admitted)
        self._counts.update("saves" if copy.to_cpu else "restores" for copy in plan.copies)
        self._counts["overlapped steps"] += bool(len(plan) and len(earlier))
        self._counts["overlapped drafts"] += bool(plan.verifies and len(earlier))
        if plan.verifies and self.scheduler.speculation.parallel_verification:
            self._counts["drafts verified in parallel" if plan.verifies_in_parallel else "drafts behind a mask"] += 1
        self._counts["drafts in a full house"] += bool(
            plan.verifies and self.scheduler.waiting and not self.scheduler.free_batch_slots
        )
        self._counts["draft model's reads"] += any(draft.prefill for draft in plan.drafts.values())
        if any(group.window for group in self.scheduler.capacity.groups):
            self._count_windows(plan)
        self.outbox.append(report := self.beams.complete(*self.engine.launch(plan)))
        self.stats = report.stats
        self._counts["waits for an adapter slot"] += self.stats.waiting_for is WaitReason.LORA_SLOT
        assert not (self._never_evict and self.stats.total_preemptions), "evicted despite the policy"
        assert not (self._never_evict and self.stats.starved and not self._fetches), "a reservation was not kept"
        invariants.check_conservation(self.scheduler, [self.engine.in_flight[0]])
        invariants.check_windows(self.scheduler, self.engine.in_flight[0])
        self.scheduler.overtakers.clear()
        self.scheduler.fairness_victims.clear()

    def _inspect(self, plan):
        """For another workload's own checks and counts, before the plan runs."""

    def _count_preemptions(self, plan):
        admitted = [each.request for each in plan.admissions]
        for victim in (self.scheduler.sequences[each].request for each in plan.preempted):
            self._counts["preempted for priority"] += any(each.priority < victim.priority for each in admitted)
            self._counts["preempted for fairness"] += any(
                each.request is victim for each in self.scheduler.fairness_victims
            )

    def _count_windows(self, plan):
        capacity, counts, sequences = self.scheduler.capacity, self._counts, self.scheduler.sequences
        slid = {
            each for each, sequence in sequences.items() if sequence.block_tables and sequence.block_tables[-1].first
        }
        counts["hits past a window"] += sum(each.request.id in slid for each in plan.admissions)
        counts["drafts past a window"] += sum(plan.sequence_ids[entry] in slid for entry in plan.drafts)
        counts["restores of windows"] += sum(not copy.to_cpu for copy in plan.copies)
        counts["preemptions with windows"] += len(plan.preempted)
        counts["longer than the pool"] += any(sequences[each].length > capacity.kv_cache_tokens for each in slid)


class World:
    """Its requests generate text. `BeamWorld` and `PoolingWorld` are the other workloads."""

    workload, requests_per_seed, engine_class = "generate", 200, EngineProcess

    def __init__(self, seed, full_house=False):
        self._rng = rng = random.Random(seed)
        block_size, pool_tokens = rng.choice([1, 2, 3, 5, 8, 16, 33]), rng.choice([8, 40, 150, 220, 220, 400])
        num_blocks = -(-pool_tokens // block_size)
        max_seq_len = min(num_blocks * block_size, rng.choice([24, 60, 200, 200]))
        batch_slots, budget = rng.choice([1, 2, 4, 8, 16]), rng.choice([3, 9, 32, 100, 500])
        self._capacity = Capacity(batch_slots, budget, max_seq_len, num_blocks, block_size)
        self._modes = {"reuse": rng.random() < 0.8, "never_preempt": rng.random() < 0.2, "overlap": rng.random() < 0.5}
        self._cancel_rate, self._kill_rate = rng.choice([0, 0.03, 0.3]), rng.choice([0, 0.003, 0.02])
        self._long_share = rng.choice([0, 0, 0.03])
        # Only outputs that outgrow their headroom, in a pool for a few, lead to preemption.
        if rng.random() < 0.04 or seed % PRESSED_EVERY == 11:
            self._capacity = Capacity(8, max(budget, 9), 130, -(-rng.randint(200, 400) // block_size), block_size)
            self._long_share, self._cancel_rate, max_seq_len = 0.7, self._cancel_rate / 10, 24
        self._crowd = 8
        if full_house:  # sixteen rows that a queue keeps full, with overlap and three draft tokens
            self._capacity = Capacity(16, 500, 200, -(-3000 // block_size), block_size)
            self._modes["overlap"], self._crowd, max_seq_len = True, 24, 200
            self._modes["speculation"] = SpecDecodeConfig(self._drafter(), 3, 16, 0.2, parallel_verification=True)
        elif rng.random() < 0.4:
            limits = rng.choice([1, 3, 7]), rng.choice([1, 4, 16]), rng.choice([0.05, 0.2, 0.6])
            self._modes["speculation"] = SpecDecodeConfig(self._drafter(), *limits, parallel_verification=seed % 2 == 0)
        host_blocks = rng.choice([0, 0, 2, self._capacity.num_blocks, 20 * self._capacity.num_blocks])
        self._capacity = dataclasses.replace(
            self._capacity, num_cpu_blocks=host_blocks, max_prefill_while_decoding=rng.choice([None, None, 2, 20])
        )
        if seed % 2 and not self._capacity.max_prefill_while_decoding:
            costs = AttentionCost(200, 0.01), AttentionCost(30, 0.01)
            self._capacity = dataclasses.replace(self._capacity, max_prefill_while_decoding=110, attention_costs=costs)
        if seed % PRESSED_EVERY == 11:  # most windowed models' sequences grow too little to be preempted
            self._modes["never_preempt"], blocks = False, self._capacity.blocks_for(900)
            self._capacity = dataclasses.replace(
                self._capacity, groups=attention_groups(0, 7, 7), num_blocks=blocks, max_seq_len=200
            )
        elif seed % 5 in (1, 4) and seed % 3:
            max_seq_len = self._add_windows(max_seq_len)
        self._adapters = [""]
        if seed % 4 == 3:
            self._modes["adapter_slots"] = rng.choice([1, 2, 3])
            self._adapters += map(str, range(1, rng.choice([3, 6])))
        self._users = rng.choice([[""], "aaaaaab", "aaaaaabcd", "abcdefghijklmnop"])  # "a" floods
        self._is_flooded = seed % FLOODED_EVERY == 7 or seed % (2 * FLOODED_EVERY) == 2  # with and without adapters
        if self._is_flooded:  # the long outputs of "a" fill the batch, and the short requests of the others end often
            groups, blocks = self._capacity.groups, self._capacity.blocks_for(rng.choice([500, 1000]))
            self._capacity = dataclasses.replace(
                self._capacity, max_batch_size=8, max_seq_len=100, num_blocks=blocks * len(groups)
            )
            self._users, self._crowd, self._cancel_rate, max_seq_len = "bbc", 20, self._cancel_rate / 10, 24
        self._fit_to_model()
        self._prefixes = [self._tokens(rng.randrange(max_seq_len // rng.choice([1, 4]))) for _ in range(3)]

        self._ledger, self._ids, self._now_s = Ledger(), itertools.count(), 0.0
        self.counts = self._ledger.counts
        settings = Settings(max_queued_requests=rng.choice([4, 20]), stream_interval=rng.choice(["auto", 1, 4]))
        self._max_samples = self._capacity.max_batch_size + settings.max_queued_requests
        self._requests = RequestManager(
            settings,
            self._capacity,
            self._ledger,
            [lambda message: self._engine.inbox.append(message)],
        )
        self._pacer = Pacer(settings.stream_interval, TRITON_BUDGET, is_congested=lambda now_s: rng.random() < 0.3)
        (self._detector,) = self._requests.router.detectors
        self._engine, self._clients, self._checks = None, {}, []

    @classmethod
    def simulate(cls, seed):
        try:
            return cls(seed, full_house=seed % FULL_HOUSE_EVERY == FULL_HOUSE_EVERY - 1).run(cls.requests_per_seed)
        except Exception as error:
            options = f"--workload {cls.workload} --first-seed {seed} --requests {cls.requests_per_seed}"
            error.add_note(f"Replay with: scripts/simulate {options}")
            raise

    def run(self, requests):
        """Returns how often each kind of thing happened."""
        quiet_ticks = 0
        while self.counts["accepted"] < requests or self._requests or not self._engine_is_idle():
            ended_before = self.counts["ended"]
            self._now_s += TICK_S
            while self.counts["accepted"] < requests and self._rng.random() < (
                0.02 if len(self._requests) > self._crowd else 0.6
            ):
                self._arrive()
            if self._rng.random() < self._cancel_rate:
                self._cancel()
            self._turn_engine()
            self._finish_checks()
            self._requests.tick(self._now_s)
            quiet_ticks = 0 if self.counts["ended"] > ended_before else quiet_ticks + 1
            assert quiet_ticks < 20_000, "no request ends any more"

        assert all(client.ended for client in self._clients.values()), "a request never ended"
        assert self._engine.scheduler.block_pool.num_free == self._capacity.num_blocks
        admission = self._requests._admission
        assert all((limit.used, limit.held, limit.ranking) == (0, {}, []) for limit in admission.limits)
        assert self._requests.router.load(0) == 0
        cpu_cache = self._engine.scheduler.cpu_cache
        assert cpu_cache.cpu_blocks.num_free == cpu_cache.cpu_blocks.num_blocks
        invariants.check_nothing_is_left(self._engine.scheduler, cpu_cache, self._requests, self._detector, admission)
        invariants.check_nothing_is_left(
            self._engine.scheduler.waiting, self._engine.scheduler.shares, self._engine.beams
        )
        self._count_engines_work()
        return self.counts

    def _fit_to_model(self):
        """For another workload to change the settings that the seed has chosen."""

    def _add_windows(self, longest_prefix):
        """The pool may be too small for the context in every layer. Returns a new limit for prefixes."""
        rng, capacity = self._rng, self._capacity
        windows = rng.choice([[1], [1], [0, 1], [0, 1, 1, 1], [0, 0, 1], [0, 1, 3], [1, 2]])
        if isinstance(getattr(self._modes.get("speculation"), "planner", None), DraftModelPlanner) and windows[0]:
            windows = [0, *windows]
        window = rng.choice([1, 2, 5, 8, 17, 40])
        self._capacity = dataclasses.replace(
            capacity,
            groups=attention_groups(*(window * each for each in windows)),
            num_blocks=max(int(capacity.num_blocks * rng.choice([0.3, 0.6, 1])), 2) * len(windows),
            max_seq_len=max(capacity.max_seq_len, 60),
        ).fit_max_seq_len()
        return rng.choice([longest_prefix, max(self._capacity.max_seq_len, 4)])

    def _engine_is_idle(self):
        engine = self._engine
        return engine and not (engine.inbox or engine.outbox or engine.engine.has_work)

    def _drafter(self):
        rng = self._rng
        return rng.choice(
            [
                NGramPlanner(rng.choice([1, 2, 8]), rng.random() < 0.5),
                DraftModelPlanner(rng.choice([30, 200])),
                MTPPlanner(),
            ]
        )

    def _tokens(self, count):
        return self._rng.choices(range(1, fake_runner.VOCAB_SIZE), k=count)

    def _new_request(self):
        """What the samples of a prompt have in common."""
        rng, max_seq_len = self._rng, self._capacity.max_seq_len
        prompt = rng.choice([[], [], *self._prefixes]) + self._tokens(rng.randint(0, 6)) or [1]
        if any(group.window for group in self._capacity.groups) and self._clients and rng.random() < 0.2:
            prompt = self._clients[rng.choice(list(self._clients)[-12:])].conversation + prompt[-3:]
        prompt = prompt[: max_seq_len - 1]
        if rng.random() < 0.004:
            prompt[-1] = rng.choice([fake_runner.NAN_TOKEN, fake_runner.DEADLY_TOKEN])
        long = rng.random() < self._long_share
        sampling = SamplingParams(
            max_tokens=None if long or rng.random() < 0.05 else rng.randint(1, 6),
            stop_token_ids=() if long else (fake_runner.END_TOKEN,),
            stop_words_list=((5,),) if rng.random() < 0.1 and not long else (),
            seed=rng.randrange(4),
        )
        if "speculation" in self._modes and rng.random() < 0.3:
            sampling = dataclasses.replace(sampling, seed=fake_runner.REPETITIVE_SEED, max_tokens=rng.randint(5, 25))
        first = SequenceRequest(
            0, next(self._ids), 0, tuple(prompt), sampling, priority=rng.choice([50, 50, 50, 1, 99])
        )
        first = dataclasses.replace(
            first, grammar=rng.choice(["", "", "", "", "thirds"]), cache_salt=rng.choice("aaab")
        )
        if self._users[1:]:
            first = dataclasses.replace(first, user=rng.choice(self._users))
        if self._is_flooded:
            first = self._in_a_flood(first)
        if self._adapters[1:]:
            first = dataclasses.replace(first, lora_name=rng.choice(self._adapters))
        return first

    def _new_samples(self, first):
        """Returns them with their client."""
        rng, prompt = self._rng, first.prompt_ids
        stops = STOP_STRING if rng.random() < 0.1 else NO_STOPS
        count = rng.choice([1, 1, 1, 1, 1, 1, 1, 3])
        requests = [dataclasses.replace(first, id=next(self._ids), sample_index=index) for index in range(count)]
        samples = [
            SequenceState(request, 0, IncrementalDetokenizer(Letters(), stops, True), (), len(prompt))
            for request in requests
        ]
        for sample in samples if first.grammar and first.parent_id % 2 else ():
            sample.check_output = self._start_check
        return samples, Client(requests, self._capacity.max_seq_len, stops is STOP_STRING, self._pacer)

    def _arrive(self):
        rng, first = self._rng, self._new_request()
        (samples, client), ticket = self._new_samples(first), str(first.parent_id)
        client.has_deadline = rng.random() < 0.1
        deadline_s = self._now_s + rng.random() * 30 * TICK_S if client.has_deadline else math.inf
        options = ResponseOptions(stream=rng.random() < 0.5, num_return_sequences=len(samples), ticket=ticket)
        request = RequestState(options, samples, client, str(first.parent_id % 50), self._now_s, deadline_s)
        before = invariants.holdings(self._requests)
        try:
            self._requests.add_request(request)
            self._clients[ticket] = client
        except RequestError as error:
            self.counts["refused"] += 1
            if error.code is ErrorCode.OVERLOADED:
                invariants.check_refusal(request, before, self._max_samples)
        for displaced in invariants.check_displacement(request, before, self._requests, self._max_samples):
            by_priority = displaced.sequences[0].request.priority > first.priority
            self.counts["displaced by priority" if by_priority else "displaced for fairness"] += 1

    def _start_check(self, output_ids):
        self.counts["output checks"] += 1
        self._checks.append(Future())
        return self._checks[-1]

    def _finish_checks(self):
        """A check takes several ticks, in which its request may be stopped or its engine die."""
        if round(self._now_s / TICK_S) % 5 == 0:
            while self._checks:
                if (check := self._checks.pop()).set_running_or_notify_cancel():
                    check.set_result(None)

    def _in_a_flood(self, request):
        """User "a" sends its long requests in bursts."""
        if request.parent_id % 120 < 24:
            return dataclasses.replace(request, user="a", priority=50, sampling=SamplingParams(70, seed=0))
        sampling = dataclasses.replace(request.sampling, max_tokens=self._rng.randint(2, 3))
        return dataclasses.replace(request, priority=self._rng.choice([*[50] * 6, 1, 1, 1, 99]), sampling=sampling)

    def _cancel(self):
        """Of one of the latest requests, which may well have ended or been cancelled before."""
        for ticket in itertools.islice(reversed(self._clients), self._rng.randrange(12), None):
            match self._rng.randrange(4):
                case 0:
                    self._clients[ticket].gone = True
                case 3:
                    self._clients[ticket].gone = True
                    self._requests.abandon(self._now_s, ticket)
                case 1:
                    self._clients[ticket].stopped = True
                    self._requests.stop(self._now_s, ticket, "")
                case 2:  # clients' ids repeat
                    for other, client in self._clients.items():
                        client.stopped |= int(other) % 50 == int(ticket) % 50
                    self._requests.stop(self._now_s, "", str(int(ticket) % 50))
            return

    def _turn_engine(self):
        rng, engine = self._rng, self._engine
        if engine is None:
            if rng.random() < 0.3:
                self._engine = self.engine_class(self._capacity, rng, self.counts, **self._modes)
                self._requests.engine_ready()
            return
        while engine.inbox and rng.random() < 0.9:
            engine.inbox.popleft().apply(engine)
        # Nothing can tell a request on trial from a kill that strikes just then, so kills spare trials.
        died = rng.random() < self._kill_rate and self._detector.isolated is None
        try:
            engine.step()
        except fake_runner.Crash:
            died = True
        while engine.outbox and (died or rng.random() < 0.9):
            message = engine.outbox.popleft()
            if isinstance(message, StepStarted):
                self._requests.process_step_started(message)
            else:
                self._requests.process_outputs(message, self._now_s)
        if died:
            self._count_engines_work()
            self.counts["engine deaths"] += 1
            self.counts["convicted"] += self._requests.engine_lost(self._now_s)
            self._engine = None

    def _count_engines_work(self):
        if stats := self._engine.stats:
            self.counts.update(steps=stats.iteration, preemptions=stats.total_preemptions)
            self.counts["reused blocks"] += stats.total_reused_blocks
            self.counts["accepted draft tokens"] += stats.total_accepted_tokens
            self.counts["rejected draft tokens"] += stats.total_draft_tokens - stats.total_accepted_tokens


FULL_HOUSE_EVERY = 20
PRESSED_EVERY = 100
FLOODED_EVERY = 20
