"""Holds the later samples of a prompt with images until the first sample has computed those images.

Otherwise all of them would be admitted while the first waits for the vision tower. They would find nothing in the
prefix cache, and each would compute the whole prompt. Other requests go straight through.
"""

from dataclasses import dataclass, field

from steadylm.engine.grammar_queue import GrammarQueue
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.dp_attention import DPAttentionScheduler
from steadylm.scheduler.scheduler import Scheduler


@dataclass
class _Siblings:
    first_id: int
    held: dict[int, SequenceRequest] = field(default_factory=dict)


class SiblingQueue:
    def __init__(self, scheduler: Scheduler | DPAttentionScheduler, grammar_queue: GrammarQueue) -> None:
        self._scheduler, self._grammar_queue = scheduler, grammar_queue
        self._by_parent: dict[int, _Siblings] = {}

    def __len__(self) -> int:
        return sum(len(siblings.held) for siblings in self._by_parent.values())

    def add(self, request: SequenceRequest) -> None:
        if request.images:
            siblings = self._by_parent.setdefault(request.parent_id, _Siblings(request.id))
            if siblings.first_id != request.id:
                siblings.held[request.id] = request
                return
        self._grammar_queue.add(request)

    def cancel(self, sequence_id: int) -> None:
        if not any(siblings.held.pop(sequence_id, None) for siblings in self._by_parent.values()):
            self._grammar_queue.cancel(sequence_id)

    def promote_ready(self) -> None:
        for parent_id, siblings in list(self._by_parent.items()):
            if not (siblings.held and self._has_images_ahead(siblings.first_id)):
                for request in self._by_parent.pop(parent_id).held.values():
                    self._grammar_queue.add(request)

    def _has_images_ahead(self, sequence_id: int) -> bool:
        if sequence := self._scheduler.sequences.get(sequence_id):
            return sequence.num_computed < sequence.images[-1].stop
        return sequence_id in self._grammar_queue
