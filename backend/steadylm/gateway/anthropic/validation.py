"""Makes the parts of a request refuse, by name, what the server does not know."""

from typing import Any

from pydantic import BeforeValidator, model_validator

from steadylm.gateway.request_body import RequestPart
from steadylm.system.errors import did_you_mean, short_repr


class ClosedPart(RequestPart):
    """An object that only clients write. An unknown key may ask for something, so it is refused."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_field(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in known and value is not None:
                raise ValueError(f"has the unknown field {short_repr(key)}{did_you_mean(key[:60], known)}")
        return given


def one_of(*tags: str, key: str = "type") -> BeforeValidator:
    """Goes with a union's `Discriminator`, whose own error does not read like the server's."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(tag := given.get(key), str):
            raise ValueError(f"must be an object whose {key} is {' or '.join(tags)}")
        if tag not in tags:
            raise ValueError(f"has the {key} {short_repr(tag)}, which is not supported here; use {' or '.join(tags)}")
        return given

    return BeforeValidator(check)
