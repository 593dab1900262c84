"""The commands that change a running model's adapters or weights, as JSON in the `update` input of `llm`."""

from typing import Annotated

import msgspec

from steadylm.protocol.errors import RequestError

DEFAULT_TIMEOUT_S, MAX_TIMEOUT_S = 120, 3600
MAX_PATH_LENGTH = 4096

_Path = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_PATH_LENGTH)]


class _Update(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="action"):
    pass


class LoadAdapter(_Update, frozen=True, tag="load_lora_adapter"):
    lora_name: str
    lora_path: _Path
    load_inplace: bool = False
    """Whether the adapter may replace one of the same name."""


class UnloadAdapter(_Update, frozen=True, tag="unload_lora_adapter"):
    lora_name: str


class UpdateWeights(_Update, frozen=True, tag="update_weights"):
    model_path: _Path
    weights_version: str | None = None
    """A name for the new weights. By default, it is the number of updates so far, with this one."""
    timeout_s: Annotated[float, msgspec.Meta(ge=0, le=MAX_TIMEOUT_S)] = DEFAULT_TIMEOUT_S
    """How long the requests on the old weights may take to finish. After that, the update is given up."""


Update = LoadAdapter | UnloadAdapter | UpdateWeights


def encode_update(update: Update) -> str:
    return msgspec.json.encode(update).decode()


def parse_update(text: str) -> Update:
    try:
        update: Update = msgspec.json.decode(text, type=Update)
    except msgspec.DecodeError as error:
        raise RequestError.invalid("update", f"must be a JSON object with an action and its fields: {error}") from None
    return update
