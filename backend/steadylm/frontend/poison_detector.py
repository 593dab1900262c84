"""Finding a poison request: one that crashes or stalls the engine every time it runs.

1. When an engine dies, every sequence that it was running is charged with a crash.
2. A sequence that generates a few more tokens, or finishes, is cleared of all its crashes.
3. After two crashes a sequence is a suspect, and is isolated: the engine gets nothing else until it is cleared.
   An answer is a function of its request, so a poison request will crash that engine too.
4. The suspect is declared poison only if the engine that died had never been given another sequence. Otherwise its
   third crash makes it the first to be isolated in the next engine.

Isolation begins only in a restarted engine. A suspect that a client retries, or that is moved off a retired engine,
first runs beside other sequences once more.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

from steadylm.frontend.request_state import SequenceState, SubmitState
from steadylm.protocol.request import SequenceRequest

_CRASHES_TO_ISOLATE = 2
_TOKENS_TO_CLEAR = 8  # more than one, because the first comes from prefill and the fault may be in decode
_MAX_REMEMBERED_REQUESTS = 1024
_REMEMBER_S = 600


def is_suspect(sequence: SequenceState) -> bool:
    return sequence.num_crashes >= _CRASHES_TO_ISOLATE


class CrashHistory:
    """Crash counts of requests that have left. They are kept by content, so a client's retry does not reset them."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[float, int]] = OrderedDict()  # when it left, and its crashes

    def restore(self, sequences: list[SequenceState], now_s: float) -> bool:
        """Give new sequences their earlier counts. Return False if the request has too many to be accepted."""
        while self._entries:
            oldest_left_at_s, _ = next(iter(self._entries.values()))
            if now_s - oldest_left_at_s <= _REMEMBER_S:
                break
            self._entries.popitem(last=False)
        for sequence in sequences:
            if self._entries and sequence.request.is_first_sample:
                _, sequence.num_crashes = self._entries.get(_content_hash(sequence.request), (0, 0))
        return all(sequence.num_crashes <= _CRASHES_TO_ISOLATE for sequence in sequences)

    def save(self, sequence: SequenceState, now_s: float) -> None:
        key = _content_hash(sequence.request)
        _, earlier_crashes = self._entries.pop(key, (0, 0))
        self._entries[key] = now_s, max(sequence.num_crashes, earlier_crashes)
        if len(self._entries) > _MAX_REMEMBERED_REQUESTS:
            self._entries.popitem(last=False)

    def clear_if_healthy(self, sequence: SequenceState) -> bool:
        """Clear a sequence that has finished, or has run for long enough since its last crash.

        Return whether it was.
        """
        if not sequence.finish_reason and len(sequence.output_ids) < sequence.num_tokens_at_crash + _TOKENS_TO_CLEAR:
            return False
        sequence.num_crashes = 0
        self._entries.pop(_content_hash(sequence.request), None)
        return True


class PoisonRequestDetector:
    """Decides, for one engine, which sequence to isolate and which to blame. `DPRouter` acts on the decisions."""

    def __init__(self) -> None:
        self.isolated: SequenceState | None = None
        self.num_submitted = 0
        """Sequences given to the current engine process since it started."""

    def isolate_worst_suspect(self, sequences: Iterable[SequenceState]) -> SequenceState | None:
        suspects = filter(is_suspect, sequences)
        self.isolated = max(suspects, key=lambda each: (each.num_crashes, each.request.id), default=None)
        return self.isolated

    def on_crash(self, sequences: list[SequenceState]) -> SequenceState | None:
        """Charge the engine's sequences with the crash. Return the poison one, if this crash proves it."""
        # Those that had started are charged. If none had, the engine may have died while reading a new one.
        furthest = max((sequence.submit_state for sequence in sequences), default=SubmitState.HELD)
        for sequence in sequences:
            if sequence.submit_state is furthest and furthest is not SubmitState.HELD:
                sequence.num_crashes += 1
                sequence.num_tokens_at_crash = len(sequence.output_ids)
        poison = self.isolated if self.num_submitted == 1 else None
        self.isolated = None
        return poison


def _content_hash(request: SequenceRequest) -> bytes:
    sampling = replace(request.sampling, seed=0)  # a retry may get a new random seed
    digests = [image.digest for image in request.images]
    tokens = request.prompt_ids, request.replay_ids
    content = (request.lora_name, tokens, digests, request.bad_words, request.grammar, sampling)
    return hashlib.sha256(repr(content).encode()).digest()
