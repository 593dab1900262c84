"""The messages between the engine process and its parent."""

from dataclasses import dataclass

from steadylm.core.request import SequenceRequest
from steadylm.core.results import StepReport
from steadylm.core.settings import Settings
from steadylm.core.wire import Codec
from steadylm.scheduling.scheduler import Capacity


@dataclass(frozen=True)
class Load:
    """The first message to an engine."""

    folder: str
    settings: Settings
    capacity: Capacity | None


@dataclass(frozen=True)
class Add:
    requests: tuple[SequenceRequest, ...]


@dataclass(frozen=True)
class Cancel:
    """There is no answer, and an id that has ended is passed over."""

    sequence_ids: tuple[int, ...]


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class LoadFailed:
    text: str


@dataclass(frozen=True)
class Ready:
    capacity: Capacity
    pool_bytes: int
    gpu_bytes: int


Message = Load | Add | Cancel | Progress | LoadFailed | Ready | StepReport
CODEC: Codec[Message] = Codec(Load, Add, Cancel, Progress, LoadFailed, Ready, StepReport)
