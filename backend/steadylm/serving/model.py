"""What the four Python models have in common: how they start, and how a request's failure stays its own."""

import contextlib
import gc
import os
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

from steadylm.core.configuration import configure, environment_source
from steadylm.core.errors import RequestError, SetupError, Status
from steadylm.core.settings import Settings
from steadylm.serving.link import ADDRESS_VARIABLE, Failed, LauncherLink, Notice
from steadylm.serving.parameters import parameter_source
from steadylm.serving.tensors import Request, Sender, send_error
from steadylm.serving.worker import Job, Worker


class Model(ABC):
    beats_by_itself = False
    """Whether the model has a loop of its own whose turning says that it is alive."""

    def initialize(self, args: dict[str, str]) -> None:
        self.name, self.version = args["model_name"], args["model_version"]
        self.link = LauncherLink(self.name)
        _keep_torch_out()
        try:
            _check_tensors_survive()
            self.load(self._read_settings(Path(args["model_repository"]).parent))
        except SetupError as error:
            self.link.send(Failed(str(error)))
            raise pb_utils.TritonModelException(str(error)) from None
        gc.freeze()  # or each full collection would walk all that transformers has made, and hold up every stream
        if not self.beats_by_itself:
            self.link.beat_in_background()

    def execute(self, requests: list[Request]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            with answering_errors(sender):
                self.handle(request, sender)

    def announce(self, text: str) -> None:
        pb_utils.Logger.log_info(text)
        self.link.send(Notice(text))

    def _read_settings(self, repository: Path) -> Settings:
        configuration = configure(parameter_source(repository), environment_source(os.environ))
        if self.name == "llm" and ADDRESS_VARIABLE not in os.environ:  # `steadylm serve` has printed them itself
            for notice in configuration.notices:
                pb_utils.Logger.log_warn(notice)
        return configuration.settings

    @abstractmethod
    def load(self, settings: Settings) -> None: ...

    @abstractmethod
    def handle(self, request: Request, sender: Sender) -> None:
        """Answer through the sender, now or later, or raise before answering."""


@contextlib.contextmanager
def answering_errors(sender: Sender) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        send_error(sender, error)
    except Exception as error:
        pb_utils.Logger.log_error(traceback.format_exc())
        send_error(
            sender, RequestError(f"steadylm failed on this request with {type(error).__name__}", Status.INTERNAL)
        )


def answer_later(lane: Worker, sender: Sender, job: Job, crowd: str) -> None:
    """The request is refused if the lane is full, or takes too long to reach it. `crowd` says what is in the way."""

    def refuse() -> None:
        send_error(sender, RequestError.busy(f"too many {crowd} are waiting"))

    if not lane.offer(answering_errors(sender)(job), if_late=refuse):
        refuse()


def _keep_torch_out() -> None:
    """transformers imports torch if it can, even for a tokenizer: 240 MB and three seconds for each stub."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def _check_tensors_survive() -> None:
    """Stubs before Triton 24.11 repeat the first element of each array that they make under NumPy 2."""
    probe = pb_utils.Tensor("probe", np.arange(3, dtype=np.int32))
    if pb_utils.Tensor.from_dlpack("probe", probe.to_dlpack()).as_numpy().tolist() != [0, 1, 2]:
        raise SetupError(
            f"This tritonserver corrupts tensors under NumPy {np.__version__};"
            " run `pip install 'numpy<2'`, or use Triton 24.11 or newer."
        )
