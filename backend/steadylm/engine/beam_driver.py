"""Runs beam searches beside the scheduler, which sees only ordinary sequences of one output token each.

In each step of a search, every running beam is such a sequence: the prompt, with the beam's tokens as its output so
far. It finds its full blocks in the prefix cache and copies its parent's last block, so it computes one token. When
all have reported their candidates, the search advances, and the next beams are added before the next step is planned.
So they take the batch slots that their parents have just left. A search holds nothing between two steps, and cannot
block another.

The frontend sees none of this. It submits one sequence for each beam to return, and gets tokens for those: the ones
on which all beams agree as soon as they do, and the rest when the search ends. A sequence that arrives with output,
because its engine or its replica was lost, has the search run again from the prompt, and gets only what it lacks.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from steadylm.engine.messages import RequestQueue
from steadylm.protocol.beam_search import BeamSearchParams, BeamStep
from steadylm.protocol.outputs import NO_TOKEN, EngineOutputs, FinishReason, StepStarted, TokenOutput
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.beam_search import Beam, BeamSearch, NextTokens
from steadylm.scheduler.dp_attention import DPAttentionScheduler
from steadylm.scheduler.output import ModelRunnerOutput, SchedulerOutput
from steadylm.scheduler.scheduler import Scheduler
from steadylm.scheduler.sequence import is_looping, may_be_looping
from steadylm.text.detokenizer import StopStrings


class StopConditions:
    """Ends a beam where the scheduler or the frontend would end another sequence: at a stop word, or in a loop."""

    def __init__(self, request: SequenceRequest, params: BeamSearchParams, token_bytes: Sequence[bytes]) -> None:
        self._sampling, self._token_bytes = request.sampling, token_bytes
        self._stop_strings, self._skipped = StopStrings(params.stop_words), frozenset(params.skipped_token_ids)
        self._max_stop_bytes = max((len(word.encode()) for word in params.stop_words), default=0)

    def __call__(self, output_ids: tuple[int, ...]) -> FinishReason | None:
        sampling, length = self._sampling, len(output_ids)
        if length < sampling.min_tokens:
            return None
        if any(word[-1] == output_ids[-1] and output_ids[-len(word) :] == word for word in sampling.stop_words_list):
            return FinishReason.STOP
        if self._stop_strings and self._completes_stop_string(output_ids):
            return FinishReason.STOP
        if sampling.detect_loops and may_be_looping(length) and is_looping(array("i", output_ids), length):
            return FinishReason.REPETITION
        return None

    def _completes_stop_string(self, output_ids: tuple[int, ...]) -> bool:
        pieces = (b"" if token in self._skipped else self._token_bytes[token] for token in reversed(output_ids))
        last, before = next(pieces), b""
        for piece in pieces:
            if len(before) >= self._max_stop_bytes:
                break
            before = piece + before
        return self._stop_strings.first_match(before + last, len(before)) is not None


@dataclass
class _ReturnedBeam:
    """One of the frontend's sequences."""

    rank: int
    resumed_ids: tuple[int, ...]
    num_reported: int = 0
    """The tokens that have been sent, or been found to equal `resumed_ids`."""
    is_admitted: bool = False


