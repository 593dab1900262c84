"""The /tokenize and /detokenize routes, which call Triton's `tokenizer` model."""

from pydantic import Field

from steadylm.gateway.backend import Backend
from steadylm.gateway.chat import FunctionTool
from steadylm.gateway.conversation import MAX_TOOLS, Conversation
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest
from steadylm.gateway.messages import ChatMessage, TemplateFields
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestBody, TokenId, adapter_named


class TokenizeRequest(RequestBody, TemplateFields):
    prompt: str | None = None
    messages: FailFastList[ChatMessage] | None = None
    tools: FailFastList[FunctionTool] = Field([], max_length=MAX_TOOLS)


class DetokenizeRequest(RequestBody):
    tokens: FailFastList[TokenId]


async def tokenize(backend: Backend, body: TokenizeRequest) -> JsonObject:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError.invalid("prompt", "or messages is required, and not both")
    server_info = await backend.server_info()
    adapter_named(body.model, server_info)
    inputs = body.template_inputs()
    if body.messages is None:
        inputs |= {"text_input": body.prompt, "add_special_tokens": body.add_special_tokens is not False}
    else:
        messages = [message.for_template(index) for index, message in enumerate(body.messages)]
        functions = [tool.function for tool in body.tools]
        inputs |= Conversation(messages, functions, "auto", None, True, None, server_info).prompt_inputs()
    request = GenerateRequest(
        [inputs], {name: name for name in TokenizeRequest.model_fields} | {"text_input": "prompt"}
    )
    tokens = [] if body.prompt == "" else (await backend.tokenize(request, "input_ids"))["input_ids"]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": server_info.max_seq_len}


async def detokenize(backend: Backend, body: DetokenizeRequest) -> JsonObject:
    adapter_named(body.model, await backend.server_info())
    request = GenerateRequest([{"input_ids": body.tokens}], {"input_ids": "tokens"})
    return {"prompt": (await backend.tokenize(request, "decoded"))["decoded"][0] if body.tokens else ""}
