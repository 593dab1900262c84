"""Decoding of the text files and request bodies that users provide."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell writes, and drop any byte order mark."""
    return data.decode(json.detect_encoding(data), errors)
