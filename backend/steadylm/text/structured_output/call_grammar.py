"""The grammar of tool calls in a model's own syntax. It is built from the same description as the parser."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.argument_grammar import ArgumentGrammar, Schema
from steadylm.text.structured_output.json_schema.prepare import prepare_schema
from steadylm.text.structured_output.lark import (
    ANY_TEXT,
    OPTIONAL_NEWLINE,
    LarkBuilder,
    literal,
    one_of,
    optional,
    repeated,
    sequence,
)
from steadylm.text.tool_parsers.formats import to_json
from steadylm.text.tool_parsers.syntax import (
    CallBody,
    CallSyntax,
    JsonCalls,
    LiteralArguments,
    Maybe,
    Part,
    Slot,
    TaggedArguments,
    ToolFormat,
    spellings,
)
from steadylm.text.tool_parsers.tool_choice import ToolDefinition, arguments_schema

_MARKUP = re.compile(r"[<=]|\[\w+\]")
"""Tells a marker such as `<tool_call>` or `[TOOL_CALLS]` from one that ordinary text also has, such as `[`."""
_SLOT_PATTERNS = {Slot.INDEX: "/[0-9]{1,4}/", Slot.ID: "/[A-Za-z0-9]{9}/"}


@dataclass(frozen=True)
class _Pattern:
    """A part that only the grammar has. The parser skips what it matches."""

    expression: str


_Part = Part | _Pattern
_INDENT = _Pattern(r"/ ?|\n {0,8}/")
_OPTIONAL_ID = _Pattern(optional(literal(', "id": "'), _SLOT_PATTERNS[Slot.ID], literal('"')))


@dataclass(frozen=True)
class _Layout:
    """A `CallSyntax` in which the JSON around the arguments is spelled out, so that the name is always in `head`."""

    begin: tuple[_Part, ...]
    head: tuple[_Part, ...]
    body: CallBody
    tail: tuple[_Part, ...]
    separator: tuple[_Part, ...]
    end: tuple[_Part, ...]

    @property
    def opening(self) -> tuple[_Part, ...]:
        """All that comes before the first call's arguments."""
        return (*self.begin, *self.head)


def _layouts(syntax: CallSyntax) -> Iterator[_Layout]:
    """After a marker, models also indent a call's JSON, add an id to it, or put it in an array.

    Without a marker, such freedom would turn an indented answer into a call.
    """
    body = syntax.body
    if not isinstance(body, JsonCalls):
        yield _Layout(syntax.begin, syntax.head, body, syntax.tail, (syntax.separator,), syntax.end)
        return
    indent, call_id = ((), ()) if body.unmarked else ((_INDENT,), (_OPTIONAL_ID,))
    comma: tuple[_Part, ...] = (", ",) if body.unmarked else (",", _INDENT)
    head: list[_Part] = ["{", *indent]
    if body.index_key:
        head += [to_json(body.index_key), ': "', Slot.INDEX, '"', *comma]
    if body.name_key is None:
        head += [Slot.NAME, ": "]
    else:
        head += [to_json(body.name_key), ": ", Slot.NAME, *comma, to_json(body.arguments_key), ": "]
    tail: tuple[_Part, ...] = (*call_id, *indent, "}")
    if not body.in_array:
        yield _Layout(syntax.begin, (*syntax.head, *head), body, (*tail, *syntax.tail), (syntax.separator,), syntax.end)
    if body.in_array or not body.unmarked:
        begin, end = (*syntax.begin, *syntax.head, "[", *indent), (*indent, "]", *syntax.tail, *syntax.end)
        yield _Layout(begin, tuple(head), body, tail, comma, end)


