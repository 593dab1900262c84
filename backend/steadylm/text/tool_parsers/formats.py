"""The tool-call format of each model family, with a parser that reads it and a method that writes it."""

import json
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, JsonScanner, ScanStep, ToolCallStart

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class CallScanner(JsonScanner):
    """The base of all formats: content with tool calls in between, most of them written as JSON objects.

    A call is emitted once its name is known and its arguments have begun, or once it has ended without arguments. Until
    then its text is held, and becomes content if it turns out not to be a call.
    """

    _openers: tuple[str, ...] = ()
    """The markers with which a call may begin."""

    def __init__(self, names: Collection[str] | None) -> None:
        """`names` are the tools that may be called. None allows any name."""
        super().__init__()
        self._names = names
        self._has_arguments = False  # of the latest call

    @abstractmethod
    def _read_calls(self) -> ScanStep[bool]:
        """Take an opener and what follows it. Return True if that ended with a call."""

    def _read(self) -> ScanStep[None]:
        while True:
            yield from self._skip_space()
            if (yield from self._lookahead(*self._openers)) and (yield from self._read_calls()):
                yield from self._skip_space()  # emitted only if content follows
            else:
                self._emit_content()
                yield from self._take_until(self._openers, self._emit_content)
            if not (yield from self._peek()):
                return

    def _read_json_calls(self, marked: bool = True) -> ScanStep[bool]:
        """Take call objects, in an array or not. Unless they are `marked` as calls, they may be any other JSON."""
        in_array, called = bool((yield from self._accept("["))), False
        while (yield from self._accept("{")):
            yield from self._skip_space()
            if not (yield from self._lookahead('"')):
                return False
            if called := (yield from self._read_json_call(marked)):
                yield from self._drop_markup("}", ",", ";")  # models often write one brace too many
            else:
                self._emit_content()
                yield from self._take_brackets(self._emit_content, depth=2 if in_array and not marked else 1)
                if not marked:
                    return False
                yield from self._accept(",")
        if called and in_array:
            yield from self._drop_markup("]")
        return called

    def _read_json_call(self, marked: bool) -> ScanStep[bool]:
        """Take an object after its opening brace. If it is not a call, stop as soon as that is clear."""
        name = arguments = None
        while name is None or arguments is None:
            key = yield from self._read_key()
            if key is None and name is not None and (yield from self._lookahead("}")):
                arguments = ""
            elif key is None or not (marked or key in _CALL_KEYS):
                return False
            elif key in _ARGUMENT_KEYS and name is not None:
                break
            elif key in _ARGUMENT_KEYS:
                arguments = yield from self._read_value()
            elif key != "name":
                yield from self._take_value()
            elif not self._is_known(name := (yield from self._read_value())):
                return False
        yield from self._call(name, arguments)
        while (yield from self._read_key()) is not None:
            yield from self._take_value()
            self._release()
        yield from self._drop_markup("}")
        return True

    def _read_key(self) -> ScanStep[str | None]:
        """Take an object's next key and its colon. Return None if no value follows."""
        yield from self._accept(",")
        yield from self._skip_space()
        if not (yield from self._lookahead('"')):
            return None
        key = yield from self._read_value()
        if not (yield from self._accept(":")):
            return None
        yield from self._skip_space()
        return key if (yield from self._peek()) else None

    def _read_named_call(self, name: str, ended: bool) -> ScanStep[bool]:
        """Take the arguments of a call whose name has been read. A call that has `ended` has no arguments."""
        if not (ended or (yield from self._lookahead("{", '"'))):
            return False
        if self._is_known(name):
            yield from self._call(name, "" if ended else None)
        elif not ended:
            yield from self._take_value(self._emit_content)
        return self._is_known(name)

    def _call(self, name: str, arguments: str | None = None) -> ScanStep[None]:
        """Emit a call. If `arguments` is None, they come next in the text and are streamed."""
        self._events.append(ToolCallStart(name))
        self._has_arguments = False
        if arguments is None:
            yield from self._take_value(self._add_arguments)
        else:
            self._add_arguments(arguments)
        if not self._has_arguments:
            self._add_arguments("{}")
        self._release()

    def _add_arguments(self, piece: str) -> None:
        self._events.append(ArgumentsDelta(piece))
        self._has_arguments |= bool(piece)

    def _is_known(self, name: str) -> bool:
        return bool(name) and (self._names is None or name in self._names)

    def _drop_markup(self, *markers: str) -> ScanStep[None]:
        """Take and discard each of the markers that is present, in this order."""
        for marker in markers:
            if (yield from self._accept(marker)):
                self._release()

    def _emit_content(self, _latest_piece: str = "") -> None:
        """Emit all held text as content. The argument lets this serve as a sink."""
        self._events.append(ContentDelta(self._release()))


_NAME = re.compile(r'[^\s<\[{"`]+')


class ToolCall(NamedTuple):
    name: str
    arguments: Any

    def as_json(self, arguments_key: str = "arguments") -> str:
        return to_json({"name": self.name, arguments_key: self.arguments})


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class ToolParser(CallScanner):
    MARKUP: tuple[str, ...]
    """The markers that must stay in the text even if the model has them as special tokens."""

    @classmethod
    @abstractmethod
    def write(cls, calls: Sequence[ToolCall]) -> str:
        """The calls as the model would write them."""


