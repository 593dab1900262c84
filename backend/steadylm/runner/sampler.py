"""Samples tokens and computes logprobs. A sampled token depends only on its request and on the tokens before it."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import Kernels, SamplingMetadata
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.protocol.outputs import TokenLogprobs, TopLogprob
from steadylm.runner.beam_candidates import PendingBeamCandidates
from steadylm.runner.device import CachedUpload, Device
from steadylm.runner.input_batch import InputBatch
from steadylm.runner.logits_processor import LogitsProcessor
from steadylm.scheduler.output import Admission, IntArray, ModelRunnerOutput

LOGPROBS_CHUNK_SIZE = 64
"""How many rows of logits to hold at once. The logits of a whole prompt would take gigabytes."""


class PendingLogprobs:
    """Logprobs that are being computed and downloaded. Each chunk is a pair of logits and the tokens to look up."""

    def __init__(self, kernels: Kernels, device: Device, chunks: Iterable[tuple[Tensor, Tensor]], num_top: int) -> None:
        self._downloads = []
        for logits, token_ids in chunks:
            columns = (
                torch.cat([token_ids[:, None], _top_token_ids(logits, num_top)], 1) if num_top else token_ids[:, None]
            )
            self._downloads.append((device.download(columns), device.download(kernels.logprobs(logits, columns))))

    def wait(self) -> Iterator[TokenLogprobs]:
        for columns, logprobs in self._downloads:
            for ids, values in zip(columns.wait(), logprobs.wait(), strict=True):
                yield TokenLogprobs(
                    ids[0], values[0], tuple(map(TopLogprob, ids[1:], values[1:])) if len(ids) > 1 else ()
                )


def _top_token_ids(logits: Tensor, count: int) -> Tensor:
    """Top-k in which the lower id wins a tie. torch breaks ties by the batch's shape, so the id is part of the key."""
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # these sort as their floats do
    keys = (ordered.long() << 32).sub_(torch.arange(logits.shape[1], device=logits.device))
    return keys.topk(count).indices


_NO_LOGPROBS = -1


