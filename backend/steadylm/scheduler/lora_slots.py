"""`LoRASlots`: which adapters are on the device, and who may use a slot next."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from steadylm.scheduler.fair_share import WaitingQueue
from steadylm.scheduler.sequence import Sequence

_MAX_QUEUE_SCAN = 256


@dataclass
class _LoRASlot:
    index: int
    adapter: str = ""
    ref_count: int = 0
    loaded_at: int = 0
    released_at: int = 0
    is_draining: bool = False
    """Its holders have been preempted, and nobody may join them before they have left."""


class LoRASlots:
    """Tracks which LoRA adapters are on the device. The adapter name "" stands for the base model, and needs no slot.

    A sequence holds its adapter's slot for as long as its batch slot. An idle adapter is evicted in LRU order.
    """

    def __init__(self, count: int) -> None:
        self._slots = [_LoRASlot(index) for index in range(count)]
        self._clock = itertools.count(1)

    def has_room_for(self, adapter: str) -> bool:
        if not adapter:
            return True
        if slot := self._find(adapter):
            return not (slot.is_draining and slot.ref_count)
        return any(not slot.ref_count for slot in self._slots)

    def is_full_without(self, adapter: str) -> bool:
        """Whether the adapter needs a slot, and other adapters hold them all."""
        return bool(adapter) and all(slot.ref_count and slot.adapter != adapter for slot in self._slots)

    def overtakers(self, waiting: WaitingQueue) -> Iterator[Sequence]:
        """Yields the sequences that may overtake the first waiting one, while that waits for a LoRA slot.

        A sequence may overtake if it needs no adapter, or if its adapter is loaded and is not the oldest loaded one.
        The oldest slot thus drains, so the first sequence cannot starve.
        """
        _oldest, *others = sorted(self._slots, key=lambda slot: slot.loaded_at)
        allowed = {"", *(slot.adapter for slot in others)}
        candidates = waiting.overtakers(_MAX_QUEUE_SCAN)
        return (sequence for sequence in candidates if sequence.request.lora_name in allowed)

    def victims_for(self, priority: int, running: Iterable[Sequence]) -> list[Sequence]:
        """Returns the fewest sequences of lower priority whose preemption frees a slot.

        The list is empty if there are none, or if the holders of some slot are all leaving already.
        """
        holders: dict[str, list[Sequence]] = {slot.adapter: [] for slot in self._slots}
        for sequence in running:
            if sequence.request.lora_name:
                holders[sequence.request.lora_name].append(sequence)
        lower = (group for group in holders.values() if all(each.account.priority > priority for each in group))
        return min(lower, key=len, default=[])

    def drain(self, adapter: str) -> None:
        slot = self._find(adapter)
        assert slot is not None
        slot.is_draining = True

    def acquire(self, adapter: str) -> int | None:
        """Returns the slot that has the adapter, or that it must be loaded into. The caller checked `has_room_for`."""
        if not adapter:
            return None
        slot = self._find(adapter)
        if slot is None:
            slot = min((each for each in self._slots if not each.ref_count), key=lambda each: each.released_at)
            slot.adapter, slot.loaded_at = adapter, next(self._clock)
        slot.ref_count, slot.is_draining = slot.ref_count + 1, False
        return slot.index

    def release(self, adapter: str) -> None:
        if adapter:
            slot = self._find(adapter)
            assert slot is not None
            assert slot.ref_count, f"the slot of {adapter} was released twice"
            slot.ref_count, slot.released_at = slot.ref_count - 1, next(self._clock)

    def _find(self, adapter: str) -> _LoRASlot | None:
        return next((slot for slot in self._slots if slot.adapter == adapter), None)
