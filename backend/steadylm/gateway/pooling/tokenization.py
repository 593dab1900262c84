"""The /tokenize and /detokenize routes for a pooling model, which holds its own tokenizer."""

from steadylm.gateway.backend import Backend
from steadylm.gateway.errors import ApiError
from steadylm.gateway.pooling.client import ask
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.tokenization import DetokenizeRequest, TokenizeRequest
from steadylm.protocol.pooling_request import PoolTokenize
from steadylm.protocol.session import decode

_PLAIN_TEXT_FIELDS = {"model", "prompt", "add_special_tokens"}


async def tokenize(backend: Backend, body: TokenizeRequest) -> JsonObject:
    """The text gets none of the model's prompts, and is not truncated."""
    if chat_field := min(body.model_fields_set - _PLAIN_TEXT_FIELDS, default=None):
        raise ApiError.invalid(chat_field, "is for chats, and this model has no chat template; send only a prompt")
    if body.prompt is None:
        raise ApiError.invalid("prompt", "is required")
    max_seq_len = (await backend.server_info()).max_seq_len
    message = PoolTokenize(body.prompt, body.add_special_tokens is not False)
    tokens = decode(await ask(backend, message, {"text_input": "prompt"}), list[int])
    return {"tokens": tokens, "count": len(tokens), "max_model_len": max_seq_len}


async def detokenize(backend: Backend, body: DetokenizeRequest) -> JsonObject:
    return {"prompt": decode(await ask(backend, PoolTokenize(body.tokens), {"input_ids": "tokens"}), str)}
