"""The prompt of an API whose request is not a list of chat messages: the Responses API and the Messages API."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from steadylm.gateway.backend import Backend
from steadylm.gateway.conversation import Conversation
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest
from steadylm.gateway.request_body import JsonObject

_MESSAGE_PATH = re.compile(r"\w+\[(\d+)\](\.tool_calls\[\d+\])?")


class SourcedMessage(NamedTuple):
    source: str
    """The part of the request that the chat message came from, such as `input[2]`."""
    message: JsonObject


@dataclass
class ChatPrompt:
    """Counting and generating use the same `inputs`, so a count is that of the prompt which the model gets."""

    conversation: Conversation
    """It has the whole chat, as the client sent it."""
    shown: Sequence[SourcedMessage]
    """The messages that the model sees. Truncation and context editing replace them."""
    template_inputs: dict[str, Any]
    field_names: dict[str, str]
    """From a tensor's name to the API field that it came from."""

    def inputs(self) -> dict[str, Any]:
        shown = replace(self.conversation, messages=[each.message for each in self.shown])
        return shown.prompt_inputs() | self.template_inputs

    async def count_tokens(self, backend: Backend, truncate_prompt_tokens: int | None = None) -> int:
        inputs = self.inputs() | {"truncate_prompt_tokens": truncate_prompt_tokens}
        outputs = await backend.tokenize(GenerateRequest([inputs], self.field_names), "input_ids")
        return len(outputs["input_ids"])

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Reword the server's errors in the terms of the request."""
        try:
            yield
        except ApiError as error:
            if (message := self._error_message(error)) == str(error):
                raise
            raise ApiError(error.status, message, error.param, error.code) from None

    def _error_message(self, error: ApiError) -> str:
        """The server numbers the chat messages, and those are not the numbers that they have in the request."""
        message = str(error)
        if error.param == self.field_names["messages"] and (path := _MESSAGE_PATH.match(message)):
            return self.shown[int(path[1])].source + message[path.end() :]
        return message
