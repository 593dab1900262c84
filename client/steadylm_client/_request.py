"""The requests that the client sends, in a form that either transport can carry."""

import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from steadylm_client._options import Options, Prompt
from steadylm_client._tensors import Tensor, refusal, to_tensors


@dataclass(frozen=True)
class Request:
    model: str
    tensors: tuple[Tensor, ...]
    ticket: str

    @property
    def decoupled(self) -> bool:
        """Triton serves such a model only on its streaming routes."""
        return self.model != "unary"


def generation(prompt: Prompt, options: Options, *, stream: bool) -> Request:
    for name in options:
        if name not in Options.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}; steadylm_client.Options lists the known ones")
    ticket = uuid.uuid4().hex
    tensors = to_tensors(
        **_prompt_input(prompt),
        **options,
        stream=stream,
        ticket=ticket,
        return_output_ids=True,
        return_num_input_tokens=True,
        return_num_output_tokens=True,
    )
    return Request("ensemble" if stream else "unary", tensors, ticket)


def stop(ticket: str) -> Request:
    return Request("llm", to_tensors(stop=True, ticket=ticket), ticket)


def _prompt_input(prompt: object) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text_input": prompt}
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable) or not (items := list(prompt)):
        raise refusal("prompt", "text, or a list of at least one message or token id", prompt)
    if not isinstance(items[0], Mapping):
        return {"input_ids": items}
    try:
        return {"messages": json.dumps(items, ensure_ascii=False)}
    except (TypeError, ValueError):
        raise refusal("messages", "made of values that JSON can hold", items) from None
