"""`ModelRunner`: runs one scheduler plan on the model, and samples its tokens."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import Kernels
from steadylm.models.interface import Model
from steadylm.models.lora import LoRAManager
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.models.vision.interface import VisionEncoder
from steadylm.protocol.outputs import PromptLogprobs
from steadylm.runner.cuda_graphs import NO_GRAPHS, GraphConfig, GraphedPass
from steadylm.runner.device import Device, Download, upload_together
from steadylm.runner.encoder_runner import EncoderRunner, Preprocess
from steadylm.runner.image_batch import ImageBatch, ImageStep
from steadylm.runner.input_batch import (
    DeviceLayout,
    DPAttentionInputBatch,
    HostLayout,
    InputBatch,
    LoRAMapping,
    NumPyInputBatch,
)
from steadylm.runner.kv_cache import PagedKVCache
from steadylm.runner.kv_prefault import KVPrefaulter
from steadylm.runner.proposer import Proposer, RunnerResources
from steadylm.runner.replay import PendingReplay, ReplayChunk, Replayer
from steadylm.runner.sampler import LOGPROBS_CHUNK_SIZE, PendingLogprobs, Sampler
from steadylm.runner.verification import draft_positions, parallel_samples, verify_in_parallel, verify_sequentially
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import EncoderResult, IntArray, ModelRunnerOutput, SchedulerOutput


class VisionModel(NamedTuple):
    """What the runner needs to take images. See `EncoderRunner`."""

    encoder: VisionEncoder
    preprocess: Preprocess
    token_cost: int


class PendingPromptLogprobs(NamedTuple):
    sequence_id: int
    first_position: int
    logprobs: PendingLogprobs

    def wait(self) -> PromptLogprobs:
        return PromptLogprobs(self.sequence_id, self.first_position, tuple(self.logprobs.wait()))


class PendingDrafts(NamedTuple):
    """What a step keeps until its draft tokens have been verified."""

    token_ids: Download
    """All of the step's draft tokens, concatenated."""
    hidden_states: Tensor
    """The hidden states that the step's logits were computed from."""


class ForwardOutput(NamedTuple):
    logits: Tensor | None = None
    """One row for each sampled entry of the plan, then one for each draft token. None if the step samples nothing."""
    prompt_logprobs: tuple[PendingPromptLogprobs, ...] = ()
    drafts: PendingDrafts | None = None
    elapsed_s: float = 0.0
    encoded: tuple[EncoderResult, ...] = ()
    replays: tuple[PendingReplay, ...] = ()


