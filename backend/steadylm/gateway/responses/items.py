"""A response's output items, and the events that tell of them as they grow."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from steadylm.gateway.bodies import Object
from steadylm.gateway.generation import Scores
from steadylm.gateway.logprobs import chat_logprobs


@dataclass
class Item:
    index: int
    id: str = field(init=False)
    pieces: list[str] = field(default_factory=list, init=False)

    id_prefix = ""
    topic = ""
    """The middle of its events' names."""

    def __post_init__(self) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"

    def contents(self, text: str | None) -> Object:
        """The item's own fields. The text is None when it opens."""
        raise NotImplementedError

    def whole(self, status: str) -> Object:
        return {"id": self.id, "status": status} | self.contents(
            None if status == "in_progress" else "".join(self.pieces)
        )

    def open(self) -> Iterator[Object]:
        yield {"type": "response.output_item.added", "output_index": self.index, "item": self.whole("in_progress")}

    def grow(self, text: str, scores: Scores) -> Object:
        self.pieces.append(text)
        return self._event(f"{self.topic}.delta", delta=text)

    def close(self, status: str) -> Iterator[Object]:
        yield {"type": "response.output_item.done", "output_index": self.index, "item": self.whole(status)}

    def _event(self, name: str, /, **fields: object) -> Object:
        return {"type": f"response.{name}", "item_id": self.id, "output_index": self.index, **fields}


@dataclass
class Call(Item):
    call_id: str
    name: str

    id_prefix, topic = "fc", "function_call_arguments"

    def contents(self, text: str | None) -> Object:
        return {"type": "function_call", "call_id": self.call_id, "name": self.name, "arguments": text or ""}

    def close(self, status: str) -> Iterator[Object]:
        yield self._event(f"{self.topic}.done", name=self.name, arguments="".join(self.pieces))
        yield from super().close(status)


class _OnePart(Item):
    """An item whose content is a list, of which we fill the first place."""

    def part(self, text: str) -> Object:
        return {"type": self.topic, "text": text}

    def open(self) -> Iterator[Object]:
        yield from super().open()
        yield self._event("content_part.added", part=self.part(""))

    def close(self, status: str) -> Iterator[Object]:
        part = self.part("".join(self.pieces))
        yield self._event(f"{self.topic}.done", **{key: part[key] for key in part.keys() & {"text", "logprobs"}})
        yield self._event("content_part.done", part=part)
        yield from super().close(status)

    def _event(self, name: str, /, **fields: object) -> Object:
        return super()._event(name, content_index=0, **fields)


class Thoughts(_OnePart):
    id_prefix, topic = "rs", "reasoning_text"

    def contents(self, text: str | None) -> Object:
        return {"type": "reasoning", "summary": [], "content": [] if text is None else [self.part(text)]}


@dataclass
class Text(_OnePart):
    scores: Scores = field(default_factory=list)

    id_prefix, topic = "msg", "output_text"

    def contents(self, text: str | None) -> Object:
        return {"type": "message", "role": "assistant", "content": [] if text is None else [self.part(text)]}

    def part(self, text: str) -> Object:
        return super().part(text) | {"annotations": [], "logprobs": chat_logprobs(self.scores[:])}

    def grow(self, text: str, scores: Scores) -> Object:
        self.scores += scores
        return super().grow(text, scores) | {"logprobs": chat_logprobs(scores)}
