"""How each family of models writes its calls: reading that, and writing it."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from steadylm.text.tools.calls import CallScanner
from steadylm.text.tools.scanner import Waiting

_NAME = re.compile(r'[^\s<\[{"`]+')


class Call(NamedTuple):
    name: str
    arguments: Any

    def as_json(self, arguments_key: str = "arguments") -> str:
        return to_json({"name": self.name, arguments_key: self.arguments})


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Format(CallScanner):
    MARKUP: tuple[str, ...]
    """What the parser must see, even if a model has it as special tokens."""

    @classmethod
    @abstractmethod
    def write(cls, calls: Sequence[Call]) -> str:
        """The calls as the model would write them."""


class Hermes(Format):
    """Each call is a JSON object between tags. Qwen's models write this too."""

    BEGIN, END = "<tool_call>", "</tool_call>"
    _openers, _markers = (BEGIN,), (BEGIN, END)
    MARKUP = _markers

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(f"{cls.BEGIN}\n{call.as_json()}\n{cls.END}" for call in calls)

    def _calls(self) -> Waiting[bool]:
        yield from self._accept(self.BEGIN)
        if called := (yield from self._json_calls()):
            yield from self._drop(self.END)
        return called


class Llama3(Format):
    """Each call is a JSON object. A tag may come first, but often nothing does."""

    TAG = "<|python_tag|>"
    _openers, _markers = (TAG, "{", "["), (TAG,)
    MARKUP = _markers

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(call.as_json("parameters") for call in calls)

    def _calls(self) -> Waiting[bool]:
        marked = bool((yield from self._accept(self.TAG)))
        return (yield from self._json_calls(marked))


class Mistral(Format):
    """After the marker comes a JSON array of calls or, from newer models, `name[CALL_ID]id[ARGS]{...}` for each."""

    BEGIN, ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
    _openers = _markers = (BEGIN,)
    MARKUP = (BEGIN, ID, ARGUMENTS)

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return f"{cls.BEGIN}[{', '.join(call.as_json() for call in calls)}]"

    def _calls(self) -> Waiting[bool]:
        yield from self._accept(self.BEGIN)
        if not (name := (yield from self._word(_NAME))):
            return not (yield from self._sees(self.BEGIN)) and (yield from self._json_calls())
        if (yield from self._accept(self.ID)):
            yield from self._word(_NAME)
        yield from self._accept(self.ARGUMENTS)
        yield from self._space()
        ended = not (yield from self._peek()) or bool((yield from self._sees(self.BEGIN)))
        return (yield from self._named_call(name, ended))


def _deepseek_marker(words: str) -> str:
    bar, gap = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', gap)}{bar}>"


class DeepSeek(Format):
    """V3 and R1 write `function`, the separator, the name and fenced JSON; V3.1 the name, the separator and JSON."""

    BEGIN_ALL, END_ALL = _deepseek_marker("tool calls begin"), _deepseek_marker("tool calls end")
    BEGIN, END = _deepseek_marker("tool call begin"), _deepseek_marker("tool call end")
    SEPARATOR, FENCE = _deepseek_marker("tool sep"), "```"
    _openers, _markers = (BEGIN_ALL, BEGIN), (BEGIN_ALL, BEGIN, FENCE, END, END_ALL)
    MARKUP = (*_markers, SEPARATOR)

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        written = (
            f"{cls.BEGIN}function{cls.SEPARATOR}{name}\n{cls.FENCE}json\n{to_json(arguments)}\n{cls.FENCE}{cls.END}"
            for name, arguments in calls
        )
        return cls.BEGIN_ALL + "\n".join(written) + cls.END_ALL

    def _calls(self) -> Waiting[bool]:
        yield from self._accept(self.BEGIN_ALL)
        if not (yield from self._accept(self.BEGIN)):
            return False
        name = yield from self._word(_NAME)
        if (yield from self._accept(self.SEPARATOR)) and name == "function":
            name = (yield from self._word(_NAME)) or name
        yield from self._accept(f"{self.FENCE}json", self.FENCE)
        yield from self._space()
        ended = bool((yield from self._sees(self.FENCE, self.END)))
        if called := (yield from self._named_call(name, ended)):
            yield from self._drop(self.FENCE, self.END, self.END_ALL)
        return called


FORMATS: Mapping[str, type[Format]] = {"hermes": Hermes, "llama3": Llama3, "mistral": Mistral, "deepseek": DeepSeek}
