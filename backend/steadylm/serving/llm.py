"""The `llm` model: checks requests, hands them to the engine and sends its tokens back."""

import math
import time

from steadylm.core.errors import RequestError, Status
from steadylm.core.fields import Row, parse
from steadylm.core.hub import open_checkpoint
from steadylm.core.request import Control, Delivery
from steadylm.core.settings import Settings
from steadylm.engine.supervisor import Supervisor
from steadylm.serving.call import Call
from steadylm.serving.contract import REPLY
from steadylm.serving.dispatcher import Dispatcher
from steadylm.serving.intake import Intake
from steadylm.serving.metrics import Metrics
from steadylm.serving.model import Model
from steadylm.serving.reply import CODEC, Reply, output_arrays, strings
from steadylm.serving.tensors import FINAL, Request, Sender, read_rows, refuse_parameters, send_arrays, send_error
from steadylm.text.vocabulary import Vocabulary, load_tokenizer


class TritonPythonModel(Model):
    beats_by_itself = True

    def load(self, settings: Settings) -> None:
        checkpoint = open_checkpoint(settings.model, weights=True)
        engine = Supervisor(checkpoint.folder, settings)
        tokenizer = load_tokenizer(checkpoint.folder)  # while the engine loads
        vocabulary = Vocabulary(tokenizer, checkpoint.size("vocab_size"))
        end_tokens = checkpoint.end_tokens() | ({tokenizer.eos_token_id} - {None})
        ready = engine.wait_until_ready(self.announce)
        capacity = ready.capacity
        self.announce(
            f"The KV pool holds {capacity.num_blocks * capacity.block_size:,} tokens in up to"
            f" {ready.pool_bytes / 1e6:,.0f} MB; a request may have {capacity.max_seq_len:,}"
        )
        self._timeout_s = settings.request_timeout_s
        self._intake = Intake(vocabulary, end_tokens, capacity.max_seq_len)
        metrics = Metrics(self.name, self.version, ready, engine.resident_bytes)
        self._dispatcher = Dispatcher(settings, engine, ready, metrics, self.link)
        self.link.on_drain(self._dispatcher.drain)

    def handle(self, request: Request, sender: Sender) -> None:
        arrived_at_s = time.monotonic()
        refuse_parameters(request, "llm")
        rows = read_rows(request)
        if parse(Control, rows[0], 0).stop:
            self._stop(rows[0], request.request_id())
            sender.send(flags=FINAL)
            return
        delivery, samples = self._intake.read(rows)
        requested = set(request.requested_output_names())
        caller = _Ensemble(sender) if "prompt_source" in rows[0] else _DirectCaller(sender, requested)
        timeouts_s = (delivery.time_limit_s, request.timeout() / 1e6, self._timeout_s)  # Triton's is in microseconds
        deadline_s = arrived_at_s + min(filter(None, timeouts_s), default=math.inf)
        self._dispatcher.accept(Call(delivery, samples, caller, request.request_id(), arrived_at_s, deadline_s))

    def is_ready(self) -> bool:
        """Triton asks this from release 26.03 on."""
        return self._dispatcher.is_ready()

    def finalize(self) -> None:
        self._dispatcher.close()

    def _stop(self, row: Row, client_id: str) -> None:
        ticket = parse(Delivery, row, 0).ticket
        if not ticket and not client_id:
            raise RequestError("stop needs the ticket or the request id of the request to end")
        self._dispatcher.stop(ticket, client_id)


class _Ensemble:
    """Replies go to `detokenizer`. Errors too: on Triton 2.51, one raised here in mid-stream leaks the request."""

    probed_by_replies = True

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def send(self, reply: Reply) -> None:
        send_arrays(self._sender, {REPLY.name: strings([CODEC.encode(reply).decode()])[None]}, reply.last)

    def probe(self, heartbeat: Reply) -> bool:
        self.send(heartbeat)  # if the client is gone, `detokenizer` will tell us
        return True


class _DirectCaller:
    probed_by_replies = False

    def __init__(self, sender: Sender, requested: set[str]) -> None:
        self._sender, self._requested = sender, requested

    def send(self, reply: Reply) -> None:
        if reply.error:
            send_error(self._sender, RequestError(reply.error, Status.INTERNAL))
        else:
            send_arrays(self._sender, output_arrays(reply, self._requested), reply.last)

    def probe(self, heartbeat: Reply) -> bool:
        return not self._sender.is_cancelled()
