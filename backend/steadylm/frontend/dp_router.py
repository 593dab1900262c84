"""Assigns sequences to the data-parallel engines (`dp_size`), and submits them.

A prompt goes to the engine that has its prefix cached, unless that engine is busy. When an engine dies, the others
take over its sequences. Suspected poison requests stay behind and are isolated in the restarted engine, so a
sequence crashes at most two of the engines, unless its client retries it or its engine is retired.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from steadylm.engine.messages import AddSequences, CancelSequence
from steadylm.frontend.poison_detector import CrashHistory, PoisonRequestDetector, is_suspect
from steadylm.frontend.request_state import SequenceState, SubmitState
from steadylm.scheduler.prefix_affinity import PrefixAffinity, request_keys

SendToEngine = Callable[[AddSequences | CancelSequence], None]


class DPRouter:
    """Engines are known by their index in `senders`."""

    def __init__(self, live_sequences: Callable[[], Iterable[SequenceState]], senders: Sequence[SendToEngine]) -> None:
        self._all_sequences, self._senders = live_sequences, senders
        self._postponed: dict[SequenceState, None] = {}  # they wait for new weights, and belong to no engine yet
        self._affinity = PrefixAffinity()
        self._loads = Counter[int]()
        self._in_service = list(range(len(senders)))
        self._ready: set[int] = set()
        self.detectors = [PoisonRequestDetector() for _ in senders]
        self.crash_history = CrashHistory()

    def load(self, engine: int) -> int:
        """The number of live sequences assigned to the engine."""
        return self._loads[engine]

    def add(self, sequences: Iterable[SequenceState]) -> None:
        """Samples of one prompt stay together. If no engine is accepting, the sequences are held until one is."""
        accepting = self._accepting_engines()
        for samples in _group_by_prompt(each for each in sequences if each not in self._postponed):
            engine = self._choose_engine(samples[0], accepting or self._in_service)
            for sequence in samples:
                sequence.engine = engine
            self._loads[engine] += len(samples)
            if accepting:
                self._submit(engine, samples)

    def postpone(self, sequences: Iterable[SequenceState]) -> None:
        """Call this before `add`, to keep the sequences from every engine until `resume_postponed`."""
        self._postponed.update(dict.fromkeys(sequences))

    def forget_postponed(self, sequences: Iterable[SequenceState]) -> None:
        """Undoes `postpone`, for sequences that have not been added after all."""
        for sequence in sequences:
            self._postponed.pop(sequence, None)

    def resume_postponed(self) -> None:
        postponed, self._postponed = self._postponed, {}
        self.add(postponed)

    def on_output(self, sequence: SequenceState) -> None:
        """The engine has generated a token for a sequence that has been through a crash, or has finished it."""
        cleared = self.crash_history.clear_if_healthy(sequence)
        if cleared and not sequence.finish_reason:  # for a finished one, `remove` follows
            self._end_isolation(sequence)

    def remove(self, sequence: SequenceState, now_s: float) -> None:
        """Call this after the sequence has left `live_sequences`."""
        if sequence in self._postponed:
            del self._postponed[sequence]
            return
        self._loads[sequence.engine] -= 1
        if sequence.submit_state is not SubmitState.HELD:
            self._senders[sequence.engine](CancelSequence(sequence.request.id))
        if sequence.num_crashes:
            self.crash_history.save(sequence, now_s)
        self._end_isolation(sequence)

    def engine_ready(self, engine: int) -> None:
        self._ready.add(engine)
        self.detectors[engine].num_submitted = 0
        self._submit_held(engine)
        self.reassign_held()

    def engine_unloaded(self, engine: int) -> None:
        """The engine has no sequences, and takes none until it is ready again. Its cached prefixes are gone."""
        self._ready.discard(engine)
        self._affinity.forget(engine)

    def engine_lost(self, engine: int) -> SequenceState | None:
        """Return the poison sequence, if there is one. The caller removes it, and then calls `reassign_held`."""
        self.engine_unloaded(engine)
        sequences = self._sequences_of(engine)
        poison = self.detectors[engine].on_crash(sequences)
        for sequence in sequences:
            sequence.submit_state = SubmitState.HELD
        return poison

    def retire(self, engine: int) -> None:
        """Move every sequence off a lost engine that will not be restarted. Another engine must remain."""
        self._in_service.remove(engine)
        self._reassign(self._sequences_of(engine))

    def reassign_held(self) -> None:
        """Move sequences from engines that cannot take them now to engines that can."""
        if accepting := self._accepting_engines():
            held = (each for each in self._live_sequences() if each.submit_state is SubmitState.HELD)
            self._reassign([each for each in held if each.engine not in accepting and not is_suspect(each)])

    def _reassign(self, sequences: list[SequenceState]) -> None:
        self._loads.subtract(sequence.engine for sequence in sequences)
        self.add(sequences)

    def _choose_engine(self, sequence: SequenceState, engines: list[int]) -> int:
        if len(self._senders) == 1:
            return 0
        return self._affinity.choose(request_keys(sequence.request), {each: self._loads[each] for each in engines})

    def _end_isolation(self, sequence: SequenceState) -> None:
        if sequence is self.detectors[sequence.engine].isolated:
            self._submit_held(sequence.engine)

    def _submit_held(self, engine: int) -> None:
        """Submit the engine's worst suspect alone or, if it has none, all of its sequences."""
        sequences = self._sequences_of(engine)
        suspect = self.detectors[engine].isolate_worst_suspect(sequences)
        self._submit(engine, [suspect] if suspect else sequences)

    def _submit(self, engine: int, sequences: list[SequenceState]) -> None:
        held = [sequence for sequence in sequences if sequence.submit_state is SubmitState.HELD]
        for samples in _group_by_prompt(held):
            self._senders[engine](AddSequences.of([sequence.engine_request() for sequence in samples]))
        self.detectors[engine].num_submitted += len(held)
        for sequence in held:
            sequence.submit_state = SubmitState.SUBMITTED

    def _accepting_engines(self) -> list[int]:
        return [each for each in self._in_service if each in self._ready and self.detectors[each].isolated is None]

    def _live_sequences(self) -> Iterator[SequenceState]:
        return (sequence for sequence in self._all_sequences() if sequence not in self._postponed)

    def _sequences_of(self, engine: int) -> list[SequenceState]:
        return [sequence for sequence in self._live_sequences() if sequence.engine == engine]


def _group_by_prompt(sequences: Iterable[SequenceState]) -> Iterator[list[SequenceState]]:
    return (list(samples) for _, samples in itertools.groupby(sequences, lambda sequence: sequence.request.parent_id))
