"""Rebuilds a conversation from the store: the chain behind `previous_response_id`, and the items that references name.

A part that is gone is an error. The model never gets a shorter conversation than the client meant.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import pydantic_core
from pydantic import TypeAdapter

from steadylm.gateway.errors import ApiError
from steadylm.gateway.json_io import MAX_BLOCKING_S, MAX_CONTAINERS, without_strings
from steadylm.gateway.middleware import max_body_bytes
from steadylm.gateway.responses.ids import item_id, locate_item
from steadylm.gateway.responses.input_items import InputItem, ItemReference, ReasoningItem
from steadylm.gateway.responses.store import MAX_IDLE_S, ResponseStore, StoredResponse
from steadylm.system.errors import short_repr

_BYTES_PER_VALUE = 64
"""About what Python needs for a parsed JSON value, beyond its text."""
_ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)
_WHY_GONE = (
    "A response is kept only with `store`, for its own API key, in the gateway process that made it, "
    f"and until it is deleted, evicted or unused for {MAX_IDLE_S // 3600} hours."
)


def response_not_found(response_id: str) -> ApiError:
    return ApiError(404, f"Response with id {short_repr(response_id)} not found. {_WHY_GONE}")


def encode_items(items: Sequence[object]) -> tuple[bytes, ...]:
    """Input items, or JSON objects of their form, as the store keeps them."""
    return tuple(pydantic_core.to_json(item, exclude_none=True) for item in items)


class History:
    """Reads stored items for one request. Together with the request's own body, they may be as large as a body.

    A request of a hundred bytes can name tens of thousands of items, so other requests get turns while they are read.
    """

    def __init__(
        self,
        store: ResponseStore,
        key: bytes,
        max_prompt_bytes: int,
        body_bytes: int,
        reserve_memory: Callable[[int], None],
        max_image_bytes: int = 0,
    ) -> None:
        """`reserve_memory` comes from `ResponseStore.accounting_for_copies`."""
        self._store, self._key, self._reserve_memory = store, key, reserve_memory
        self._max_bytes = max_body_bytes(max_prompt_bytes, max_image_bytes)
        self._num_bytes, self._num_containers = body_bytes, 0
        self._turn_began_at_s = time.monotonic()

    async def conversation(self, previous_id: str | None, items: Sequence[InputItem]) -> list[InputItem]:
        """The inputs and outputs of the chain that ends at `previous_id`, and then `items`, without references."""
        earlier: list[InputItem] = []
        for response in reversed(self._chain(previous_id)):
            earlier += await self._input(response)
            earlier += [await self._read(response, index) for index in range(len(response.output))]
        return [await self._resolved(item) for item in (*earlier, *items)]

    async def input_of(self, response: StoredResponse) -> list[InputItem]:
        """The whole conversation that a stored response answered."""
        return await self.conversation(response.previous_id, await self._input(response))

    def _chain(self, last_id: str | None) -> list[StoredResponse]:
        """The latest response comes first."""
        chain: list[StoredResponse] = []
        response_id = last_id
        while response_id:
            if (response := self._store.get(self._key, response_id)) is None:
                role = f" It is an earlier part of {short_repr(last_id)}." if chain else ""
                message = (
                    f"Previous response with id {short_repr(response_id)} not found.{role} {_WHY_GONE} "
                    "Send the whole conversation in `input` instead."
                )
                raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
            chain.append(response)
            response_id = response.previous_id
        return chain

    async def _input(self, response: StoredResponse) -> list[InputItem]:
        return [await self._read(response, len(response.output) + index) for index in range(len(response.input))]

    async def _resolved(self, item: InputItem) -> InputItem:
        if isinstance(item, ItemReference):
            if (found := await self._find(item.id)) is None:
                message = f"Item with id {short_repr(item.id)} not found. {_WHY_GONE} Send the item itself instead."
                raise ApiError(404, message, "input")
            return found
        if isinstance(item, ReasoningItem) and item.id and not item.text:  # some clients keep only the id
            found = await self._find(item.id)
            return found if isinstance(found, ReasoningItem) else item
        return item

    async def _find(self, identifier: str) -> InputItem | None:
        if (place := locate_item(identifier)) is None:
            return None
        response_id, index = place
        response = self._store.get(self._key, response_id)
        if response is None or index >= len(response.output) + len(response.input):
            return None
        item = await self._read(response, index)
        return item if item.id == identifier and not isinstance(item, ItemReference) else None

    async def _read(self, response: StoredResponse, index: int) -> InputItem:
        """`index` counts the output and then the input, as the ids of items do."""
        if time.monotonic() - self._turn_began_at_s > MAX_BLOCKING_S:
            await asyncio.sleep(0)
            self._turn_began_at_s = time.monotonic()
        num_outputs = len(response.output)
        data = response.output[index] if index < num_outputs else response.input[index - num_outputs]
        self._count(data)
        try:
            item = _ITEM.validate_python(pydantic_core.from_json(data))
        except ValueError:  # the model can nest a search's arguments deeper than the parser reads
            raise ApiError.invalid("input", f"refers to an item of {response.id} that is not valid as input") from None
        return item if item.id else item.model_copy(update={"id": item_id(item.id_prefix, response.id, index)})

    def _count(self, data: bytes) -> None:
        """This runs before an item is parsed, so many references to one large item cost no more than a body."""
        outside_strings = without_strings(data)
        num_containers = outside_strings.count(b"{") + outside_strings.count(b"[")
        self._num_bytes += len(data)
        self._num_containers += num_containers
        for count, limit, unit in (
            (self._num_bytes, self._max_bytes, "bytes"),
            (self._num_containers, MAX_CONTAINERS, "JSON objects and lists"),
        ):
            if count > limit:
                message = (
                    f"with its stored items, the conversation is over the limit of {limit} {unit}; begin a new one"
                )
                raise ApiError(413, message, "input", "request_too_large")
        self._reserve_memory(len(data) + _BYTES_PER_VALUE * (num_containers + outside_strings.count(b",")))
