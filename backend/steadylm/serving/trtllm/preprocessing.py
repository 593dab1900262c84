"""The `preprocessing` model, which is also the one step of `postprocessing`."""

from typing import Any

from steadylm.core.errors import RequestError
from steadylm.core.settings import Settings
from steadylm.serving.model import Model, answering_errors
from steadylm.serving.tensors import Request, Sender, read_rows, refuse_parameters_besides, send_arrays
from steadylm.serving.trtllm.blueprints import BLUEPRINTS
from steadylm.serving.trtllm.lacking import refuse_lacking
from steadylm.serving.trtllm.text import TextProcessor
from steadylm.serving.worker import Worker

_INLINE_SIZE = 4 * 1024
"""In bytes or tokens. Larger requests go to another thread, so that the pieces of a stream do not wait for them."""
_MAX_QUEUED = 128


class TritonPythonModel(Model):
    def load(self, settings: Settings) -> None:
        self._processor = TextProcessor(settings)
        self._max_bytes = settings.max_prompt_bytes
        self._long_lane = Worker(_MAX_QUEUED)

    def handle(self, request: Request, sender: Sender) -> None:
        rows, requested = read_rows(request), set(request.requested_output_names())
        decodes = "TOKENS_BATCH" in rows[0]
        refuse_parameters_besides(request, [spec.name for spec in BLUEPRINTS["preprocessing"].spec.inputs])
        refuse_lacking(rows)
        sizes = {name: sum(_size(row[name]) for row in rows) for name in rows[0]}
        size = sum(sizes.values())
        if size > self._max_bytes:
            name = max(sizes, key=sizes.__getitem__)
            raise RequestError(
                f"{name} brings this request to {size} bytes; the limit is {self._max_bytes} (max_prompt_bytes)"
            )

        def answer() -> None:
            with answering_errors(sender):
                arrays = self._processor.postprocess(rows) if decodes else self._processor.preprocess(rows)
                send_arrays(sender, {name: array for name, array in arrays.items() if name in requested})

        if size <= _INLINE_SIZE:
            answer()
        elif not self._long_lane.offer(answer):
            raise RequestError.busy("too many long requests are waiting")


def _size(values: list[Any]) -> int:
    return sum(map(len, values)) if values and isinstance(values[0], bytes | list) else len(values)
