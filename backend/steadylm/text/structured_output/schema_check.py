"""Validates a finished output against the whole of its JSON schema."""

import json
from typing import Any

import jsonschema_rs

from steadylm.system.errors import short_repr


def find_mismatch(schema: Any, text: str) -> str | None:
    """Describe the first place where the JSON `text` does not match `schema`, or return None if it matches."""
    try:
        jsonschema_rs.validator_for(schema, retriever=_refuse_to_fetch).validate(json.loads(text))
    except ValueError as error:
        return short_repr(str(error).splitlines()[0], 200)
    return None


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError("the server fetches no schemas")
