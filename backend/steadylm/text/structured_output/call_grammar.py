"""The grammar of tool calls in a model's own syntax. It is built from the same description as the parser."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.argument_grammar import OPTIONAL_NEWLINE, ArgumentGrammar, Schema
from steadylm.text.structured_output.json_schema.prepare import prepare_schema
from steadylm.text.structured_output.lark import ANY_TEXT, LarkBuilder, literal, one_of, optional, repeated, sequence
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
class _Layout:
    """A `CallSyntax` in which the JSON around the arguments is spelled out, so that the name is always in `head`."""

    begin: tuple[Part, ...]
    head: tuple[Part, ...]
    body: CallBody
    tail: tuple[Part, ...]
    separator: str
    end: tuple[Part, ...]

    @classmethod
    def of(cls, syntax: CallSyntax) -> "_Layout":
        body = syntax.body
        if not isinstance(body, JsonCalls):
            return cls(syntax.begin, syntax.head, body, syntax.tail, syntax.separator, syntax.end)
        head: list[Part] = ["{"]
        if body.index_key:
            head += [to_json(body.index_key), ': "', Slot.INDEX, '", ']
        if body.name_key is None:
            head += [Slot.NAME, ": "]
        else:
            head += [to_json(body.name_key), ": ", Slot.NAME, f", {to_json(body.arguments_key)}: "]
        if body.in_array:
            begin, end = (*syntax.begin, *syntax.head, "["), ("]", *syntax.tail, *syntax.end)
            return cls(begin, tuple(head), body, ("}",), ", ", end)
        return cls(syntax.begin, (*syntax.head, *head), body, ("}", *syntax.tail), syntax.separator, syntax.end)

    @property
    def opening(self) -> tuple[Part, ...]:
        """All that comes before the first call's arguments."""
        return (*self.begin, *self.head)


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
        self._layouts = [_Layout.of(syntax) for syntax in tool_format.syntaxes]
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
        return self._lark.rule(one_of(map(self._text_then_calls, layouts)))

    def _calls(self, layout: _Layout) -> str:
        if split := self._split_at_trigger(layout.opening):
            before, trigger, after = split
            start = self._lark.lazy_terminal(self._parts((*before, trigger)).removeprefix(OPTIONAL_NEWLINE))
        else:  # a JSON answer can start in the same way, so these have to be the same lexemes as JSON's
            name_at = layout.opening.index(Slot.NAME)
            start, after = self._parts(layout.opening[:name_at]), layout.opening[name_at:]
        return sequence(start, self._call(layout, after), self._ending(layout, more_calls=self._parallel))

    def _text_then_calls(self, layout: _Layout) -> str:
        lark = self._lark
        if split := self._split_at_trigger(layout.opening):
            _, trigger, after = split
            first = sequence(lark.lazy_terminal(ANY_TEXT, literal(trigger.lstrip())), self._call(layout, after))
        else:  # only a tool's name shows that the text has become a call
            first = one_of(
                sequence(lark.lazy_terminal(ANY_TEXT, self._head(layout, layout.opening, name)), arguments)
                for name, arguments in self._arguments(layout.body)
            )
        # Where no `end` holds the calls together, the next one comes after more text.
        return sequence(first, self._ending(layout, more_calls=self._parallel and bool(layout.end)))

    def _is_trigger(self, part: Part) -> bool:
        """Whether nothing but a call can follow the part. Harmony's `<|channel|>` also starts reasoning."""
        is_markup = isinstance(part, str) and _MARKUP.search(part)
        return bool(is_markup) and not any(str(part) in marker for marker in self._reasoning_markers)

    def _split_at_trigger(self, parts: Sequence[Part]) -> tuple[Sequence[Part], str, Sequence[Part]] | None:
        for index, part in enumerate(parts[: parts.index(Slot.NAME)]):
            if isinstance(part, str) and self._is_trigger(part):
                trigger = part.rstrip()
                return parts[:index], trigger, (part.removeprefix(trigger), *parts[index + 1 :])
        return None

    def _call(self, layout: _Layout, head: Sequence[Part]) -> str:
        """`head`, with the name of any tool, and that tool's arguments."""
        return self._lark.rule(
            one_of(
                sequence(self._lark.terminal(self._head(layout, head, name)), arguments)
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
        another = repeated(sequence(self._call(layout, (layout.separator, *layout.head)), tail)) if more_calls else ""
        return sequence(tail, another, self._lark.terminal(self._parts(end_parts)) if end_parts else "")

    def _before_eos(self, parts: Sequence[Part]) -> tuple[Sequence[Part], bool]:
        """The parts up to any EOS token among them, and whether there is one."""
        for index, part in enumerate(parts):
            if isinstance(part, str) and (kept := self._lark.before_eos(part)) != part:
                return (*parts[:index], *filter(None, [kept])), True
        return parts, False

    def _head(self, layout: _Layout, parts: Sequence[Part], name: str) -> str:
        return self._parts(parts, to_json(name) if isinstance(layout.body, JsonCalls) else name)

    def _parts(self, parts: Sequence[Part], name: str = "") -> str:
        expressions = []
        for part in parts:
            if isinstance(part, Slot):
                expressions.append(literal(name) if part is Slot.NAME else _SLOT_PATTERNS[part])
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


def _strict_schema(tool: ToolDefinition) -> Schema:
    try:
        return prepare_schema(arguments_schema(tool.parameters), strict=True).enforced
    except ValueError as error:
        raise ValueError(f"in the parameters of {short_repr(tool.name)}, {error}") from None
