"""A schemathesis hook. Left alone, most requests would generate until the context is full."""

import schemathesis

LIMITS = {"/v1/completions": "max_tokens", "/v1/chat/completions": "max_tokens", "/v1/responses": "max_output_tokens"}


@schemathesis.hook
def before_call(context, case, kwargs):
    if (limit := LIMITS.get(case.path)) and isinstance(case.body, dict) and case.body.get(limit) is None:
        case.body = case.body | {limit: 4}