class HermesToolParser(ToolParser):
    """Each call is a JSON object between tags. Qwen's models write this too."""

    BEGIN, END = "<tool_call>", "</tool_call>"
    _openers, _markers = (BEGIN,), (BEGIN, END)
    MARKUP = _markers

    @classmethod
    def write(cls, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{cls.BEGIN}\n{call.as_json()}\n{cls.END}" for call in calls)

    def _read_calls(self) -> ScanStep[bool]:
        yield from self._accept(self.BEGIN)
        if called := (yield from self._read_json_calls()):
            yield from self._drop_markup(self.END)
        return called


class Llama3ToolParser(ToolParser):
    """Each call is a JSON object. A tag may come first, but often nothing does."""

    TAG = "<|python_tag|>"
    _openers, _markers = (TAG, "{", "["), (TAG,)
    MARKUP = _markers

    @classmethod
    def write(cls, calls: Sequence[ToolCall]) -> str:
        return "\n".join(call.as_json("parameters") for call in calls)

    def _read_calls(self) -> ScanStep[bool]:
        marked = bool((yield from self._accept(self.TAG)))
        return (yield from self._read_json_calls(marked))


class MistralToolParser(ToolParser):
    """After the marker comes a JSON array of calls or, from newer models, `name[CALL_ID]id[ARGS]{...}` for each."""

    BEGIN, ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
    _openers = _markers = (BEGIN,)
    MARKUP = (BEGIN, ID, ARGUMENTS)

    @classmethod
    def write(cls, calls: Sequence[ToolCall]) -> str:
        return f"{cls.BEGIN}[{', '.join(call.as_json() for call in calls)}]"

    def _read_calls(self) -> ScanStep[bool]:
        yield from self._accept(self.BEGIN)
        if not (name := (yield from self._take_word(_NAME))):
            return not (yield from self._lookahead(self.BEGIN)) and (yield from self._read_json_calls())
        if (yield from self._accept(self.ID)):
            yield from self._take_word(_NAME)
        yield from self._accept(self.ARGUMENTS)
        yield from self._skip_space()
        ended = not (yield from self._peek()) or bool((yield from self._lookahead(self.BEGIN)))
        return (yield from self._read_named_call(name, ended))


def _deepseek_marker(words: str) -> str:
    bar, gap = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', gap)}{bar}>"


class DeepSeekToolParser(ToolParser):
    """V3 and R1 write `function`, the separator, the name and fenced JSON; V3.1 the name, the separator and JSON."""

    BEGIN_ALL, END_ALL = _deepseek_marker("tool calls begin"), _deepseek_marker("tool calls end")
    BEGIN, END = _deepseek_marker("tool call begin"), _deepseek_marker("tool call end")
    SEPARATOR, FENCE = _deepseek_marker("tool sep"), "```"
    _openers, _markers = (BEGIN_ALL, BEGIN), (BEGIN_ALL, BEGIN, FENCE, END, END_ALL)
    MARKUP = (*_markers, SEPARATOR)

    @classmethod
    def write(cls, calls: Sequence[ToolCall]) -> str:
        written = (
            f"{cls.BEGIN}function{cls.SEPARATOR}{name}\n{cls.FENCE}json\n{to_json(arguments)}\n{cls.FENCE}{cls.END}"
            for name, arguments in calls
        )
        return cls.BEGIN_ALL + "\n".join(written) + cls.END_ALL

    def _read_calls(self) -> ScanStep[bool]:
        yield from self._accept(self.BEGIN_ALL)
        if not (yield from self._accept(self.BEGIN)):
            return False
        name = yield from self._take_word(_NAME)
        if (yield from self._accept(self.SEPARATOR)) and name == "function":
            name = (yield from self._take_word(_NAME)) or name
        yield from self._accept(f"{self.FENCE}json", self.FENCE)
        yield from self._skip_space()
        ended = bool((yield from self._lookahead(self.FENCE, self.END)))
        if called := (yield from self._read_named_call(name, ended)):
            yield from self._drop_markup(self.FENCE, self.END, self.END_ALL)
        return called


TOOL_PARSERS: Mapping[str, type[ToolParser]] = {
    "hermes": HermesToolParser,
    "llama3": Llama3ToolParser,
    "mistral": MistralToolParser,
    "deepseek": DeepSeekToolParser,
}


def detect_tool_format(chat_template: str) -> str:
    """A model with no format of its own gets `hermes`."""
    if HermesToolParser.BEGIN in chat_template:  # checked first, because fine-tunes keep their base model's markers too
        return "hermes"
    if DeepSeekToolParser.BEGIN in chat_template:
        return "deepseek"
    if MistralToolParser.BEGIN in chat_template:
        return "mistral"
    if Llama3ToolParser.TAG in chat_template or ("<|start_header_id|>" in chat_template and "ipython" in chat_template):
        return "llama3"
    return "hermes"
