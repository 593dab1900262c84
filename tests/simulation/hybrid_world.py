"""The other workloads on a model with recurrent layers, whose runner notices any wrong, stale or mixed-up state."""

import dataclasses
import itertools
from typing import NamedTuple

from steadylm.protocol.outputs import WaitReason
from steadylm.scheduler.speculation import DraftModelPlanner
from tests.simulation import fake_runner, invariants
from tests.simulation.beam_world import BeamEngineProcess, BeamWorld
from tests.simulation.image_world import ImageEngineProcess, ImageRunner, ImageWorld
from tests.simulation.pooling_world import DecoderPoolingWorld, PoolingEngineProcess, PoolingRunner
from tests.simulation.world import EngineProcess, World


class State(NamedTuple):
    """What the kernels promise of a row, and no more: it resumes at most `max_rewind` before its furthest position."""

    furthest: int
    at: dict[int, int]
    """For each position that it can resume at, a hash of all the tokens before it."""

    def advanced(self, kv, start, end, max_rewind):
        """`kv` has the hashes that the slot's own tokens lead to."""
        assert start == 0 or start in self.at, "a state is resumed at a position that it does not have"
        assert start == 0 or self.at[start] == kv[start - 1], "a state belongs to other tokens"
        furthest = max(self.furthest, end) if start else end
        kept = {position: value for position, value in self.at.items() if start and position <= start}
        at = kept | {position + 1: kv[position] for position in range(max(start, end - max_rewind - 1), end)}
        return State(furthest, {position: value for position, value in at.items() if position >= furthest - max_rewind})


class SnapshotPart(NamedTuple):
    serial: int
    index: int
    state: State
    kind: str
    blocks: tuple[int, ...]


class RecurrentRunner(fake_runner.Runner):
    """A row is never cleared, and a snapshot's blocks are ordinary ones, which anything may overwrite."""

    max_rewind, draft_is_recurrent, counts = 0, False, None  # `HybridEngineProcess` sets these

    def __init__(self, capacity, *arguments):
        super().__init__(capacity, *arguments)
        self._states = [State(0, {})] * capacity.max_batch_size
        self._draft_states = list(self._states)
        self._snapshot_blocks, self._serials = capacity.snapshot_blocks, itertools.count()

    def _load_state(self, batch_slot, blocks):
        parts = [self._blocks[block][0] for block in blocks]
        assert all(isinstance(part, SnapshotPart) for part in parts), "a snapshot has been overwritten"
        assert [part[:2] for part in parts] == [(parts[0].serial, index) for index in range(self._snapshot_blocks)], (
            "the blocks of several snapshots are mixed"
        )
        self._states[batch_slot] = parts[0].state
        self.counts[f"hits on {parts[0].kind} snapshot"] += 1
        self.counts["hits on a restored snapshot"] += parts[0].blocks != blocks

    def _forward(self, plan, draft_ids):
        super()._forward(plan, draft_ids)
        loaded = {load.batch_slot for load in plan.state_loads}
        for batch_slot, start, count in zip(
            *(a.tolist() for a in (plan.batch_slots, plan.starts, plan.counts)), strict=True
        ):
            state, kv = self._states[batch_slot], self._occupants[batch_slot][2]
            self.counts["hits that undo a draft" if batch_slot in loaded else "state rewound"] += (
                0 < start < state.furthest
            )
            self._states[batch_slot] = state.advanced(kv, start, start + count, self.max_rewind)
        for batch_slot, blocks, _ in plan.state_saves:
            request, state = self._occupants[batch_slot][0], self._states[batch_slot]
            kind = "a prompt's" if state.furthest <= len(request.prompt_ids) else "an output's"
            serial = next(self._serials)
            for index, block in enumerate(blocks):
                part = SnapshotPart(serial, index, state, "a beam's" if request.beam_step else kind, blocks)
                self._blocks[block][:] = [part, *self._garbage()[1:]]

    def _run_draft_model(self, batch_slot, draft):
        """It reads its own draft tokens one by one, all but the last."""
        super()._run_draft_model(batch_slot, draft)
        if self.draft_is_recurrent:
            self.counts["recurrent draft model's reads"] += 1
            state, kv, end = self._draft_states[batch_slot], self._occupants[batch_slot][2], draft.prefill.stop
            for start, stop in itertools.pairwise([draft.prefill.start, *range(end, end + max(draft.size, 1))]):
                state = state.advanced(kv, start, stop, self.max_rewind)
            self._draft_states[batch_slot] = state


