"""The requests that the client sends, in a form that either transport can carry."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steadylm_client._errors import refusal
from steadylm_client._images import without_images
from steadylm_client._options import EmbedOptions, Options, Prompt, ScoreOptions
from steadylm_client._tensors import Tensor, to_batch, to_tensors

_MODEL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Request:
    model: str
    tensors: tuple[Tensor, ...]
    decoupled: bool
    """Triton serves such a model only on its streaming routes."""
    stop: "Request | None" = None
    """The request that cancels this one."""


def generation(prompt: Prompt, options: Options, model: str | None, *, stream: bool) -> Request:
    _check_keywords(options, Options)
    ticket = uuid.uuid4().hex
    prompt_inputs = _prompt_inputs(prompt)
    if "images" in prompt_inputs and options.get("images"):
        raise refusal("images", "left out if the messages hold images themselves", options["images"])
    tensors = to_tensors(
        **{**options, **prompt_inputs},
        stream=stream,
        ticket=ticket,
        return_output_ids=True,
        return_num_input_tokens=True,
        return_num_output_tokens=True,
    )
    stop = Request(_triton_model(model, "llm"), to_tensors(stop=True, ticket=ticket), decoupled=True)
    return Request(_triton_model(model, "ensemble" if stream else "unary"), tensors, decoupled=stream, stop=stop)


def embedding(texts: str | Iterable[str | Sequence[int]], options: EmbedOptions, model: str | None) -> Request:
    _check_keywords(options, EmbedOptions)
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise refusal("texts", "a list of texts, or of lists of token ids", texts)
    items = [texts] if isinstance(texts, str) else list(texts)
    rows = [_text_input(item) for item in items]
    if not rows or any(row.keys() != rows[0].keys() for row in rows):
        raise refusal("texts", "a list of at least one item, and all texts or all lists of token ids", items)
    return _pooling(rows, options, model)


def scoring(query: str, documents: str | Iterable[str], options: ScoreOptions, model: str | None) -> Request:
    _check_keywords(options, ScoreOptions)
    return _pooling([{"query": query, "documents": documents}], options, model)


def _pooling(rows: list[dict[str, Any]], options: Mapping[str, object], model: str | None) -> Request:
    ticket, name = uuid.uuid4().hex, _triton_model(model, "pooling")
    stop = Request(name, to_tensors(stop=True, ticket=ticket), decoupled=False)
    return Request(name, to_batch([{**row, **options, "ticket": ticket} for row in rows]), decoupled=False, stop=stop)


def _check_keywords(options: Mapping[str, object], known: type) -> None:
    for name in options:
        if name not in known.__annotations__:
            advice = f"steadylm_client.{known.__name__} lists the known ones"
            raise TypeError(f"unexpected keyword argument {name!r}; {advice}")


def _triton_model(name: str | None, role: str) -> str:
    """A named model's ensemble or pooling model has the name itself, and its other Triton models have a suffix."""
    if name is None:
        return role
    if not (isinstance(name, str) and _MODEL_NAME.fullmatch(name)):
        raise refusal("model", "the name that the server was given for it, of letters, digits and `._-`", name)
    return name if role in ("ensemble", "pooling") else f"{name}_{role}"


def _prompt_inputs(prompt: object) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text_input": prompt}
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable) or not (items := list(prompt)):
        raise refusal("prompt", "text, or a list of at least one message or token id", prompt)
    if not isinstance(items[0], Mapping):
        return {"input_ids": items}
    messages, images = without_images(items)
    try:
        return {"messages": json.dumps(messages, ensure_ascii=False)} | ({"images": images} if images else {})
    except (TypeError, ValueError):
        raise refusal("messages", "made of values that JSON can hold", items) from None


def _text_input(text: object) -> dict[str, Any]:
    if isinstance(text, str):
        return {"text_input": text}
    if isinstance(text, bytes | Mapping) or not isinstance(text, Iterable) or not (ids := list(text)):
        raise refusal("each text", "a string, or a list of at least one token id", text)
    return {"input_ids": ids, "input_lengths": len(ids)}
