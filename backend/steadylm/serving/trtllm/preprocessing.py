"""The `preprocessing` model, which is also the one step of `postprocessing`."""

from steadylm.core.settings import Settings
from steadylm.serving.model import Model, answer_later
from steadylm.serving.tensors import Request, Sender, prompt_bytes, read_rows, refuse_parameters_besides, send_arrays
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

        def answer() -> None:
            arrays = self._processor.postprocess(rows) if decodes else self._processor.preprocess(rows)
            send_arrays(sender, {name: array for name, array in arrays.items() if name in requested})

        if prompt_bytes(rows, self._max_bytes) <= _INLINE_SIZE:
            answer()
        else:
            answer_later(self._long_lane, sender, answer, "long requests")
