"""Embedding models and rerankers under the same bad luck. A decoder has a KV cache, and an encoder has none."""

import dataclasses

from steadylm.frontend.request_state import SequenceState
from steadylm.protocol.outputs import NO_TOKEN, WaitReason
from steadylm.protocol.pooling import PoolingParams
from steadylm.protocol.request import SamplingParams
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import ModelRunnerOutput
from tests.simulation import fake_runner
from tests.simulation.world import Client, EngineProcess, World


def pooled_positions(request):
    """As with mean pooling. An input that skips all of its tokens pools the last one."""
    end = len(request.prompt_ids)
    return range(min(request.pooling.num_skipped_tokens, end - 1), end)


def pool(request, hidden_states):
    """The result changes if a position is left out, or is added twice."""
    if fake_runner.NAN_TOKEN in request.prompt_ids:
        return b""
    return hash(tuple(hidden_states)).to_bytes(8, signed=True)


class PoolingRunner(fake_runner.Runner):
    """As in the real runner, a batch slot has a running total, and only a position that is computed adds to it."""

    def __init__(self, capacity, *arguments):
        super().__init__(capacity, *arguments)
        self._totals, self._is_encoder = [None] * capacity.max_batch_size, not capacity.has_kv_cache

    def sample(self, plan, _):
        results, ending = [], plan.batch_slots[plan.sampled].tolist()
        self._queue.append(lambda: results.append([pool(self._occupants[i][0], self._totals[i]) for i in ending]))
        self._progress()

        def wait():
            while not results:
                self._queue.popleft()()
            return ModelRunnerOutput([NO_TOKEN] * len(ending), [0.0] * len(ending), pooled=results[0])

        return wait

    def _forward(self, plan, draft_ids):
        if self._is_encoder:
            whole = [(each.batch_slot, len(each.tokens)) for each in plan.admissions]
            assert whole == list(zip(plan.batch_slots, plan.counts, strict=True)), "an encoder's input is chunked"
            if any(fake_runner.DEADLY_TOKEN in each.tokens for each in plan.admissions):
                raise fake_runner.Crash
        super()._forward(plan, draft_ids)
        for admission in plan.admissions:
            self._totals[admission.batch_slot] = []
        for batch_slot, start, end in zip(plan.batch_slots, plan.starts, plan.ends, strict=True):
            request, _, kv = self._occupants[batch_slot]
            self._totals[batch_slot] += kv[max(start, pooled_positions(request).start) : end]


class PoolingClient(Client):
    """Its output is the bytes of the pooled result."""

    @property
    def conversation(self):
        return [token % fake_runner.VOCAB_SIZE for token in self.requests[0].prompt_ids]

    def _run_alone(self, request):
        pooled = pool(request, fake_runner.kv_of(request, request.prompt_ids)[pooled_positions(request).start :])
        return list(pooled), "stop" if pooled else "error"


class PoolingEngineProcess(EngineProcess):
    runner_class, pooled_positions = PoolingRunner, staticmethod(pooled_positions)

    def _inspect(self, plan):
        counts, scheduler = self._counts, self.scheduler
        counts["waits for a step with room"] += scheduler._waiting_for is WaitReason.TOKEN_BUDGET
        for each in plan.admissions:
            counts["inputs of max_seq_len"] += len(each.tokens) == scheduler.capacity.max_seq_len
        for each in map(scheduler.sequences.get, plan.preempted):
            num_computed = each.num_lost if each.batch_slot is None else each.num_computed
            counts["preempted while pooling"] += num_computed > pooled_positions(each.request).start


class DecoderPoolingWorld(World):
    workload, requests_per_seed, engine_class = "pooled-decoder", 100, PoolingEngineProcess

    def _fit_to_model(self):
        """A pooling model has no drafts and no adapters. Its requests take few steps, so crashes must be frequent."""
        self._modes.pop("speculation", None)
        self._modes.pop("adapter_slots", None)
        self._adapters, self._kill_rate = [""], 2 * self._kill_rate

    def _new_samples(self, first):
        rng, max_seq_len, requests = self._rng, self._capacity.max_seq_len, []
        for index in range(rng.choice([1, 1, 1, 3])):
            prompt = (*first.prompt_ids, *self._tokens(index))[:max_seq_len]
            if rng.random() < 0.05:
                prompt = (*self._tokens(max_seq_len - len(prompt)), *prompt)
            params = PoolingParams(num_skipped_tokens=rng.choice([0, rng.randrange(len(prompt)), len(prompt)]))
            own_id = next(self._ids)
            request = dataclasses.replace(first, id=own_id, parent_id=own_id, sample_index=index, prompt_ids=prompt)
            requests.append(dataclasses.replace(request, sampling=SamplingParams(), grammar=None, pooling=params))
        samples = [SequenceState(request, 0, None, (), len(request.prompt_ids)) for request in requests]
        return samples, PoolingClient(requests, max_seq_len, False, self._pacer)


class EncoderWorld(DecoderPoolingWorld):
    workload = "encoder"

    def _fit_to_model(self):
        """As `plan_encoder_capacity` does."""
        super()._fit_to_model()
        old = self._capacity
        step_tokens = max(old.max_num_tokens, old.max_seq_len)
        self._capacity = Capacity(old.max_batch_size, step_tokens, old.max_seq_len, 0, old.block_size, groups=())
