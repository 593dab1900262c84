"""Makes outputs by random walks over a grammar's masks, and judges them with a second validator."""

import decimal
import json
import random
import re
from collections.abc import Sequence
from typing import Any

import jsonschema
import referencing

from steadylm.text.structured_output.matcher import GrammarMatcher

_MAX_TOKENS = 1000
_TOKENS_UNTIL_HURRY = 150
_MAX_EXPONENT = 500
_PROPERTY_NAME = re.compile(r'"([^"\\]{1,40})": [{\[tf]')
_FORMATS = jsonschema.FormatChecker(("date", "email", "ipv4", "ipv6", "uuid"))  # the others need more packages


class Walker:
    """Left to chance, a string would hardly ever end, and a key would never be one that the schema lists.

    So a walk tries the schema's own names as keys, and closes what is open ever more often.
    """

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._token_of = {spelled[0]: token for token, spelled in enumerate(token_bytes) if len(spelled) == 1}
        self._printable = [self._token_of[byte] for byte in range(32, 127)]
        self._closing = [self._token_of[byte] for byte in b'"}],']

    def walk(self, matcher: GrammarMatcher, schema: Any, rng: random.Random) -> str | None:
        """Return None if the output does not finish. The matcher then has an `error` if a limit was the cause."""
        names, output, wanted = _PROPERTY_NAME.findall(json.dumps(schema)), b"", b""
        for step in range(_MAX_TOKENS):
            allowed, may_end = matcher.allowed_tokens()
            if may_end and (rng.random() < 0.3 or not allowed.any()):
                return output.decode()
            if not allowed.any():
                break
            closing = [token for token in self._closing if allowed[token]]
            if wanted and allowed[self._token_of[wanted[0]]]:
                token, wanted = self._token_of[wanted[0]], wanted[1:]
            elif closing and rng.random() < 0.15 + 0.75 * min(1, step / _TOKENS_UNTIL_HURRY):
                token, wanted = closing[0] if step > _TOKENS_UNTIL_HURRY else rng.choice(closing), b""
            else:
                short = [token for token in self._printable if allowed[token]] if rng.random() < 0.7 else []
                token, wanted = int(rng.choice(short or allowed.nonzero()[0])), b""
            matcher.consume([token])
            output += self._token_bytes[token]
            if names and output.endswith((b'{"', b', "')) and rng.random() < 0.8:
                wanted = f'{rng.choice(names)}"'.encode()
        return None


def is_valid(schema: Any, output: str) -> bool:
    """The verdict of the `jsonschema` package, on the schema as the client wrote it. It fetches nothing."""
    exact_schema, value = (json.loads(text, parse_float=_exact) for text in (json.dumps(schema), output))
    dialect = jsonschema.validators.validator_for(exact_schema, default=jsonschema.Draft202012Validator)
    with decimal.localcontext(prec=_MAX_TOKENS + 2 * _MAX_EXPONENT):
        return bool(dialect(exact_schema, registry=referencing.Registry(), format_checker=_FORMATS).is_valid(value))


def _exact(text: str) -> int | decimal.Decimal:
    """A walk can write 1e98765432. Cutting such an exponent changes no comparison, and no divisibility."""
    digits, _, exponent = text.lower().partition("e")
    number = decimal.Decimal(f"{digits}e{max(-_MAX_EXPONENT, min(int(exponent or 0), _MAX_EXPONENT))}")
    return int(number) if number == number.to_integral_value() else number
