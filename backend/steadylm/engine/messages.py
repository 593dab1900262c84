"""The messages between the engine process and its parent."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, get_args

from steadylm.config.settings import Settings
from steadylm.protocol.outputs import EngineOutputs, StepStarted
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.system.ipc import Codec
from steadylm.text.structured_output import TokenizerInfo


@dataclass(frozen=True)
class LoadEngine:
    """The first message to an engine. A later one has it drop its model and its KV cache once idle, and load again."""

    folder: str
    settings: Settings
    capacity: Capacity | None
    tokenizer_info: TokenizerInfo | None


class RequestQueue(Protocol):
    """A scheduler, or the `GrammarQueue` in front of it."""

    def add(self, request: SequenceRequest) -> None: ...

    def cancel(self, sequence_id: int) -> None: ...


class Sibling(NamedTuple):
    id: int
    sample_index: int
    output_ids: tuple[int, ...]


@dataclass(frozen=True)
class AddSequences:
    """Adds samples of one prompt. The prompt and parameters, which can be large, are sent only once."""

    shared: SequenceRequest
    siblings: tuple[Sibling, ...]

    @classmethod
    def of(cls, requests: list[SequenceRequest]) -> "AddSequences":
        return cls(requests[0], tuple(Sibling(each.id, each.sample_index, each.output_ids) for each in requests))

    def apply(self, queue: RequestQueue) -> None:
        for sibling in self.siblings:
            queue.add(replace(self.shared, **sibling._asdict()))


@dataclass(frozen=True)
class CancelSequence:
    """The sequence gets no final output, and an id that has already finished is ignored.

    The engine still answers with `EngineOutputs`, as it does after every message. The stall detector relies on that.
    """

    sequence_id: int

    def apply(self, queue: RequestQueue) -> None:
        queue.cancel(self.sequence_id)


@dataclass(frozen=True)
class CheckUpdate:
    """Asks whether an adapter, or the checkpoint in a folder, fits the loaded model. It changes nothing."""

    lora_key: str = ""
    folder: str = ""


@dataclass(frozen=True)
class UpdateChecked:
    """The answer to `CheckUpdate`. It follows the step that has taken all earlier messages."""

    problem: str


@dataclass(frozen=True)
class LoadProgress:
    text: str


@dataclass(frozen=True)
class WorkersForked:
    """The process ids of tensor-parallel ranks 1 and up."""

    pids: tuple[int, ...]


@dataclass(frozen=True)
class EngineFailed:
    """The engine cannot start, or has lost a rank."""

    text: str
    is_permanent: bool = False


@dataclass(frozen=True)
class EngineReady:
    capacity: Capacity
    kv_cache_bytes: int
    gpu_bytes: int
    pinned_bytes: int
    fingerprint_parts: dict[str, str] = field(default_factory=dict)
    why_not_reproducible: str = ""


EngineMessage = (
    LoadEngine
    | AddSequences
    | CancelSequence
    | CheckUpdate
    | UpdateChecked
    | LoadProgress
    | WorkersForked
    | EngineFailed
    | EngineReady
    | StepStarted
    | EngineOutputs
)
CODEC: Codec[EngineMessage] = Codec(*get_args(EngineMessage))
