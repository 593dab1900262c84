"""The Ray Serve deployment. Ray is an optional extra, so this is imported only when a command asks for replicas."""

import os
import sys

from steadylm.system.errors import SetupError


def read_api_key(variable: str) -> str | None:
    """The key of a gateway behind Serve's proxy. An empty secret is an error, so that it cannot open the API."""
    if (key := os.environ.get(variable)) is None:
        print(f"The OpenAI API is open to all who reach Serve's proxy; {variable} would guard it.", file=sys.stderr)
        return None
    if not key.strip():
        raise SetupError(f"{variable} is empty; give a key, or unset it to serve without one.")
    return key.strip()
