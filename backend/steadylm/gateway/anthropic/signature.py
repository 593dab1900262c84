"""A thinking block's `signature`. It proves nothing, and is neither secret nor checked.

Clients send a thinking block back only if it has a signature. If the request asks to omit the thoughts from the block,
the signature carries them instead, so that the model sees them again in its next turn.
"""

import base64

_PREFIX = "steadylm"


def write_signature(omitted_thoughts: str = "") -> str:
    return _PREFIX + base64.b64encode(omitted_thoughts.encode()).decode()


def read_signature(signature: str) -> str:
    """Return the omitted thoughts. Raise ValueError if this server did not write the signature."""
    if not signature.startswith(_PREFIX):
        raise ValueError("a foreign signature")
    return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
