"""The Ray Serve deployment. Ray is an optional extra, so this is imported only when a command asks for replicas."""

import os
import sys

from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import API_KEY_VARIABLE


def read_api_keys() -> ApiKeys:
    """The keys of a gateway behind Serve's proxy. An empty secret is an error, so that it cannot open the API."""
    keys = ApiKeys.from_environment(os.environ)
    if not keys.names:
        warning = f"The OpenAI API is open to all who reach Serve's proxy; {API_KEY_VARIABLE} would guard it."
        print(warning, file=sys.stderr)
    return keys
