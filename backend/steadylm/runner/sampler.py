"""From logits to tokens. A draw depends on the request, the tokens before it and nothing else."""

import hashlib
import struct
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.core.request import SequenceRequest
from steadylm.kernels.interface import Draws, Kernels
from steadylm.runner.scoring import score
from steadylm.scheduling.plan import StepResult

if TYPE_CHECKING:  # a GPU machine may lack llguidance
    from steadylm.text.guides.matching import Matcher

History = NDArray[np.int32]
"""A sequence's prompt and output so far."""


class RowSampler:
    """One request's sampling parameters, prepared for use at every step. Its state derives from the history."""

    def __init__(self, request: SequenceRequest, device: torch.device, matcher: "Matcher | None" = None) -> None:
        self._matcher = matcher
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

        too_short = len(output) < sampling.min_tokens
        if self._matcher is not None:
            too_short &= self._guide(self._matcher, logits[row], output)
        banned = list(sampling.stop_token_ids) if too_short else []
        for length in self._ban_lengths:
            banned += self._banned_after.get(tuple(history[len(history) - length :].tolist()), ())
        if banned:
            logits[row, banned] = -torch.inf

    def _guide(self, matcher: "Matcher", logits: Tensor, output: History) -> bool:
        """Mask what the grammar forbids. False if it allows nothing but the end, which then overrules `min_tokens`."""
        matcher.consume(output[matcher.num_consumed :].tolist())
        allowed, may_end = matcher.next_tokens()
        may_go_on = bool(allowed.any())
        allowed[list(self.sampling.stop_token_ids)] = may_end
        logits.masked_fill_(torch.from_numpy(~allowed[: len(logits)]).to(self._device), -torch.inf)
        return may_go_on

    def _on_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device, torch.int64)


def sample(kernels: Kernels, logits: Tensor, samplers: list[RowSampler], histories: list[History]) -> StepResult:
    """Log-probabilities are the model's own, before bias, penalties and temperature; 0 where not asked for."""
    asked = defaultdict(list)  # rows, by how many of the likeliest tokens they want
    for row, s in enumerate(sampler.sampling for sampler in samplers):
        if s.return_log_probs or s.return_token_scores:
            asked[s.num_top_tokens].append(row)
    unadjusted = {num_top: logits[rows] for num_top, rows in asked.items()}
    columns = []
    for row, (sampler, history) in enumerate(zip(samplers, histories, strict=True)):
        sampler.adjust(logits, row, history)
        s = sampler.sampling
        columns.append((s.temperature, s.top_k, s.top_p, s.min_p, sampler.uniform(len(history))))
    temperature, top_k, top_p, min_p, uniform = torch.tensor(columns, device=kernels.device).T.contiguous()
    tokens = kernels.sample(logits, Draws(temperature, top_k.long(), top_p, min_p, uniform))

    log_probs, tops = [0.0] * len(samplers), {}
    for num_top, rows in asked.items():
        for row, scored in zip(
            rows, score(kernels, unadjusted[num_top], tokens[rows].clamp(min=0), num_top), strict=True
        ):
            log_probs[row], tops[row] = scored.log_prob, scored.top
    return StepResult(tokens.tolist(), log_probs, tops)