class Sampler:
    """Holds each batch slot's sampling parameters, and uploads them only when the batch has changed."""

    def __init__(
        self,
        kernels: Kernels,
        device: Device,
        input_batch: InputBatch,
        vocab_size: int,
        tp_group: TPGroup = SINGLE_RANK,
    ) -> None:
        """Under tensor parallelism, only rank 0 knows the parameters, and it broadcasts its tokens."""
        self._kernels, self._device, self._input_batch, self._vocab_size = kernels, device, input_batch, vocab_size
        self._tp_group = tp_group
        self.logits_processor = LogitsProcessor(kernels, device, input_batch, vocab_size)
        num_slots = input_batch.padding_slot
        self._floats = np.zeros((3, num_slots), np.float32)  # temperature, top_p and min_p
        self._ints = np.zeros((3, num_slots), np.uint64)  # top_k, seed and sample index
        self._num_top = np.full(num_slots, _NO_LOGPROBS)
        self._num_beam_candidates = np.zeros(num_slots, np.int64)
        self._parameters, self._logprob_rows = CachedUpload(device), CachedUpload(device)

    def admit(self, admissions: tuple[Admission, ...]) -> None:
        for admission in admissions:
            batch_slot, sampling = admission.batch_slot, admission.request.sampling
            self._floats[:, batch_slot] = sampling.temperature, sampling.top_p, sampling.min_p
            self._ints[:, batch_slot] = np.array(
                (max(sampling.top_k, 0), sampling.seed, admission.request.sample_index), np.uint64
            )
            has_logprobs = sampling.return_log_probs or sampling.return_token_scores
            self._num_top[batch_slot] = sampling.num_top_tokens if has_logprobs else _NO_LOGPROBS
            beam_step = admission.request.beam_step
            self._num_beam_candidates[batch_slot] = beam_step.num_candidates if beam_step else 0
        self.logits_processor.admit(admissions)

    def sample(
        self, logits: Tensor, batch_slots: IntArray, lengths: IntArray, depths: IntArray | None = None
    ) -> Callable[[], ModelRunnerOutput]:
        """Samples one token for each row of `logits` into the input batch. Returns a function that waits for the
        result.

        The caller must have waited for the previous step's result. Logprobs are those of the raw logits, before bias,
        penalties and temperature. They are 0 for requests that do not ask for them.

        A step that verifies drafts passes `depths`: for each row, how many unverified draft tokens precede it. Rows of
        depth 0 come first.
        """
        logprob_rows = np.flatnonzero(self._num_top[batch_slots] != _NO_LOGPROBS)
        num_top = self._num_top[batch_slots[logprob_rows]]
        raw_logits = logits[self._logprob_rows.of(logprob_rows)[0]] if len(logprob_rows) else None
        beams, num_candidates = None, self._num_beam_candidates[batch_slots]
        if len(beam_rows := num_candidates.nonzero()[0]):
            beams = PendingBeamCandidates(self._kernels, self._device, logits, beam_rows, num_candidates[beam_rows])
        self.logits_processor.adjust(logits, batch_slots, lengths, depths)
        if beams:
            beams.select(_top_token_ids)

        # Outside verification the device has the lengths already, so that steady decoding uploads nothing.
        tokens, written = self._sample_tokens(logits, batch_slots, None if depths is None else lengths)
        committed_slots = batch_slots if depths is None else batch_slots[depths == 0]
        self.logits_processor.count_sampled(committed_slots, written)
        download, masks = self._device.download(tokens), self.logits_processor.stateful_masks(committed_slots)

        pending = None
        if raw_logits is not None:
            max_top, logprob_tokens = int(num_top.max()), written[self._logprob_rows.of(logprob_rows)[0]]
            size = LOGPROBS_CHUNK_SIZE if max_top else len(logprob_rows)  # only top-k needs extra memory
            chunks = zip(raw_logits.split(size), logprob_tokens.split(size), strict=True)
            pending = PendingLogprobs(self._kernels, self._device, chunks, max_top)

        def wait() -> ModelRunnerOutput:
            token_ids, logprobs, top_logprobs = download.wait(), [0.0] * len(batch_slots), {}
            for row, mask in masks:
                mask.history.append(max(token_ids[row], 0))
            if pending:
                for row, count, result in zip(logprob_rows.tolist(), num_top.tolist(), pending.wait(), strict=True):
                    logprobs[row], top_logprobs[row] = result.logprob, result.top_logprobs[:count]
            return ModelRunnerOutput(token_ids, logprobs, top_logprobs, beam_candidates=beams.wait() if beams else {})

        return wait

    def sample_claimed(
        self, logits: Tensor, batch_slot: int, position: int, claimed_ids: list[int]
    ) -> Callable[[], list[TokenLogprobs]]:
        """Samples at the positions of a replay's claimed tokens, of which the first is at `position`.

        Each row is sampled as if the claimed tokens before it had been. The input batch keeps the claimed ones.
        """
        num_top, count = int(self._num_top[batch_slot]), len(claimed_ids)
        raw_logits = None if num_top == _NO_LOGPROBS else logits.clone()
        self.logits_processor.adjust_claimed(logits, batch_slot, position, claimed_ids)
        tokens, _, _ = self._draw(logits, np.full(count, batch_slot), np.arange(position, position + count))
        download, pending = self._device.download(tokens), None
        if raw_logits is not None:
            pending = PendingLogprobs(self._kernels, self._device, [(raw_logits, tokens.clamp(min=0))], num_top)

        def wait() -> list[TokenLogprobs]:
            if pending is None:
                return [TokenLogprobs(token, 0.0) for token in download.wait()]
            pairs = zip(download.wait(), pending.wait(), strict=True)
            return [TokenLogprobs(token, logprob, top_logprobs) for token, (_, logprob, top_logprobs) in pairs]

        return wait

    def sample_drafts(self, logits: Tensor, batch_slots: IntArray, positions: IntArray) -> None:
        """Samples draft tokens at `positions`. They use the target's random numbers, so similar logits give the same
        token.
        """
        # A draft model's vocabulary may be padded further than the target's.
        self._sample_tokens(logits[:, : self._vocab_size].contiguous(), batch_slots, positions)

    def _sample_tokens(
        self, logits: Tensor, host_slots: IntArray, host_positions: IntArray | None
    ) -> tuple[Tensor, Tensor]:
        """Samples tokens and writes them to the input batch, at `host_positions` or else at each sequence's end.

        Returns the tokens twice: as sampled, with NO_TOKEN for a failure, and as written, with 0 in its place.
        """
        tokens, batch_slots, positions = self._draw(logits, host_slots, host_positions)
        tokens = self._tp_group.broadcast(tokens)
        return tokens, self._input_batch.store_sampled(batch_slots, positions, tokens)

    def _draw(
        self, logits: Tensor, host_slots: IntArray, host_positions: IntArray | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the tokens that this rank samples, and the rows' batch slots and positions on the device."""
        floats, ints = self._floats[:, host_slots], self._ints[:, host_slots].view(np.int64)
        # Without `host_positions`, an empty array takes their place, so the cached upload is the same in every step.
        given = host_slots[:0] if host_positions is None else host_positions
        batch_slots, positions, temperature, top_p, min_p, top_k, seeds, samples = self._parameters.of(
            host_slots, given, *floats, *ints
        )
        if host_positions is None:
            positions = self._input_batch.lengths_of(batch_slots)
        # If every row is greedy, the random numbers are not read, and any tensor of the right shape will do.
        uniform = self._kernels.uniforms(seeds, samples, positions) if floats[0].any() else temperature
        tokens = self._kernels.sample(logits, SamplingMetadata(temperature, top_k, top_p, min_p, uniform))
        return tokens, batch_slots, positions
