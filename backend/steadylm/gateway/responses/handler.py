"""Runs one request to /v1/responses: its tensors, its events, the response object, and storing it."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator

from steadylm.gateway.conversation import AssistantTurn
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, Generation, Logprobs, OutputDelta
from steadylm.gateway.json_io import json_response
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.responses.history import encode_items
from steadylm.gateway.responses.ids import new_response_id
from steadylm.gateway.responses.output_items import MessageOutput, OutputItem, ReasoningOutput, call_output
from steadylm.gateway.responses.prompt import ResponsesPrompt
from steadylm.gateway.responses.request import ResponsesRequest
from steadylm.gateway.responses.store import ResponseStore, StoredResponse
from steadylm.gateway.responses.token_deltas import one_per_token
from steadylm.text.tool_parsers.base import ContentDelta, ParserEvent, ReasoningDelta, ToolCallStart

_ECHOED_FIELDS = {
    "background",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "top_logprobs",
    "top_p",
    "truncation",
    "user",
}
_NULL_UNTIL_THE_END = dict.fromkeys(("error", "incomplete_details", "usage", "completed_at", "stop_reason"))


class ResponsesHandler:
    """An unstreamed response is built from the same events as a stream. It is the content of the last one."""

    def __init__(self, body: ResponsesRequest, prompt: ResponsesPrompt, store: ResponseStore, key: bytes) -> None:
        self._body, self._prompt, self._store, self._key = body, prompt, store, key
        self._adapter = body.chosen_adapter(prompt.conversation.server_info)
        self._sampling_inputs = body.sampling_inputs(prompt.conversation.server_info)
        self._will_store = body.store and store.is_enabled
        self.id = new_response_id()
        self.conversation, self.echoes = prompt.conversation, False
        self._header = self._create_header()
        self._items: list[OutputItem] = []
        self._open_item: OutputItem | None = None
        self._closed_json: list[JsonObject] = []
        self._num_calls = 0
        self._unsent_logprobs: Logprobs = []

    def generate_request(self) -> GenerateRequest:
        body = self._body
        inputs = self._sampling_inputs | self._prompt.conversation.output_inputs() | self._prompt.inputs()
        inputs |= {"max_tokens": body.max_output_tokens, "adapter": self._adapter}
        if body.wants_logprobs:
            inputs |= {"return_token_scores": True, "num_top_tokens": body.top_logprobs}
        return GenerateRequest([inputs], self._prompt.field_names)

    async def full_response(self, generation: Generation) -> JsonObject:
        async for event in self._events(generation):
            response: JsonObject = event.get("response", {})
        return response

    async def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject]:
        numbers = itertools.count()
        try:
            async for event in self._events(generation):
                yield event | {"sequence_number": next(numbers)}
        except ApiError as error:
            response = self._response("failed", error={"code": "server_error", "message": str(error)}, store=False)
            yield {"type": "response.failed", "response": response, "sequence_number": next(numbers)}

    async def _events(self, generation: Generation) -> AsyncIterator[JsonObject]:
        self._header |= generation.provenance()
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response("in_progress")}
        turn = None
        async for output in generation:
            turn = turn or AssistantTurn(self._prompt.conversation, output)
            for event in self._on_output(turn, output):
                yield event
        assert turn is not None
        status = "completed" if output.finish_reason == "stop" else "incomplete"
        for event in self._close("incomplete" if turn.was_cut_in_call else status):
            yield event
        response = self._response(
            status, usage=_usage(generation), stop_reason=turn.schema_mismatch or output.stop_reason
        )
        response |= generation.receipt_field()
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._will_store:  # before the last event, on which a client may send its next request
            response["store"] = await self._put_in_store(response)
        yield {"type": f"response.{status}", "response": response}

    def _on_output(self, turn: AssistantTurn, output: OutputDelta) -> Iterator[JsonObject]:
        for delta in one_per_token(output) if output.logprobs else [output]:
            self._unsent_logprobs += delta.logprobs
            for parsed in turn.read(delta):
                yield from self._on_parser_event(parsed)

    def _on_parser_event(self, parsed: ParserEvent) -> Iterator[JsonObject]:
        if item := self._item_begun_by(parsed):
            yield from self._close("completed")
            self._items.append(item)
            self._open_item = item
            yield from item.open()
        if not isinstance(parsed, ToolCallStart):
            assert self._open_item is not None
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
            yield from self._open_item.append(parsed.text, logprobs)

    def _item_begun_by(self, parsed: ParserEvent) -> OutputItem | None:
        """None if the event continues the open item."""
        body, index = self._body, len(self._items)
        if isinstance(parsed, ToolCallStart):
            call_id = self._prompt.conversation.new_call_id(parsed.name, self._num_calls)
            self._num_calls += 1
            return call_output(self.id, index, call_id, parsed.name, self._prompt.toolset.called(parsed.name))
        if isinstance(parsed, ContentDelta) and not isinstance(self._open_item, MessageOutput):
            return MessageOutput(self.id, index)
        if isinstance(parsed, ReasoningDelta) and not isinstance(self._open_item, ReasoningOutput):
            client_keeps_it = "reasoning.encrypted_content" in body.include or not self._will_store
            return ReasoningOutput(self.id, index, body.reasoning.wants_summary, client_keeps_it)
        return None

    def _close(self, status: str) -> Iterator[JsonObject]:
        if self._open_item is not None:
            yield from self._open_item.close(status)
            self._closed_json.append(self._open_item.to_json(status))
            self._open_item = None

    async def _put_in_store(self, response: JsonObject) -> bool:
        stored = StoredResponse(
            id=self.id,
            previous_id=self._body.previous_response_id,
            input=encode_items(self._body.items),
            output=encode_items([item.as_input() for item in self._items]),
            body=bytes((await json_response(response)).body),
        )
        return self._store.put(self._key, stored)

    def _create_header(self) -> JsonObject:
        """The response's fields that are known before it is generated."""
        body, prompt, choice = self._body, self._prompt, self._body.tool_choice
        return body.model_dump(include=_ECHOED_FIELDS) | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._adapter or prompt.conversation.server_info.model_name,
            "store": self._will_store,
            "temperature": self._sampling_inputs["temperature"],
            "text": body.text.echo(),
            "reasoning": body.reasoning.echo(),
            "tools": [tool.model_dump() for tool in prompt.toolset.accepted],
            "tool_choice": choice if isinstance(choice, str) else choice.echo(),
            "input_transformations": [  # `model_mismatch` is OpenAI's reason for reasoning that a model cannot read
                {"type": "reasoning", "id": each, "action": "removed", "reason": "model_mismatch"}
                for each in prompt.unreadable_reasoning
            ],
            "truncated_messages": prompt.num_truncated_messages,
        }

    def _response(self, status: str, **fields: object) -> JsonObject:
        return self._header | _NULL_UNTIL_THE_END | {"status": status, "output": list(self._closed_json), **fields}


def _usage(generation: Generation) -> JsonObject:
    return {
        "input_tokens": generation.input_tokens,
        "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": generation.output_tokens,
        "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        "total_tokens": generation.input_tokens + generation.output_tokens,
    }
