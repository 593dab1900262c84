"""Holds each structured output request until another thread has compiled its grammar. Others go straight through."""

import heapq
from collections import Counter
from concurrent import futures
from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.dp_attention import DPAttentionScheduler
from steadylm.scheduler.scheduler import Scheduler

if TYPE_CHECKING:  # a GPU machine may lack llguidance
    from steadylm.text.structured_output.matcher import GrammarCompiler, GrammarMatcher

_MATCHERS_PER_BATCH_SLOT = 2
"""Bounds the compiled matchers, each of which can take megabytes.

The requests that are first in line get theirs even if later ones have used these up, to at most twice as many in all.
"""


@dataclass
class _Pending:
    request: SequenceRequest
    matcher: "futures.Future[GrammarMatcher] | None" = None


class GrammarQueue:
    def __init__(self, scheduler: Scheduler | DPAttentionScheduler, compiler: "GrammarCompiler | None") -> None:
        self._scheduler, self._compiler = scheduler, compiler
        self._pending: dict[int, _Pending] = {}
        self._thread = futures.ThreadPoolExecutor(1)

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._pending

    def add(self, request: SequenceRequest) -> None:
        if request.grammar:
            self._pending[request.id] = _Pending(request)
        else:
            self._scheduler.add(request)

    def cancel(self, sequence_id: int) -> None:
        pending = self._pending.pop(sequence_id, None)
        if pending is None:
            self._scheduler.cancel(sequence_id)
        elif pending.matcher is not None:
            pending.matcher.cancel()

    def promote_ready(self, idle_wait_s: float = 0.02) -> None:
        """Moves requests whose grammar is compiled to the scheduler. It waits for one only if the scheduler is idle."""
        if not self._pending:
            return
        assert self._compiler is not None
        for pending in self._next_in_line():
            request = pending.request
            assert request.grammar is not None
            pending.matcher = pending.matcher or self._thread.submit(
                self._compiler.create_matcher, request.grammar, request.output_ids
            )
            if not self._scheduler.sequences:
                futures.wait([pending.matcher], idle_wait_s)
                idle_wait_s = 0
            if pending.matcher.done():
                self._scheduler.add(self._pending.pop(request.id).request, pending.matcher.result())

    def _next_in_line(self) -> list[_Pending]:
        """The pending requests that may have a matcher now. Within a priority, users take turns."""
        limit = _MATCHERS_PER_BATCH_SLOT * self._scheduler.capacity.max_batch_size
        scheduled = [each.request for each in self._scheduler.sequences.values() if each.matcher is not None]
        turns, line = Counter[tuple[int, str]](), []
        for request in (*scheduled, *(pending.request for pending in self._pending.values())):
            account = request.priority, request.user
            turns[account] += 1
            line.append((request.priority, turns[account], request.id))
        first = [self._pending[each] for _, _, each in heapq.nsmallest(limit, line) if each in self._pending]
        return first[: 2 * limit - len(scheduled)]
