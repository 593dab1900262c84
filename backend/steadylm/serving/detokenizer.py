"""The `detokenizer` model: turns each reply from `llm` into text and the other output tensors.

It keeps no state for a request, so it has none to leak.

It also relays cancels to `llm`. Triton flags a cancel only on ensemble steps that start after it. Each reply from `llm`
starts a step of this model, which therefore sees the flag. For a request with nothing to send, `llm` sends heartbeats.
"""

from steadylm.config.settings import Settings
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import string_array
from steadylm.serving.base_model import AuxiliaryModel, InferenceRequest, Responder, read_rows
from steadylm.serving.model_config import REPLY, SPLIT_RESPONSES, TEXT_OUTPUT
from steadylm.serving.output_tensors import REPLY_CODEC, output_arrays, split_reply
from steadylm.serving.triton_workarounds import RECEIPT_INTERVAL
from steadylm.text.tokenizer import ModelTokenizer


class TritonPythonModel(AuxiliaryModel):
    def load(self, settings: Settings) -> None:
        self._vocabulary = ModelTokenizer.load(settings).vocabulary

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        row = read_rows(request)[0]
        try:
            reply = REPLY_CODEC.decode(row[REPLY.name][0])
        except (ValueError, TypeError, KeyError):
            raise RequestError.invalid(REPLY.name, "must be an output of llm; call ensemble instead") from None
        if reply.number % RECEIPT_INTERVAL == 0:
            self.sideband.acknowledge_reply(reply.number)
        if reply.error:
            responder.send_error(RequestError.from_wire(reply.error))
            return
        cancelled = reply.check_cancel and not reply.last and request.is_cancelled()
        if cancelled:
            self.sideband.stop(reply.options.ticket)
        if cancelled or not reply.updates:  # heartbeats end here, unseen by the client
            responder.close()
            return

        requested = request.requested_output_names()
        parts = split_reply(reply) if SPLIT_RESPONSES.name in row else [reply]
        for part in parts:
            arrays = output_arrays(part, requested, self._vocabulary)
            if TEXT_OUTPUT.name in requested:
                texts = [self._vocabulary.decode_span(update.text) for update in part.updates]
                arrays[TEXT_OUTPUT.name] = string_array(texts)
            responder.send(arrays, final=part is parts[-1])
