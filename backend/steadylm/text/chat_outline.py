"""A chat's outline: the same structure, with a sentinel in place of each text.

A prompt cannot be searched for the messages themselves. A template may escape them, and a short one such as "1" is
found anywhere. A sentinel that is missing from the rendered outline shows exactly what the template has dropped.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from steadylm.text.chat_messages import IMAGE_MARK, Chat, Document, Message
from steadylm.text.template_probes import find_sentinels, probe_tool, sentinel

_MAX_TOOLS = 2


class Place(NamedTuple):
    """A part of a request, such as `messages[2].tool_calls[0]`."""

    field: str
    position: int | None = None
    call: int | None = None

    def __str__(self) -> str:
        position = "" if self.position is None else f"[{self.position}]"
        return self.field + position + ("" if self.call is None else f".tool_calls[{self.call}]")


class Outline:
    """Chats that differ only in their texts have equal outlines, so what a template does with one can be cached."""

    def __init__(self, chat: Chat, indices: Iterable[int]) -> None:
        """`indices` are the messages to include."""
        self.places: dict[str, Place] = {}
        """For each sentinel, the part of the request that it stands for."""
        self._image_sentinels: list[str] = []
        self._call_ids: dict[str, str] = {"": ""}
        self.chat = Chat(
            [self._message(chat.messages[index], index) for index in indices],
            [probe_tool(self._stand_in(Place("tools"))) for _ in chat.tools[:_MAX_TOOLS]],
            [self._document(document, index) for index, document in enumerate(chat.documents)],
        )

    def first_lost_sentinel(self, prompt: str) -> str:
        """Empty if the prompt has them all."""
        return min(self.places.keys() - find_sentinels(prompt), default="")

    def image_order(self, prompt: str) -> tuple[int, ...]:
        """The numbers of the chat's images, in their order in the prompt."""
        positions = list(map(prompt.find, self._image_sentinels))
        return tuple(sorted(range(len(positions)), key=positions.__getitem__))

    def _stand_in(self, place: Place) -> str:
        text = sentinel(len(self.places))
        self.places[text] = place
        return text

    def _message(self, message: Message, index: int) -> Message:
        outline = dict(message)
        if message.get("reasoning_content"):  # it gets no sentinel, because templates leave it out on purpose
            outline["reasoning_content"] = "Hm."
        if message["content"].strip():
            outline["content"] = self._content(message["content"], Place("messages", index))
        if "tool_call_id" in message:
            outline["tool_call_id"] = self._call_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            outline["tool_calls"] = [self._call(call, Place("messages", index, n)) for n, call in enumerate(calls)]
        return outline

    def _content(self, content: str, place: Place) -> str:
        """Each image has a sentinel before it, whether or not it has text there."""
        *before_images, last = content.split(IMAGE_MARK)
        sentinels = [self._stand_in(place) for _ in before_images]
        self._image_sentinels += sentinels
        return "".join(each + IMAGE_MARK for each in sentinels) + (self._stand_in(place) if last.strip() else "")

    def _call(self, call: dict[str, Any], place: Place) -> dict[str, Any]:
        if arguments := call["function"]["arguments"]:
            text = self._stand_in(place)
            arguments = {"key": text} if isinstance(arguments, dict) else text
        function = {"name": self._stand_in(place), "arguments": arguments}
        return {"id": self._call_id(call["id"]), "type": call["type"], "function": function}

    def _call_id(self, call_id: Any) -> str:
        return self._call_ids.setdefault(str(call_id), f"{len(self._call_ids):09}")

    def _document(self, document: Document, index: int) -> Document:
        """The key of a document's text differs between templates. So the longest string counts as the text."""
        if not document:
            return document
        lengths = {key: len(value) for key, value in document.items() if isinstance(value, str)}
        text_key = max(lengths, key=lengths.__getitem__, default="")
        return document | {text_key: self._stand_in(Place("documents", index))}