class _Search:
    """Everything that the engine keeps for one prompt's search."""

    def __init__(self, request: SequenceRequest, max_seq_len: int, token_bytes: Sequence[bytes]) -> None:
        assert request.beam_search is not None
        self.request, self.sequence_ids = request, request.beam_search.sequence_ids
        max_tokens = min(request.sampling.max_tokens or max_seq_len, max_seq_len - len(request.prompt_ids))
        check_stop = StopConditions(request, request.beam_search, token_bytes)
        self.beams = BeamSearch(request.beam_search, max_tokens, request.sampling.stop_token_ids, check_stop)
        self.returned: dict[int, _ReturnedBeam] = {}  # by the frontend's id
        self.next_tokens: dict[int, NextTokens] = {}  # of this step so far, by the running beam's id

    def step_requests(self) -> Iterator[SequenceRequest]:
        """A sequence for each running beam. All of them have the same length."""
        sampling = replace(self.request.sampling, max_tokens=len(self.beams.running[0].token_ids) + 1)
        for sequence_id, beam in zip(self.sequence_ids, self.beams.running, strict=False):
            step = BeamStep(self.beams.num_candidates, None if beam.parent is None else self.sequence_ids[beam.parent])
            yield replace(
                self.request,
                id=sequence_id,
                output_ids=beam.token_ids,
                sampling=sampling,
                beam_search=None,
                beam_step=step,
            )

    def advance(self) -> None:
        following = [self.next_tokens.pop(each) for each in self.sequence_ids[: len(self.beams.running)]]
        if any(math.isnan(candidate.logprob) for each in following for candidate in each.candidates):
            self.beams.running, self.beams.finished = [], []
        else:
            self.beams.advance(following)

    def take_outputs(self) -> Iterator[TokenOutput]:
        """If masks have left fewer finished beams than are to be returned, the last one is repeated."""
        running, finished = self.beams.running, self.beams.finished
        num_settled = self.beams.num_settled() if running else 0
        for sequence_id, returned in self.returned.items():
            if running:
                yield from _new_outputs(sequence_id, returned, running[0], num_settled)
            elif finished:
                beam = finished[min(returned.rank, len(finished) - 1)]
                yield from _new_outputs(sequence_id, returned, beam, len(beam.logprobs))
            else:
                yield TokenOutput(sequence_id, NO_TOKEN, 0.0, FinishReason.ERROR)


def _new_outputs(sequence_id: int, returned: _ReturnedBeam, beam: Beam, end: int) -> Iterator[TokenOutput]:
    """Reports the beam's tokens up to `end`. A GPU that is not deterministic may contradict the resumed tokens."""
    for position in range(returned.num_reported, end):
        token, logprob, top_logprobs = beam.logprobs[position]
        finish_reason = beam.finish_reason if position == len(beam.logprobs) - 1 else None
        if position < len(returned.resumed_ids):
            if finish_reason or token != returned.resumed_ids[position]:
                yield TokenOutput(sequence_id, NO_TOKEN, 0.0, FinishReason.ERROR)
                return
        elif position == len(beam.token_ids):
            yield TokenOutput(sequence_id, NO_TOKEN, logprob, finish_reason, top_logprobs, end_token=token)
        else:
            yield TokenOutput(sequence_id, token, logprob, finish_reason, top_logprobs)
        returned.num_reported += 1