class CallGrammar:
    """A call must name one of `tools`. A strict tool's arguments must fit its schema, and another's be any object."""

    def __init__(
        self,
        lark: LarkBuilder,
        tool_format: ToolFormat,
        tools: Sequence[ToolDefinition],
        parallel: bool,
        reasoning_markers: Sequence[str],
    ) -> None:
        self._lark, self._parallel, self._reasoning_markers = lark, parallel, reasoning_markers
        self._layouts = [layout for syntax in tool_format.syntaxes for layout in _layouts(syntax)]
        any_object = prepare_schema({"type": "object"}, strict=True).enforced
        self._schemas = {tool.name: _strict_schema(tool) if tool.strict else any_object for tool in tools}
        self._argument_rules: dict[tuple[int, CallBody], str] = {}

    def calls(self) -> str:
        """Calls, with no text before or between them."""
        return self._lark.rule(one_of(map(self._calls, self._layouts)))

    def text_then_calls(self) -> str:
        """Any text up to the start of a call, and then the calls that the same markup holds."""
        layouts = list(self._layouts)
        # The parser also reads a call whose `begin` the model has left out.
        layouts += [
            replace(each, begin=(), end=()) for each in layouts if each.begin and self._is_trigger(each.head[0])
        ]
        return self._lark.rule(self.false_starts(), one_of(map(self._text_then_calls, layouts)))

    def false_starts(self) -> str:
        """Text that ends like the start of a call without a marker, such as `{"name": `, any number of times.

        The lexer ends a lexeme there whether or not a tool's name follows. So this must go before any other free text.
        """
        unmarked = [layout for layout in self._layouts if not self._split_at_trigger(layout.opening)]
        return repeated(one_of(map(self._text_before_name, unmarked))) if unmarked else ""

    def _calls(self, layout: _Layout) -> str:
        if split := self._split_at_trigger(layout.opening):
            before, trigger, after = split
            start = self._lark.lazy_terminal(self._parts((*before, trigger)).removeprefix(OPTIONAL_NEWLINE))
        else:  # a JSON answer can start in the same way, so these have to be the same lexemes as JSON's
            before, after = _split_at_name(layout.opening)
            start = self._parts(before)
        return sequence(start, self._call(layout, after), self._ending(layout, more_calls=self._parallel))

    def _text_then_calls(self, layout: _Layout) -> str:
        lark = self._lark
        if split := self._split_at_trigger(layout.opening):
            _, trigger, after = split
            first = sequence(lark.lazy_terminal(ANY_TEXT, literal(trigger.lstrip())), self._call(layout, after))
        else:  # only a tool's name shows that the text has become a call, so the name has to win over free text
            _, from_name = _split_at_name(layout.opening)
            first = sequence(self._text_before_name(layout), self._any_tool(layout, from_name, lark.lazy_terminal))
        # Where no `end` holds the calls together, the next one comes after more text.
        return sequence(first, self._ending(layout, more_calls=self._parallel and bool(layout.end)))

    def _text_before_name(self, layout: _Layout) -> str:
        """All tools share this terminal. With free text in a terminal for each, a mask would exceed its limits."""
        return self._lark.lazy_terminal(ANY_TEXT, self._parts(_split_at_name(layout.opening)[0]))

    def _is_trigger(self, part: _Part) -> bool:
        """Whether nothing but a call can follow the part. Harmony's `<|channel|>` also starts reasoning."""
        is_markup = isinstance(part, str) and _MARKUP.search(part)
        return bool(is_markup) and not any(str(part) in marker for marker in self._reasoning_markers)

    def _split_at_trigger(self, parts: Sequence[_Part]) -> tuple[Sequence[_Part], str, Sequence[_Part]] | None:
        """The parts before the first trigger, the trigger, and the parts after it. None if the name comes first."""
        for index, part in enumerate(parts[: parts.index(Slot.NAME)]):
            if isinstance(part, str) and self._is_trigger(part):
                trigger = part.rstrip()
                return parts[:index], trigger, (part.removeprefix(trigger), *parts[index + 1 :])
        return None

    def _call(self, layout: _Layout, head: Sequence[_Part]) -> str:
        """`head`, with the name of any tool, and that tool's arguments.

        All tools share the terminals before the name, or else each byte of them would cost a mask work for every tool.
        The lexer never backs up, which decides where those terminals end:

        - After each marker, because another layout may have the name there, as DeepSeek V3.1 has.
        - Before a `Maybe`, because the name may start like it, as `find` starts like Kimi's `functions.`.
        """
        name_start = head.index(Slot.NAME)
        while name_start and isinstance(head[name_start - 1], Maybe):
            name_start -= 1
        groups: list[list[_Part]] = [[]]
        for part in filter(None, head[:name_start]):
            groups[-1].append(part)
            if self._is_trigger(part):
                groups.append([])
        shared = [self._lark.terminal(self._parts(group)) for group in groups if group]
        return sequence(*shared, self._any_tool(layout, head[name_start:], self._lark.terminal))

    def _any_tool(self, layout: _Layout, head: Sequence[_Part], terminal: Callable[[str], str]) -> str:
        """For each tool, `head` as one terminal, and the arguments."""
        write_name = to_json if isinstance(layout.body, JsonCalls) else str
        return self._lark.rule(
            one_of(
                sequence(terminal(self._parts(head, write_name(name))), arguments)
                for name, arguments in self._arguments(layout.body)
            )
        )

    def _ending(self, layout: _Layout, more_calls: bool) -> str:
        """All that comes after the first call's arguments."""
        tail_parts, ends_output = self._before_eos(layout.tail)
        tail = self._lark.terminal(self._parts(tail_parts)) if tail_parts else ""
        if ends_output:
            return tail
        end_parts, _ = self._before_eos(layout.end)
        another = repeated(sequence(self._call(layout, (*layout.separator, *layout.head)), tail)) if more_calls else ""
        return sequence(tail, another, self._lark.terminal(self._parts(end_parts)) if end_parts else "")

    def _before_eos(self, parts: Sequence[_Part]) -> tuple[Sequence[_Part], bool]:
        """The parts up to any EOS token among them, and whether there is one."""
        for index, part in enumerate(parts):
            if isinstance(part, str) and (kept := self._lark.before_eos(part)) != part:
                return (*parts[:index], *filter(None, [kept])), True
        return parts, False

    def _parts(self, parts: Sequence[_Part], name: str = "") -> str:
        expressions = []
        for part in parts:
            if isinstance(part, Slot):
                expressions.append(literal(name) if part is Slot.NAME else _SLOT_PATTERNS[part])
            elif isinstance(part, _Pattern):
                expressions.append(part.expression)
            elif isinstance(part, Maybe):
                expressions.append(optional(one_of(map(literal, spellings(part)))))
            elif part:
                before = OPTIONAL_NEWLINE if part.startswith(("<", "\n")) and part != "\n" else ""
                expressions += [before, literal(part.strip("\n")), OPTIONAL_NEWLINE if part.endswith("\n") else ""]
        return sequence(*expressions)

    def _arguments(self, body: CallBody) -> Iterator[tuple[str, str]]:
        """Each tool's name, and the rule for its arguments."""
        for name, schema in self._schemas.items():
            if (key := (id(schema), body)) not in self._argument_rules:
                if isinstance(body, TaggedArguments):
                    expression = ArgumentGrammar(self._lark, schema).tagged(body)
                elif isinstance(body, LiteralArguments):
                    expression = ArgumentGrammar(self._lark, schema).literals(body)
                else:
                    expression = self._lark.json(schema)
                self._argument_rules[key] = self._lark.rule(expression)
            yield name, self._argument_rules[key]


def _split_at_name(parts: Sequence[_Part]) -> tuple[Sequence[_Part], Sequence[_Part]]:
    index = parts.index(Slot.NAME)
    return parts[:index], parts[index:]


def _strict_schema(tool: ToolDefinition) -> Schema:
    try:
        return prepare_schema(arguments_schema(tool.parameters), strict=True).enforced
    except ValueError as error:
        raise ValueError(f"in the parameters of {short_repr(tool.name)}, {error}") from None
