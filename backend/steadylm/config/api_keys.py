"""The gateway's API keys, and the flags, variables and file that they come from. No message here quotes a key."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steadylm.config.settings import API_KEY_VARIABLE
from steadylm.system.errors import SetupError
from steadylm.system.text import decode_text

NAMED_KEYS_VARIABLE = "STEADYLM_NAMED_API_KEYS"
KEYS_FILE_VARIABLE = "STEADYLM_API_KEYS_FILE"
ADMIN_KEY_VARIABLE = "STEADYLM_ADMIN_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
DEFAULT_NAME, ADMIN_NAME = "default", "admin"
"""The names of the keys given by `--api-key` and `--admin-key`."""

_MAX_FILE_BYTES = 2**22
_COMMENT = re.compile(r"(^|\s)#.*")
_ENTRY = re.compile(r"""(?P<name>[\w.@+-]{1,64})\s*=\s*(?P<quote>["']?)(?P<key>(?!=)((?!["'])[!-~])+)(?P=quote)""")


@dataclass(frozen=True)
class ApiKeys:
    names: Mapping[str, str] = field(default_factory=dict, repr=False)
    """From each key to its name. A name may have several keys, so that one can replace another."""
    admin_key: str | None = field(default=None, repr=False)

    @classmethod
    def collect(cls, api_key: str | None, named: Sequence[str], file: Path | None, admin_key: str | None) -> "ApiKeys":
        """Each text in `named` has the syntax of the file: NAME=KEY, separated by line breaks or commas."""
        names = {api_key: DEFAULT_NAME} if api_key else {}
        sources = [(f"--named-api-key or {NAMED_KEYS_VARIABLE}", text) for text in named]
        if file:
            sources.append((f"the keys file {file}", _read(file)))
        for source, text in sources:
            entries = list(_parse(text, source))
            if not entries:  # an empty secret must not open the API
                raise SetupError(f"There is no key in {source}; write NAME=KEY.")
            for name, key in entries:
                if names.setdefault(key, name) != name:
                    raise SetupError(f"{names[key]} and {name} have the same API key; give each its own.")
        if admin_key in names:
            raise SetupError(f"The admin key is also the API key of {names[admin_key]}; give it a value of its own.")
        return cls(names, admin_key)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "ApiKeys":
        api_key, named, file, admin_key = (
            nonempty(environment.get(variable), variable)
            for variable in (API_KEY_VARIABLE, NAMED_KEYS_VARIABLE, KEYS_FILE_VARIABLE, ADMIN_KEY_VARIABLE)
        )
        keys = cls.collect(api_key, [named] if named else [], Path(file) if file else None, admin_key)
        return keys.with_vllm_key(environment)

    def with_vllm_key(self, environment: Mapping[str, str]) -> "ApiKeys":
        """vLLM's variable stands in for `--api-key`, so that a deployment that moves over does not start open."""
        key = environment.get(VLLM_KEY_VARIABLE, "").strip()
        if not self.names:
            nonempty(environment.get(VLLM_KEY_VARIABLE), VLLM_KEY_VARIABLE)
        if not key or key in self.names or DEFAULT_NAME in self.names.values():
            return self
        if key == self.admin_key:
            raise SetupError(f"The admin key is also {VLLM_KEY_VARIABLE}; give it a value of its own.")
        return ApiKeys({**self.names, key: DEFAULT_NAME}, self.admin_key)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ApiKeys":
        return cls(**json.loads(text))


NO_KEYS = ApiKeys()


def nonempty(value: str | None, source: str) -> str | None:
    """A key from a secret's file often ends in a newline, and one from an unset shell variable is empty."""
    if value is not None and not value.strip():
        raise SetupError(f"{source} is empty; give a key, or leave it out to serve without one.")
    return value and value.strip()


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise SetupError(f"The keys file {file} is over the limit of {_MAX_FILE_BYTES} bytes.")
        return decode_text(data, errors="replace")  # a comment may be in any encoding
    except OSError as error:
        raise SetupError(f"The keys file {file} cannot be read ({error.strerror}).") from None


def _parse(text: str, source: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.splitlines(), 1):
        # Files that were joined with `cat` have byte order marks inside.
        for entry in _COMMENT.sub("", line.removeprefix("\ufeff")).split(","):
            if match := _ENTRY.fullmatch(entry.strip()):
                yield match["name"], match["key"]
            elif entry.strip():
                raise SetupError(
                    f"Line {number} of {source} is not NAME=KEY. A name has up to 64 letters, digits and _.@+-, and"
                    " a key is ASCII without spaces, commas or quotes."
                )