class ModelRunner:
    """`forward` and `sample` only launch work. A step's tokens reach the next step without leaving the device."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        device: Device,
        capacity: Capacity,
        kv_dtype: torch.dtype,
        graphs: GraphConfig = NO_GRAPHS,
        proposer: Proposer | None = None,
        lora_manager: LoRAManager | None = None,
        tp_group: TPGroup = SINGLE_RANK,
        vision: VisionModel | None = None,
    ) -> None:
        self._model, self._kernels, self._device, self._proposer = model, kernels, device, proposer
        self.kv_cache = PagedKVCache(kernels, device, capacity, model.kv_cache_specs, kv_dtype)
        self._prefaulter = KVPrefaulter(capacity, tp_group)
        self._prefaulter.add(self.kv_cache.storage)
        self._model_forward = model.bind_kv_cache(self.kv_cache.layer_caches)
        self.input_batch: InputBatch
        if tp_group.attention_dp:
            self.input_batch = DPAttentionInputBatch(kernels, device, capacity, tp_group)
        elif kernels.device.type == "cpu" and graphs == NO_GRAPHS:
            self.input_batch = NumPyInputBatch(kernels, device, capacity)
        else:
            self.input_batch = InputBatch(kernels, device, capacity)
        self._sampler = Sampler(kernels, device, self.input_batch, model.vocab_size, tp_group)
        self._replayer = Replayer(self._sampler, model.compute_logits)
        if proposer:
            shared = self.kv_cache, self._prefaulter, self.input_batch, self._sampler
            proposer.initialize(RunnerResources(kernels, device, capacity, kv_dtype, *shared, graphs.for_drafting()))
        self._num_prompt_logprobs = np.zeros(capacity.max_batch_size, np.int64)
        """By batch slot: each position below this yields the logprob of the prompt token after it."""
        self._num_top_prompt_logprobs = np.zeros(capacity.max_batch_size, np.int64)
        self._lora = LoRAMapping(lora_manager, device, self.input_batch.padding_slot + 1) if lora_manager else None
        self._images: ImageBatch | None = None
        self._encoder: EncoderRunner | None = None
        if vision:
            num_slots = self.input_batch.padding_slot + 1
            self._images = ImageBatch(vision.encoder, model.hidden_size, kernels, device, num_slots, tp_group)
            if tp_group.rank == 0:
                self._encoder = EncoderRunner(vision.encoder, vision.preprocess, device, vision.token_cost)
        # There is one set of graphs with LoRA and one without, so that a step with no adapter pays nothing for LoRA.
        self._passes = {
            lora: GraphedPass(partial(self._run_model, lora), model.hidden_size, kernels, device, capacity, graphs)
            for lora in dict.fromkeys((self._lora, None))
        }

    def ended_copies(self, wait: bool) -> Iterator[int]:
        return self.kv_cache.ended_copies(wait)

    def prefault(self) -> bool:
        return self._prefaulter.prefault()

    def num_prefaulted_blocks(self) -> int:
        return self._prefaulter.num_unused_resident

    def forward(self, plan: SchedulerOutput) -> ForwardOutput:
        output = self._run_language_model(plan)
        if plan.encoder is None:
            return output
        assert self._encoder is not None
        return output._replace(encoded=self._encoder.run(plan.encoder, is_idle=not len(plan)))

    def sample(self, plan: SchedulerOutput, forward: ForwardOutput) -> Callable[[], ModelRunnerOutput]:
        """Launches sampling, and returns a function that waits for the result.

        The caller must first have waited for the previous step's result, because token masks depend on its tokens.
        """
        logits, prompt_logprobs, drafts, elapsed_s, encoded, replays = forward
        if logits is None:
            wait_for_tokens: Callable[[], ModelRunnerOutput] = partial(ModelRunnerOutput, [], [])
        elif drafts:
            wait_for_tokens = self._verify(plan, logits, drafts)
        else:
            wait_for_tokens = self._sampler.sample(logits, plan.batch_slots[plan.sampled], plan.ends[plan.sampled])

        def wait() -> ModelRunnerOutput:
            ready = tuple(pending.wait() for pending in prompt_logprobs)
            replayed = {pending.sequence_id: pending.wait() for pending in replays}
            result = wait_for_tokens()
            return result._replace(prompt_logprobs=ready, forward_s=elapsed_s, encoded=encoded, replayed=replayed)

        return wait

    def _run_language_model(self, plan: SchedulerOutput) -> ForwardOutput:
        self.kv_cache.before_forward(plan)
        if not (len(plan) or plan.admissions or len(plan.new_blocks)):
            return ForwardOutput()
        began_at_s = time.perf_counter()
        self._prefaulter.note_use(plan)
        self.input_batch.update(plan)
        if plan.admissions:
            self._admit(plan)
        if not len(plan):  # the sequences that got room wait for their images
            return ForwardOutput()
        if plan.drafts and self._proposer:
            self._proposer.propose(plan)
        replay_chunks = self._replayer.take_chunks(plan)
        layout, num_logits = self._build_layout(plan, replay_chunks)
        hidden_states = self._run_pass(plan, layout)
        self.kv_cache.after_forward(plan)
        replays: tuple[PendingReplay, ...] = ()
        if num_claimed := sum(len(chunk.claimed_ids) for chunk in replay_chunks):
            replays = tuple(self._replayer.sample(replay_chunks, hidden_states[-num_claimed:]))
            hidden_states = hidden_states[:-num_claimed]
        prompt_logprobs: tuple[PendingPromptLogprobs, ...] = ()
        if len(hidden_states) > num_logits:
            prompt_logprobs = tuple(self._compute_prompt_logprobs(plan, hidden_states[num_logits:]))
        logits = self._model.compute_logits(hidden_states[:num_logits]) if num_logits else None
        drafts = None
        if plan.verifies:  # read the draft tokens now, because sampling overwrites them
            batch_slots, positions = upload_together(self._device, *draft_positions(plan)[:2])
            draft_ids = self._device.download(self.input_batch.tokens[batch_slots, positions].long())
            drafts = PendingDrafts(draft_ids, hidden_states)
        return ForwardOutput(logits, prompt_logprobs, drafts, time.perf_counter() - began_at_s, replays=replays)

    def _run_pass(self, plan: SchedulerOutput, layout: HostLayout) -> Tensor:
        lora = self._lora if self._lora and self._lora.any_in(plan.batch_slots) else None
        graphed, max_length = self._passes[lora], int((plan.starts + plan.counts).max())
        if self._images and (images := self._images.prepare(plan, self._encoder.outputs if self._encoder else {})):
            return self._run_model(lora, graphed.upload_unpadded(layout, max_length), images)
        return graphed(layout, max_length)

    def _run_model(self, lora: LoRAMapping | None, layout: DeviceLayout, images: ImageStep | None = None) -> Tensor:
        """The part of a step that is captured in a CUDA graph, unless the step has image tokens."""
        batch = self.input_batch.advance(layout)
        if self._images:
            batch = self._images.added_to(batch, layout.token_batch_slots, images)
        if lora:
            batch = lora.added_to(batch, layout.token_batch_slots)
        if self._proposer:
            return self._proposer.run_target(self._model_forward, batch, layout)
        return self._model_forward(batch)

    def _build_layout(self, plan: SchedulerOutput, replay_chunks: list[ReplayChunk]) -> tuple[HostLayout, int]:
        """Returns the layout, and how many of its `logits_indices` are for sampling.

        The rest are for prompt logprobs, and then for replays.
        """
        layout = HostLayout.of(plan.batch_slots, plan.counts)
        positions = plan.starts.repeat(plan.counts) + layout.offsets
        last_tokens = (layout.logits_indices - plan.draft_counts)[plan.sampled]
        (draft_tokens,) = (positions >= plan.ends.repeat(plan.counts)).nonzero()
        (prompt_tokens,) = (positions < self._num_prompt_logprobs[layout.token_batch_slots]).nonzero()
        replay_tokens = (np.array(chunk.logits_indices) for chunk in replay_chunks)
        logits_indices = np.concatenate([last_tokens, draft_tokens, prompt_tokens, *replay_tokens])
        return layout._replace(logits_indices=logits_indices), len(last_tokens) + len(draft_tokens)

    def _verify(self, plan: SchedulerOutput, logits: Tensor, drafts: PendingDrafts) -> Callable[[], ModelRunnerOutput]:
        batch_slots, ends = plan.batch_slots[plan.sampled], plan.ends[plan.sampled]
        num_sampled = len(batch_slots)
        if plan.verifies_in_parallel:
            wait_for_samples = self._sampler.sample(logits, *parallel_samples(plan))
        else:
            wait_for_samples = self._sampler.sample(logits[:num_sampled], batch_slots, ends, np.zeros_like(batch_slots))

        def sample_next(slots: IntArray, lengths: IntArray, accepted: IntArray) -> ModelRunnerOutput:
            next_logits = logits[self._device.upload(num_sampled + accepted)]
            return self._sampler.sample(next_logits, slots, lengths, np.zeros_like(slots))()

        def wait() -> ModelRunnerOutput:
            if plan.verifies_in_parallel:
                result = verify_in_parallel(plan, wait_for_samples(), drafts.token_ids.wait())
            else:
                result = verify_sequentially(plan, wait_for_samples(), drafts.token_ids.wait(), sample_next)
            self._keep_accepted(plan, result, drafts.hidden_states)
            return result

        return wait

    def _keep_accepted(self, plan: SchedulerOutput, result: ModelRunnerOutput, hidden_states: Tensor) -> None:
        """Updates each sequence's length, penalty counts and proposer state for the draft tokens that were accepted."""
        batch_slots, draft_counts = plan.batch_slots[plan.sampled], plan.draft_counts[plan.sampled]
        extra = [result.extra_tokens.get(each, ()) for each in plan.sequence_ids[plan.sampled].tolist()]
        num_accepted = np.array(list(map(len, extra)))
        self.input_batch.set_lengths(batch_slots, plan.ends[plan.sampled] + num_accepted)
        if plan.verifies_in_parallel:
            token_ids = np.array([each.token for tokens in extra for each in tokens], np.int64)
            self._sampler.logits_processor.count_accepted(batch_slots.repeat(num_accepted), token_ids)
        if self._proposer:
            # The hidden states have the sampled rows first, and then each sequence's draft rows.
            first_draft = len(batch_slots) + draft_counts.cumsum() - draft_counts
            last_accepted = np.where(num_accepted > 0, first_draft + num_accepted - 1, np.arange(len(batch_slots)))
            self._proposer.accept(batch_slots, hidden_states, last_accepted)

    def _admit(self, plan: SchedulerOutput) -> None:
        self._sampler.admit(plan.admissions)
        self._replayer.admit(plan.admissions)
        if self._proposer:
            self._proposer.admit(plan.admissions)
        if self._lora:
            self._lora.admit(plan.admissions)
        if self._images:
            self._images.admit(plan.admissions)
        for admission in plan.admissions:
            sampling, prompt_length = admission.request.sampling, len(admission.request.prompt_ids)
            # A sequence that resumes with output tokens has already reported its prompt's logprobs.
            needed = sampling.return_prompt_scores and len(admission.settled_tokens) == prompt_length
            self._num_prompt_logprobs[admission.batch_slot] = prompt_length - 1 if needed else 0
            self._num_top_prompt_logprobs[admission.batch_slot] = sampling.num_top_tokens

    def _compute_prompt_logprobs(self, plan: SchedulerOutput, hidden_states: Tensor) -> Iterator[PendingPromptLogprobs]:
        counts = np.minimum(self._num_prompt_logprobs[plan.batch_slots] - plan.starts, plan.counts)
        for entry in np.flatnonzero(counts > 0):
            batch_slot, position, count = int(plan.batch_slots[entry]), int(plan.starts[entry]) + 1, int(counts[entry])
            own, hidden_states = hidden_states[:count], hidden_states[count:]
            token_ids = self.input_batch.tokens[batch_slot, position : position + count].long()
            logits = map(self._model.compute_logits, own.split(LOGPROBS_CHUNK_SIZE))
            chunks = zip(logits, token_ids.split(LOGPROBS_CHUNK_SIZE), strict=True)
            logprobs = PendingLogprobs(
                self._kernels, self._device, chunks, int(self._num_top_prompt_logprobs[batch_slot])
            )
            yield PendingPromptLogprobs(int(plan.sequence_ids[entry]), position, logprobs)
