"""Runs one request to /v1/messages: its input tensors, and the message around its content blocks."""

import uuid
from collections.abc import AsyncIterator

from steadylm.gateway.anthropic.prompt import MessagesPrompt
from steadylm.gateway.anthropic.request import MessagesRequest
from steadylm.gateway.anthropic.response import ContentWriter
from steadylm.gateway.conversation import AssistantTurn
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, Generation, OutputDelta
from steadylm.gateway.request_body import JsonObject
from steadylm.protocol.response import ServerInfo


class MessagesHandler:
    """An unstreamed message is built by the same events as a stream, so the two cannot differ."""

    def __init__(self, body: MessagesRequest, server_info: ServerInfo) -> None:
        self._body, self._adapter = body, body.chosen_adapter(server_info)
        self._model = self._adapter or server_info.model_name
        self.id = f"msg_{uuid.uuid4().hex}"
        self.prompt = MessagesPrompt(body, server_info)
        self.conversation, self.echoes = self.prompt.conversation, False
        self._content = ContentWriter(self.prompt.tools.streamed, omits_thoughts=body.thinking.display == "omitted")
        self._ending = _ending(None)
        self._receipt_field: JsonObject = {}

    def generate_request(self) -> GenerateRequest:
        body, conversation = self._body, self.prompt.conversation
        inputs = body.sampling_inputs(conversation.server_info) | {"stop_words": body.stop_sequences}
        inputs |= conversation.output_inputs() | self.prompt.inputs()
        inputs |= {"max_tokens": max(body.max_tokens, 1), "adapter": self._adapter}
        names = body.field_names() | self.prompt.field_names | {"stop_words": "stop_sequences"}
        return GenerateRequest([inputs], names, prompt_logprobs_only=body.max_tokens == 0)

    async def full_response(self, generation: Generation) -> JsonObject:
        async for _ in self._events(generation):
            pass
        return self._message(generation)

    async def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject]:
        try:
            async for event in self._events(generation):
                yield event
        except ApiError as error:
            yield error.anthropic_body()

    async def _events(self, generation: Generation) -> AsyncIterator[JsonObject]:
        turn = None
        async for output in generation:
            if turn is None:  # the prompt's token counts come with the first output
                turn = AssistantTurn(self.prompt.conversation, output)
                yield {"type": "message_start", "message": self._message(generation)}
            for parsed in turn.read(output):
                for event in self._content.write(parsed):
                    yield event
        assert turn is not None
        for event in self._content.close(is_cut=output.finish_reason == "length" or turn.was_cut_in_call):
            yield event
        self._ending = self._ending_of(output, turn, generation.output_tokens)
        self._receipt_field = generation.receipt_field()
        ending = {"type": "message_delta", "delta": self._ending, "usage": _usage(generation)}
        yield ending | self._edits() | self._receipt_field
        yield {"type": "message_stop"}

    def _message(self, generation: Generation) -> JsonObject:
        """The message so far."""
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        omitted = {"omitted_tools": self.prompt.tools.omitted} if self.prompt.tools.omitted else {}
        contents = {"content": list(self._content.blocks), "usage": _usage(generation)}
        return (
            message | contents | self._ending | omitted | self._edits() | generation.provenance() | self._receipt_field
        )

    def _edits(self) -> JsonObject:
        if self._body.context_management is None:
            return {}
        return {"context_management": {"applied_edits": self.prompt.applied_edits}}

    def _ending_of(self, output: OutputDelta, turn: AssistantTurn, num_tokens: int) -> JsonObject:
        if turn.schema_mismatch:
            return _ending(
                "schema_enforcement_failed", {"type": "schema_mismatch", "explanation": turn.schema_mismatch}
            )
        if output.finish_reason == "length":
            if output.stop_reason:  # `repetition` or `timeout`, for which Anthropic has no name
                return _ending("max_tokens", {"type": output.stop_reason})
            return _ending("max_tokens" if num_tokens >= self._body.max_tokens else "model_context_window_exceeded")
        if self._content.has_call and not turn.was_cut_in_call:
            return _ending("tool_use")
        if isinstance(output.stop_reason, str):
            return _ending("stop_sequence") | {"stop_sequence": output.stop_reason}
        return _ending("stop_sequence" if turn.was_cut_in_call else "end_turn")


def _ending(reason: str | None, details: JsonObject | None = None) -> JsonObject:
    return {"stop_reason": reason, "stop_sequence": None, "stop_details": details}


def _usage(generation: Generation) -> JsonObject:
    """Unlike OpenAI's, Anthropic's `input_tokens` does not include the cached ones."""
    return {
        "input_tokens": generation.input_tokens - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.output_tokens,
        "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens},
    }