class BeamDriver:
    """Takes all of the frontend's requests, and passes those without a beam search on to `queue`."""

    def __init__(
        self, scheduler: Scheduler | DPAttentionScheduler, queue: RequestQueue, token_bytes: Sequence[bytes] = ()
    ) -> None:
        """`token_bytes` has each token's text, which is needed for stop strings."""
        self._scheduler, self._queue, self._token_bytes = scheduler, queue, token_bytes
        self._searches: dict[int, _Search] = {}  # by `parent_id`
        self._by_returned_id: dict[int, _Search] = {}
        self._by_running_id: dict[int, _Search] = {}  # only the beams that the scheduler has
        self._unstarted: list[_Search] = []

    def __len__(self) -> int:
        return len(self._searches)

    def add(self, request: SequenceRequest) -> None:
        """The returned beams of a prompt share one search. One that comes late, after an isolation, catches up."""
        if request.beam_search is None:
            self._queue.add(request)
            return
        if (search := self._searches.get(request.parent_id)) is None:
            search = _Search(request, self._scheduler.capacity.max_seq_len, self._token_bytes)
            self._searches[request.parent_id] = search
            self._unstarted.append(search)
            self._start_searches()
        search.returned[request.id] = _ReturnedBeam(request.sample_index, request.output_ids)
        self._by_returned_id[request.id] = search

    def cancel(self, sequence_id: int) -> None:
        if sequence_id in self._by_returned_id:
            self._release(sequence_id)
        else:
            self._queue.cancel(sequence_id)

    def step_started(self, plan: SchedulerOutput, began_at_s: float = 0.0) -> StepStarted | None:
        """`plan.step_started`, in the frontend's ids. A search is admitted once, and again after a preemption."""
        started = plan.step_started(began_at_s)
        if started is None or not self._searches:
            return started
        preempted, admitted = [], []
        for sequence_id in started.preempted:
            if (search := self._by_running_id.get(sequence_id)) is None:
                preempted.append(sequence_id)
            else:
                first_id, first = next(iter(search.returned.items()))
                preempted.append(first_id)
                first.is_admitted = False
        for admission in started.admitted:
            if (search := self._by_running_id.get(admission.sequence_id)) is None:
                admitted.append(admission)
                continue
            for returned_id, returned in search.returned.items():
                if not returned.is_admitted:
                    returned.is_admitted = True
                    admitted.append(admission._replace(sequence_id=returned_id))
        return StepStarted(tuple(admitted), began_at_s, tuple(preempted)) if admitted or preempted else None

    def complete(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> EngineOutputs:
        """`Scheduler.complete`, in the frontend's ids. It advances each search whose beams have all reported."""
        if not self._searches:
            return self._scheduler.complete(plan, result)
        used_blocks = self._count_used_blocks()
        report = self._scheduler.complete(plan, result)
        prefilled = []
        for progress in report.prefilled:
            if search := self._by_running_id.get(progress.sequence_id):
                prefilled += [progress._replace(sequence_id=each) for each in search.returned]
            else:
                prefilled.append(progress)
        outputs = [output for output in report.outputs if output.sequence_id not in self._by_running_id]
        for output in report.outputs:
            if output.error and (search := self._by_running_id.get(output.sequence_id)):  # its image failed
                for returned_id in list(search.returned):
                    outputs.append(output._replace(sequence_id=returned_id))
                    self._release(returned_id)
        sampled_ids, stepped = plan.sequence_ids[plan.sampled].tolist(), []
        for index, candidates in result.beam_candidates.items():
            if search := self._by_running_id.pop(sampled_ids[index], None):
                stepped.append(search)
                search.next_tokens[sampled_ids[index]] = NextTokens(candidates, result.top_logprobs.get(index, ()))
                if len(search.next_tokens) == len(search.beams.running):
                    outputs += self._advance(search)
        self._start_searches()
        stats = report.stats
        if num_beams := sum(bool(search.returned) for search in stepped):
            # These have just left the scheduler, but their searches go on. Gauges would otherwise never see a beam.
            stats = replace(stats, running=stats.running + num_beams, used_blocks=used_blocks)
        return replace(report, outputs=tuple(outputs), prefilled=tuple(prefilled), stats=stats)

    def _count_used_blocks(self) -> int:
        ranks = self._scheduler.ranks if isinstance(self._scheduler, DPAttentionScheduler) else [self._scheduler]
        return sum(rank.block_pool.num_blocks - rank.block_pool.num_free for rank in ranks)

    def _start_searches(self) -> None:
        """A search that was cancelled and added again waits until no step in flight has a sequence with its ids."""
        for search in list(self._unstarted):
            if not any(each in self._scheduler.sequences for each in search.sequence_ids):
                self._unstarted.remove(search)
                self._add_running_beams(search)

    def _add_running_beams(self, search: _Search) -> None:
        for request in search.step_requests():
            self._by_running_id[request.id] = search
            self._scheduler.add(request)

    def _advance(self, search: _Search) -> list[TokenOutput]:
        search.advance()
        outputs = list(search.take_outputs())
        for output in outputs:
            if output.finish_reason:
                self._release(output.sequence_id)
        if search.returned:
            self._add_running_beams(search)
        return outputs

    def _release(self, returned_id: int) -> None:
        """The only exit. A search ends with the last of its returned beams."""
        search = self._by_returned_id.pop(returned_id)
        del search.returned[returned_id]
        if search.returned:
            return
        del self._searches[search.request.parent_id]
        if search in self._unstarted:
            self._unstarted.remove(search)
        for sequence_id in search.sequence_ids:
            if self._by_running_id.pop(sequence_id, None):
                self._scheduler.cancel(sequence_id)
