"""An item's id holds its response's id and its place there, so the store needs no index of items.

A response's items are numbered from 0: first its output, then its request's input.
"""

import re
import uuid

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9a-f]{4,8})")


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


def locate_item(identifier: str) -> tuple[str, int] | None:
    """The response id and the index that `item_id` was given, or None for an id of another form."""
    match = _ITEM_ID.fullmatch(identifier)
    return (f"resp_{match[1]}", int(match[2], 16)) if match else None
