"""Replays among ordinary requests. Their claims are true, altered, cut short or too long."""

import dataclasses

import numpy as np

from steadylm.protocol.outputs import TokenLogprobs
from steadylm.runner.replay import Replayer
from steadylm.scheduler.mask_budget import MAX_REPLAY_MASKS
from tests.simulation import fake_runner
from tests.simulation.hybrid_world import HybridEngineProcess, HybridWorld, RecurrentRunner
from tests.simulation.image_world import ImageEngineProcess, ImageRunner, ImageWorld, as_seen
from tests.simulation.world import EngineProcess, World


class ReplayRunner(fake_runner.Runner):
    """The real `Replayer` finds the claimed positions. As in the real runner, their masks are made at the launch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._replayer = Replayer(sampler=None, compute_logits=None)

    def forward(self, plan):
        forward, replayed = super().forward(plan), {}
        self._replayer.admit(plan.admissions)
        for chunk in self._replayer.take_chunks(plan):
            mask, allowed = self._masks[chunk.batch_slot], []
            assert not mask or len(chunk.claimed_ids) <= MAX_REPLAY_MASKS, "a step has too many masks"
            for length, token in enumerate(chunk.claimed_ids, chunk.position):
                allowed.append(mask and np.unpackbits(mask.bits(length), bitorder="little"))
                if mask:
                    mask.history.append(token)

            def draw(chunk=chunk, allowed=allowed):
                request, _, kv = self._occupants[chunk.batch_slot]
                replayed[chunk.sequence_id] = [
                    TokenLogprobs(fake_runner.next_token(request, kv[:length], each), 0.0)
                    for length, each in enumerate(allowed, chunk.position)
                ]

            self._queue.append(draw)
        return forward, replayed

    def sample(self, plan, forward):
        wait = super().sample(plan, forward[0])
        return lambda: wait()._replace(replayed=forward[1])


class ReplayEngineProcess(EngineProcess):
    runner_class = ReplayRunner

    def _inspect(self, plan):
        super()._inspect(plan)
        counts, sequences = self._counts, self.scheduler.sequences
        for admission in (each for each in plan.admissions if each.request.replay_ids):
            assert admission.cached_tokens < len(admission.settled_tokens), "a claim is taken from the prefix cache"
            counts["replays from a prefix hit"] += admission.cached_tokens > 0
            counts["replays resumed after a crash"] += bool(admission.request.output_ids)
            num_known = len(admission.request.prompt_ids) + len(admission.request.output_ids)
            counts["replays resumed after a preemption"] += len(admission.settled_tokens) > num_known
        for entry, sequence_id in enumerate(plan.sequence_ids.tolist()):
            if (sequence := sequences[sequence_id]).request.replay_ids:
                assert not plan.draft_counts[entry], "a replay has a draft"
                is_within_claim = not plan.sampled[entry] and plan.ends[entry] > sequence.prompt_length
                counts["claims in several chunks"] += is_within_claim
                counts["claims in several chunks, with a grammar"] += is_within_claim and bool(sequence.matcher)
                counts["overlapped claims"] += is_within_claim and sequence.steps_in_flight > 1
                counts["replays beside drafts"] += plan.verifies


class ReplayWorld(World):
    workload, requests_per_seed, engine_class = "replay", 100, ReplayEngineProcess

    def _new_samples(self, first):
        """All samples get the claim of the first, which is false for most of the others."""
        rng, max_seq_len = self._rng, self._capacity.max_seq_len
        if rng.random() < 0.5:
            return super()._new_samples(first)
        sampling = dataclasses.replace(first.sampling, max_tokens=rng.choice([1, 4, 30, None]))
        first = dataclasses.replace(first, sampling=sampling)
        claim, _ = fake_runner.run_alone(as_seen(first), max_seq_len, has_stop_string=False)
        claim.append(fake_runner.END_TOKEN)  # which is one too many if the output did not end with it
        kind = rng.choice(["true", "true", "altered", "short", "long"])
        if kind == "altered":
            claim[rng.randrange(len(claim))] = rng.randrange(fake_runner.VOCAB_SIZE)
        elif kind == "short":
            del claim[rng.randint(1, len(claim)) :]
        elif kind == "long":
            claim += self._tokens(5)
        self.counts[f"{kind} claims"] += 1
        return super()._new_samples(dataclasses.replace(first, replay_ids=tuple(claim)))


class RecurrentReplayRunner(RecurrentRunner, ReplayRunner):
    pass


class HybridReplayEngineProcess(HybridEngineProcess, ReplayEngineProcess):
    runner_class = RecurrentReplayRunner


class HybridReplayWorld(HybridWorld, ReplayWorld):
    workload, engine_class = "hybrid-replay", HybridReplayEngineProcess


class ImageReplayRunner(ImageRunner, ReplayRunner):
    pass


class ImageReplayEngineProcess(ImageEngineProcess):
    runner_class = ImageReplayRunner


class ImageReplayWorld(ImageWorld, ReplayWorld):
    workload, engine_class = "images-replay", ImageReplayEngineProcess
