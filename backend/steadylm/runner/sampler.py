"""From logits to tokens. A draw depends on the request, the tokens before it and nothing else."""

import hashlib
import struct
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.core.request import SequenceRequest
from steadylm.kernels.interface import Draws, Kernels
from steadylm.scheduling.plan import StepResult

History = NDArray[np.int32]
"""A sequence's prompt and output so far."""


class RowSampler:
    """One request's sampling parameters, prepared for use at every step. It keeps no state between steps."""

    def __init__(self, request: SequenceRequest, device: torch.device) -> None:
        self.sampling = sampling = request.sampling
        self._sample, self._prompt_length, self._device = request.sample, len(request.prompt_ids), device
        self._bias_ids = torch.tensor(sampling.logit_bias_ids, dtype=torch.int64, device=device)
        self._bias_values = torch.tensor(sampling.logit_bias_values, dtype=torch.float32, device=device)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in request.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._ban_lengths = {len(prefix) for prefix in self._banned_after}

    def uniform(self, position: int) -> float:
        """Counter-based: a resumed sequence draws what it would have drawn, with no generator to restore."""
        key = struct.pack("<QII", self.sampling.seed, self._sample, position)
        return int.from_bytes(hashlib.blake2b(key, digest_size=3).digest(), "little") / 2**24

    def adjust(self, logits: Tensor, row: int, history: History) -> None:
        """Apply bias, penalties and bans in place. Each is elementwise, so other rows cannot change its rounding."""
        sampling, output = self.sampling, history[self._prompt_length :]
        if sampling.logit_bias_ids:
            logits[row, self._bias_ids] += self._bias_values
        if (penalty := sampling.repetition_penalty) != 1:
            seen = self._on_device(np.unique(history))
            values = logits[row, seen]
            largest = torch.finfo(values.dtype).max
            logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty).clamp(-largest, largest)
        if sampling.presence_penalty or sampling.frequency_penalty:
            generated, counts = map(self._on_device, np.unique(output, return_counts=True))
            logits[row, generated] -= counts * sampling.frequency_penalty + sampling.presence_penalty

        banned = list(sampling.stop_token_ids) if len(output) < sampling.min_tokens else []
        for length in self._ban_lengths:
            banned += self._banned_after.get(tuple(history[len(history) - length :].tolist()), ())
        if banned:
            logits[row, banned] = -torch.inf

    def _on_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device, torch.int64)


def sample(kernels: Kernels, logits: Tensor, samplers: list[RowSampler], histories: list[History]) -> StepResult:
    """Log-probabilities are the model's own, before bias, penalties and temperature; 0 where not asked for."""
    asked = [row for row, sampler in enumerate(samplers) if sampler.sampling.return_log_probs]
    unadjusted = logits[asked] if asked else None
    columns = []
    for row, (sampler, history) in enumerate(zip(samplers, histories, strict=True)):
        sampler.adjust(logits, row, history)
        s = sampler.sampling
        columns.append((s.temperature, s.top_k, s.top_p, s.min_p, sampler.uniform(len(history))))
    temperature, top_k, top_p, min_p, uniform = torch.tensor(columns, device=kernels.device).T.contiguous()
    tokens = kernels.sample(logits, Draws(temperature, top_k.long(), top_p, min_p, uniform))

    log_probs = np.zeros(len(samplers), np.float32)
    if unadjusted is not None:
        log_probs[asked] = kernels.log_probs(unadjusted, tokens[asked].clamp(min=0)).tolist()
    return StepResult(tokens.tolist(), log_probs.tolist())
