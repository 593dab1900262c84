"""Turns a chat request into a prompt.

- `chat_messages.py` validates the request's JSON.
- `chat_fitting.py` makes sure that all of the chat reaches the prompt.
- `chat_markers.py` makes sure that only the template can write a special token.
- `chat_rendering.py` runs the template.
"""

import uuid
from typing import TYPE_CHECKING

from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.text.chat_fitting import ChatFitter, RenderInputs
from steadylm.text.chat_markers import MarkerGuard, RenderedChat
from steadylm.text.chat_messages import (
    Chat,
    count_images,
    parse_documents,
    parse_messages,
    parse_template_kwargs,
    parse_tools,
)
from steadylm.text.chat_rendering import client_template, create_template_sandbox, model_template, model_template_source
from steadylm.text.template_time import parse_template_time
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class ChatTemplate:
    """Renders chats with the model's template, or with the one that a request brings."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerFast", vocabulary: Vocabulary, output_format: OutputFormat
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._guard = MarkerGuard(vocabulary, str(tokenizer.chat_template))
        self._fitter = ChatFitter(output_format)
        self._sandbox = create_template_sandbox()

    def render(self, inputs: PromptInputs, image_placeholder: str = "") -> RenderedChat:
        messages, tools = parse_messages(inputs.messages or ""), parse_tools(inputs.tools or "[]")
        if (num_parts := count_images(messages)) != len(inputs.images):
            problem = f'has {num_parts} parts of the type "image", and images has {len(inputs.images)} files'
            raise RequestError.invalid("messages", f"{problem}; each part stands for the next file")
        special_tokens = self._tokenizer.special_tokens_map
        if inputs.chat_template:
            template = client_template(inputs.chat_template, special_tokens, self._sandbox)
            guard = MarkerGuard(self._vocabulary, inputs.chat_template)
        else:
            template, guard = model_template(self._model_source(bool(tools)), special_tokens), self._guard
        variables = parse_template_kwargs(inputs.chat_template_kwargs or "{}")
        documents = parse_documents(variables.pop("documents")) if variables.get("documents") else []
        chat = Chat(messages, tools, documents)
        variables["add_generation_prompt"] = _adds_generation_prompt(inputs, chat)
        end_tag = uuid.uuid4().hex if inputs.continue_final_message else ""
        template_time = None if inputs.template_time is None else parse_template_time(inputs.template_time).isoformat()
        request = RenderInputs(chat, variables, end_tag, image_placeholder, template_time)
        return self._fitter.render(template, request, guard)

    def _model_source(self, has_tools: bool) -> str:
        source = model_template_source(self._tokenizer, has_tools)
        if source is None:
            problem = "cannot be used, as the model has no chat template; send text, or set chat_template"
            raise RequestError.invalid("messages", problem)
        return source


def _adds_generation_prompt(inputs: PromptInputs, chat: Chat) -> bool:
    if not inputs.continue_final_message:
        return inputs.add_generation_prompt is not False
    if inputs.add_generation_prompt:
        problem = "and add_generation_prompt cannot both be true; leave out add_generation_prompt"
        raise RequestError.invalid("continue_final_message", problem)
    if "tool_calls" in chat.messages[-1]:
        raise RequestError.invalid("continue_final_message", "cannot continue a message that has tool_calls")
    return False
