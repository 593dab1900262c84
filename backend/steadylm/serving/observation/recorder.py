"""The flight recorder: rings that are always written and never need to be read."""

from collections import deque
from typing import NamedTuple

from steadylm.serving.observation.records import Event, RequestRecord, Step

RING_SIZE = 4096


class Recording(NamedTuple):
    steps: list[Step]
    requests: list[RequestRecord]
    events: list[Event]


class Recorder:
    """Any thread may copy a ring, as `deque.copy` holds the GIL throughout."""

    def __init__(self) -> None:
        self.steps: deque[Step] = deque(maxlen=RING_SIZE)
        self.requests: deque[RequestRecord] = deque(maxlen=RING_SIZE)
        self.events: deque[Event] = deque(maxlen=RING_SIZE)

    def recording(self, live: list[RequestRecord]) -> Recording:
        return Recording(list(self.steps.copy()), [*self.requests.copy(), *live], list(self.events.copy()))
