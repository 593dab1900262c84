"""Which samples the engine is given, and which of them is to blame if it keeps dying.

A sample gets a strike for each engine that dies while running it, and loses them all with its next token.
After two, it goes on trial: nothing more is given to the engine until it has made a token. Since an answer is
a function of its request, one that crashed an engine will do so again. It is guilty only if that engine was
never given anything else; short of that, its third strike puts it first in the next one.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from steadylm.core.request import SequenceRequest
from steadylm.engine.protocol import Add, Cancel
from steadylm.serving.call import Place, Sample

_STRIKES_FOR_TRIAL = 2
_MAX_REMEMBERED, _REMEMBER_S = 256, 600


class Feed:
    def __init__(self, live: Callable[[], Iterable[Sample]], to_engine: Callable[[Add | Cancel], None]) -> None:
        self._live, self._to_engine = live, to_engine
        self._engine_ready = False
        self._on_trial: Sample | None = None
        self._num_submitted = 0  # to the present engine
        self._convictions: deque[tuple[float, bytes]] = deque(maxlen=_MAX_REMEMBERED)

    def add(self, samples: Iterable[Sample]) -> None:
        if self._engine_ready and self._on_trial is None:
            self._submit(samples)

    def progressed(self, sample: Sample) -> None:
        sample.strikes = 0
        if sample is self._on_trial and not sample.finish_reason:
            self._refill()

    def remove(self, sample: Sample) -> None:
        """The sample is no longer live."""
        if sample.place is not Place.HELD:
            self._to_engine(Cancel(sample.request.id))
        if sample is self._on_trial:
            self._refill()

    def engine_ready(self) -> None:
        self._engine_ready, self._num_submitted = True, 0
        self._refill()

    def engine_lost(self, now_s: float) -> Sample | None:
        """Returns the guilty sample, if there is one."""
        tried, self._on_trial, self._engine_ready = self._on_trial, None, False
        blamed = max((sample.place for sample in self._live()), default=Place.HELD)  # if none ran, those it had read
        for sample in self._live():
            sample.strikes += sample.place is blamed and blamed is not Place.HELD
            sample.place = Place.HELD
        if tried is None or self._num_submitted > 1:
            return None
        self._convictions.append((now_s, _fingerprint(tried.request)))
        return tried

    def is_convicted(self, request: SequenceRequest, now_s: float) -> bool:
        """A client that retries must not cost everyone three more restarts each time."""
        recent = {fingerprint for at_s, fingerprint in self._convictions if now_s - at_s < _REMEMBER_S}
        return bool(recent) and _fingerprint(request) in recent

    def _refill(self) -> None:
        suspects = (sample for sample in self._live() if sample.strikes >= _STRIKES_FOR_TRIAL)
        self._on_trial = max(suspects, key=lambda sample: (sample.strikes, sample.request.id), default=None)
        self._submit([self._on_trial] if self._on_trial else self._live())

    def _submit(self, samples: Iterable[Sample]) -> None:
        held = [sample for sample in samples if sample.place is Place.HELD]
        for _, siblings in itertools.groupby(held, lambda sample: sample.request.group):
            self._to_engine(Add.of([sample.resumed() for sample in siblings]))
        self._num_submitted += len(held)
        for sample in held:
            sample.place = Place.SUBMITTED


def _fingerprint(request: SequenceRequest) -> bytes:
    """Without the seed, which a retry draws anew."""
    content = (request.prompt_ids, request.bad_words, replace(request.sampling, seed=0))
    return hashlib.sha256(repr(content).encode()).digest()
