"""A schemathesis hook. Left alone, most requests would generate until the context is full."""

import schemathesis

LIMITS = {
    "/v1/completions": "max_tokens",
    "/v1/chat/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
    "/v1/messages": "max_tokens",
}
_MAX_TOKENS = 4


@schemathesis.hook
def before_call(context, case, kwargs):
    """The Messages API requires its limit, so nearly every request to it comes with one, and most are huge."""
    if (limit := LIMITS.get(case.path)) and isinstance(case.body, dict):
        given = case.body.get(limit)
        is_long = case.path == "/v1/messages" and isinstance(given, int | float) and _MAX_TOKENS < given < 2**31
        if given is None or is_long:
            case.body = case.body | {limit: _MAX_TOKENS}