class HybridEngineProcess(EngineProcess):
    runner_class = RecurrentRunner

    def __init__(self, capacity, rng, counts, **modes):
        super().__init__(capacity, rng, counts, **modes)
        runner, speculation = self.engine.runner, self.scheduler.speculation
        runner.counts = counts
        if speculation:
            runner.max_rewind = speculation.max_draft_len
            runner.draft_is_recurrent = getattr(speculation.planner, "is_recurrent", False)

    def step(self):
        super().step()
        snapshots, planner = self.scheduler._kv.snapshots, self.scheduler._snapshots
        assert len(snapshots._id_of) <= snapshots._max_entries, "the index of snapshots is not bounded"
        assert list(planner._in_flight) == [save.id for save in self.engine.in_flight[0].state_saves]

    def _inspect(self, plan):
        super()._inspect(plan)
        counts, scheduler = self._counts, self.scheduler
        entry_of = {batch_slot: entry for entry, batch_slot in enumerate(plan.batch_slots.tolist())}
        for save in plan.state_saves:
            entry = entry_of[save.batch_slot]
            counts["snapshots in decoding" if plan.sampled[entry] else "snapshots in a prefill"] += 1
            counts["snapshots beside a draft"] += bool(plan.draft_counts[entry])
            counts["overlapped snapshots"] += bool(len(self.engine.in_flight[0]))
        for admission in plan.admissions:
            has_output = len(admission.tokens) > len(admission.request.prompt_ids) and not admission.request.beam_step
            counts["resumed from a snapshot"] += has_output and admission.cached_tokens > 0
        for sequence in scheduler.running:
            for stop in sequence.snapshot_stops:
                is_in_flight = any(save[:2] == (sequence, stop) for save in scheduler._snapshots._in_flight.values())
                assert stop > sequence.num_computed or is_in_flight, "others wait for a snapshot that will never come"
        if scheduler._waiting_for is WaitReason.TOKEN_BUDGET and scheduler.waiting:
            counts["waits for a snapshot"] += invariants.awaits_snapshot(scheduler, scheduler.waiting.first())


class HybridWorld(World):
    workload, requests_per_seed, engine_class = "hybrid", 100, HybridEngineProcess

    def _fit_to_model(self):
        """A snapshot may be a sliver of the pool, or more than all of it. Usually the pool has room for a few."""
        super()._fit_to_model()
        rng, speculation = self._rng, self._modes.get("speculation")
        size = rng.choice([1, 1, 2, 3, 5, 20])
        num_blocks = self._capacity.num_blocks + rng.choice([0, 1, 4, 20]) * size
        self._capacity = dataclasses.replace(self._capacity, snapshot_blocks=size, num_blocks=num_blocks)
        if speculation and isinstance(speculation.planner, DraftModelPlanner) and rng.random() < 0.7:
            planner = dataclasses.replace(speculation.planner, is_recurrent=True)
            self._modes["speculation"] = dataclasses.replace(speculation, planner=planner)

    def _new_request(self):
        """Many requests are the next turn of a chat that has just ended, since only those start from an output."""
        request = super()._new_request()
        ended = [client for client in itertools.islice(reversed(self._clients.values()), 12) if client.ended]
        if not ended or self._rng.random() < 0.7:
            return request
        client = self._rng.choice(ended)
        prompt = (*client.conversation, *self._tokens(2))[: self._capacity.max_seq_len - 1]
        last = client.requests[0]
        return dataclasses.replace(request, prompt_ids=prompt, cache_salt=last.cache_salt, lora_name=last.lora_name)


class HybridBeamEngineProcess(HybridEngineProcess, BeamEngineProcess):
    pass


class HybridBeamWorld(HybridWorld, BeamWorld):
    workload, requests_per_seed, engine_class = "hybrid-beams", 50, HybridBeamEngineProcess


class RecurrentPoolingRunner(RecurrentRunner, PoolingRunner):
    pass


class HybridPoolingEngineProcess(HybridEngineProcess, PoolingEngineProcess):
    runner_class = RecurrentPoolingRunner


class HybridPoolingWorld(HybridWorld, DecoderPoolingWorld):
    workload, engine_class = "pooled-hybrid", HybridPoolingEngineProcess


class RecurrentImageRunner(RecurrentRunner, ImageRunner):
    pass


class HybridImageEngineProcess(HybridEngineProcess, ImageEngineProcess):
    runner_class = RecurrentImageRunner


class HybridImageWorld(HybridWorld, ImageWorld):
    workload, engine_class = "hybrid-images", HybridImageEngineProcess

    def _fit_to_model(self):
        """Recurrent layers are causal, so no such model has bidirectional tiles."""
        super()._fit_to_model()
        self._capacity = dataclasses.replace(self._capacity, vision=self._capacity.vision._replace(bidirectional=False))
