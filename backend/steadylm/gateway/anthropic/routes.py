"""The routes of the Messages API. A route's docstring is its description in /openapi.json."""

from steadylm.gateway.handler import create_router

router = create_router("Anthropic")
