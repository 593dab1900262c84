"""The classes with which `formats.py` describes how a model writes tool calls and reasoning.

One description drives the parser, the writer and the grammar. Its strings are what the model writes, with their white
space. The parser is more lenient: for `"<tool_call>\\n"` it accepts `<tool_call>` with any white space around it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

ARGUMENT_KEYS = ("arguments", "parameters")
"""A parser accepts either key for a call's arguments."""


class Slot(Enum):
    """A word that differs from call to call."""

    NAME = auto()
    INDEX = auto()
    """The call's number. A parser skips it."""
    ID = auto()
    """Nine letters or digits. A parser skips them."""


@dataclass(frozen=True)
class Maybe:
    """Markup that models do not always write. A parser accepts `written`, one of `others`, or nothing."""

    written: str
    others: tuple[str, ...] = ()


Part = str | Slot | Maybe


def spellings(part: Part) -> tuple[str, ...]:
    """The fixed strings that can stand for a part."""
    if isinstance(part, Maybe):
        return tuple(filter(None, (part.written, *part.others)))
    return (part,) if isinstance(part, str) else ()


@dataclass(frozen=True)
class JsonCalls:
    """The name is in the JSON too: `{"name": "add", "arguments": {"a": 1}}`."""

    name_key: str | None = "name"
    """None if the name is the key of the arguments: `{"add": {"a": 1}}`."""
    arguments_key: str = "arguments"
    index_key: str | None = None
    in_array: bool = False
    """Whether a turn's calls are written as one array. A parser reads them either way."""
    unmarked: bool = False
    """No marker announces a call, so the JSON may as well be part of the answer."""

    def allows(self, key: str) -> bool:
        """Without a marker, a key that no call has shows that the object is part of the answer."""
        return not self.unmarked or key in ("name", "type", "id", *ARGUMENT_KEYS)


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are one JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is `key_begin KEY key_end value_begin VALUE value_end`. Strings have no quotes and no escapes."""

    key_begin: str
    key_end: str
    value_end: str
    value_begin: str = ""
    string_begin: str = ""
    """Replaces `value_begin` before a string. Without it, only the tool's schema tells `7` from `"7"`."""
    padding: str = ""
    """Stands once on each side of a value, and is no part of it."""
    unclosed_ends: tuple[str, ...] = ()
    """These end a value whose `value_end` the model has left out."""


@dataclass(frozen=True)
class LiteralArguments:
    """The arguments are `KEY assign VALUE`, with commas between them and `close` after them, as in Python."""

    assign: str
    comma: str
    close: str
    quotes: tuple[str, ...]
    """The ways to quote a string. The last is written."""
    is_python: bool
    """Python has backslash escapes, `True` and `None`, and quotes the keys of nested objects."""


CallBody = JsonCalls | JsonArguments | TaggedArguments | LiteralArguments


@dataclass(frozen=True)
class CallSyntax:
    """A turn's calls are `begin call (separator call)* end`, and each call is `head body tail`.

    A parser does not insist on `tail` and `end`, because they are often EOS tokens, which never reach it. Nor does it
    insist on `begin`, if `head` starts with a marker of its own.
    """

    head: tuple[Part, ...]
    body: CallBody
    tail: tuple[str | Maybe, ...] = ()
    begin: tuple[str, ...] = ()
    separator: str = ""
    end: tuple[str, ...] = ()

    @cached_property
    def head_is_marked(self) -> bool:
        return bool(self.head) and isinstance(self.head[0], str)

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The strings with which a call can start."""
        firsts = (*self.begin[:1], *self.head[:1])
        return tuple(part.strip() for part in firsts if isinstance(part, str)) or ("{", "[")

    @cached_property
    def closers(self) -> tuple[str, ...]:
        return tuple(marker.strip() for part in self.tail for marker in spellings(part))

    def markers(self) -> Iterator[str]:
        """Every fixed string that a parser looks for."""
        for part in (*self.begin, *self.head, *self.tail, self.separator, *self.end):
            yield from spellings(part)
        if isinstance(body := self.body, TaggedArguments):
            yield from (body.key_begin, body.key_end, body.value_begin, body.string_begin, body.value_end)
        elif isinstance(body, LiteralArguments):
            yield from body.quotes


@dataclass(frozen=True)
class ToolFormat:
    syntaxes: tuple[CallSyntax, ...]
    """A parser reads all of them. The first is written, unless the chat template writes another."""
    call_id: str = "call_{random:.24}"
    """The ids that the gateway gives calls, which come back in later prompts. It may also use `name` and `index`."""

    @cached_property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for syntax in self.syntaxes for marker in syntax.markers() if marker.strip())


@dataclass(frozen=True)
class ReasoningFormat:
    """An answer may start with `begin REASONING end`. The prompt may already have written `begin`."""

    begin: str
    end: str
    answer_markup: tuple[str, ...] = ()
    """Markers around the answer, which are dropped from it."""
    repeats: bool = False
    """Whether more reasoning may follow later in the answer."""
    ends_at_call: bool = False
    """Whether the model starts a tool call without writing `end` first."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.begin, self.end, *self.answer_markup)
