"""The streaming parser for every format: reasoning, then content with tool calls in between."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from steadylm.text.tool_parsers.arguments import MAX_WORD_LENGTH, ArgumentScanner
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ReasoningDelta, ScanStep, Sink, ToolCallStart
from steadylm.text.tool_parsers.syntax import (
    ARGUMENT_KEYS,
    CallSyntax,
    JsonCalls,
    LiteralArguments,
    Maybe,
    Part,
    ReasoningFormat,
    Slot,
    TaggedArguments,
    spellings,
)

_NEWLINES = re.compile(r"[\r\n]+")


class OutputScanner(ArgumentScanner):
    """Reads the calls of any of `syntaxes`, and reasoning in the format `reasoning`.

    A call is emitted once its name is known and its arguments have begun, or once it has ended without arguments. Until
    then its text is held, and becomes content if it turns out not to be a call.
    """

    def __init__(
        self,
        syntaxes: Sequence[CallSyntax],
        schemas: Mapping[str, Any] | None,
        reasoning: ReasoningFormat | None = None,
        thinking: bool = False,
    ) -> None:
        """`schemas` has the parameters of each tool that may be called. None allows any name.

        `thinking` means that the prompt has opened the reasoning.
        """
        super().__init__()
        self._syntaxes, self._schemas, self._reasoning, self._thinking = syntaxes, schemas, reasoning, thinking
        self._openers = tuple(dict.fromkeys(opener for syntax in syntaxes for opener in syntax.openers))
        closers = (marker.strip() for syntax in syntaxes for marker in (*syntax.closers, *syntax.end))
        # A lone bracket can be part of the arguments, so it does not end them.
        self._markers = tuple(marker for marker in dict.fromkeys((*self._openers, *closers)) if len(marker) > 1)
        self._has_arguments = False  # of the latest call

    def _read(self) -> ScanStep[None]:
        reasoning = self._reasoning
        if reasoning and ((yield from self._accept(reasoning.begin)) or self._thinking):
            yield from self._read_reasoning(reasoning)
        markup = reasoning.answer_markup if reasoning else ()
        more_reasoning = (reasoning.begin,) if reasoning and reasoning.repeats else ()
        while True:
            if (yield from self._accept(*markup)):
                self._release()
            elif reasoning and (yield from self._accept(*more_reasoning)):
                yield from self._read_reasoning(reasoning)
            elif (yield from self._lookahead(*self._openers)) and (yield from self._read_calls()):
                yield from self._skip_space()  # emitted only if content follows
            else:
                self._emit_content()
                yield from self._consume_until((*markup, *more_reasoning, *self._openers), self._emit_content)
            if not (yield from self._peek()):
                return

    def _read_reasoning(self, reasoning: ReasoningFormat) -> ScanStep[None]:
        yield from self._skip_space()
        self._release()
        ends = self._markers_that_end(reasoning)
        yield from self._consume_until(ends, lambda _: self._events.append(ReasoningDelta(self._release())))
        yield from self._accept(reasoning.end)
        yield from self._drop_line_breaks()

    def _drop_line_breaks(self) -> ScanStep[None]:
        yield from self._consume_while(_NEWLINES)
        self._release()

    def _markers_that_end(self, reasoning: ReasoningFormat) -> tuple[str, ...]:
        return (reasoning.end, *(self._openers if reasoning.ends_at_call else ()))

    def _read_calls(self) -> ScanStep[bool]:
        """Consume an opener and what follows it. Return True if that ended with a call."""
        mark = self._mark()
        for syntax in self._syntaxes:
            if (yield from self._read_parts(syntax.begin)) is None:
                self._rewind(mark)
                if not syntax.head_is_marked:
                    continue
            if (name := (yield from self._read_head(syntax))) is not None:
                return (yield from self._read_call_list(syntax, name))
            self._rewind(mark)
        yield from self._accept(*self._openers)
        return False

    def _read_parts(self, parts: Sequence[Part]) -> ScanStep[str | None]:
        """Consume text that matches `parts`. Return the tool's name, "" if they have no name, or None on a mismatch."""
        name = ""
        for index, part in enumerate(parts):
            if isinstance(part, Slot):
                word = yield from self._consume_word(_word_before(*parts[index + 1 : index + 2]), MAX_WORD_LENGTH)
                if part is Slot.NAME and not (name := word):
                    return None
            elif isinstance(part, Maybe):
                yield from self._accept(*map(str.strip, spellings(part)))
            elif not (yield from self._accept(part.strip())):
                return None
        return name

    def _read_head(self, syntax: CallSyntax) -> ScanStep[str | None]:
        """Like `_read_parts`, but the call's body must follow."""
        if (name := (yield from self._read_parts(syntax.head))) is None:
            return None
        yield from self._skip_space()
        match syntax.body:
            case JsonCalls():
                fits = bool((yield from self._lookahead("{", "["))) and not (yield from self._lookahead(*self._markers))
            case TaggedArguments(key_begin):
                fits = bool((yield from self._lookahead(key_begin, *syntax.closers)))
            case LiteralArguments() as literals:
                fits = yield from self._literals_follow(literals)
            case _:
                fits = bool((yield from self._lookahead("{", '"'))) or (yield from self._call_ends(syntax))
        return name if fits else None

    def _call_ends(self, syntax: CallSyntax) -> ScanStep[bool]:
        """A call that has no closing marker ends at the next call, or with the output."""
        if syntax.closers:
            return bool((yield from self._lookahead(*syntax.closers)))
        return not (yield from self._peek()) or bool((yield from self._lookahead(*syntax.openers)))

    def _read_call_list(self, syntax: CallSyntax, name: str | None) -> ScanStep[bool]:
        """Consume the body after a head, and each call that a separator adds. Return whether the last was a call."""
        called = False
        while name is not None:
            if called := (yield from self._read_body(syntax, name)):
                yield from self._drop_markup(*syntax.closers)
            if not syntax.separator.strip() or not (yield from self._accept(syntax.separator.strip())):
                break
            if called:
                self._release()
            mark = self._mark()
            if (name := (yield from self._read_head(syntax))) is None:
                self._rewind(mark)
        if called:
            yield from self._drop_markup(*syntax.end)
        return called

    def _read_body(self, syntax: CallSyntax, name: str) -> ScanStep[bool]:
        if isinstance(syntax.body, JsonCalls):
            return (yield from self._read_json_calls(syntax.body))
        if not self._is_known(name):  # its arguments are content, even where they look like a call
            yield from self._consume_arguments(syntax, name, self._emit_content)
            return False
        self._start_call(name)
        yield from self._consume_arguments(syntax, name, self._add_arguments)
        self._end_call()
        return True

    def _consume_arguments(self, syntax: CallSyntax, name: str, sink: Sink) -> ScanStep[None]:
        if isinstance(syntax.body, TaggedArguments):
            yield from self._consume_tagged(syntax.body, syntax.closers, (self._schemas or {}).get(name), sink)
        elif isinstance(syntax.body, LiteralArguments):
            yield from self._consume_literals(syntax.body, sink)
        elif (yield from self._lookahead("{", '"')):
            yield from self._consume_value(sink)

    def _read_json_calls(self, form: JsonCalls) -> ScanStep[bool]:
        """Consume call objects, in an array or not."""
        in_array, called = bool((yield from self._accept("["))), False
        while (yield from self._accept("{")):
            yield from self._skip_space()
            if not (yield from self._lookahead('"')):
                return False
            if called := (yield from self._read_json_call(form)):
                yield from self._drop_markup("}", ",", ";")  # models often write one brace too many
            else:
                self._emit_content()
                yield from self._consume_brackets(self._emit_content, depth=2 if in_array and form.unmarked else 1)
                if form.unmarked:
                    return False
                yield from self._accept(",")
        if called and in_array:
            yield from self._drop_markup("]")
        return called

    def _read_json_call(self, form: JsonCalls) -> ScanStep[bool]:
        """Consume an object after its opening brace. If it is not a call, stop as soon as that is clear."""
        if form.name_key is None:
            name, arguments = (yield from self._read_key()), None
        else:
            name, arguments = yield from self._read_name(form)
        if name is None or not self._is_known(name):
            return False
        if arguments is None and form.name_key is not None:
            if (has_arguments := (yield from self._skip_to_arguments(form))) is None:
                return False
            arguments = None if has_arguments else ""
        self._start_call(name)
        if arguments is None:
            yield from self._consume_value(self._add_arguments)
        else:
            self._add_arguments(arguments)
        self._end_call()
        while (yield from self._read_key()) is not None:
            yield from self._consume_value(lambda _: self._release())
            self._release()
        yield from self._drop_markup("}")
        return True

    def _read_name(self, form: JsonCalls) -> ScanStep[tuple[str | None, str | None]]:
        """Consume a call object through its name. Return the name, and the arguments if they came before it."""
        arguments = None
        while (key := (yield from self._read_key())) is not None and form.allows(key):
            if key == form.name_key:
                return (yield from self._read_value()), arguments
            if key in ARGUMENT_KEYS:
                arguments = yield from self._read_value()
            else:
                yield from self._consume_value()
        return None, None

    def _skip_to_arguments(self, form: JsonCalls) -> ScanStep[bool | None]:
        """Return True at the arguments' value, False at the end of the object, and None if it is not a call."""
        while (key := (yield from self._read_key())) is not None:
            if key in ARGUMENT_KEYS:
                return True
            if not form.allows(key):
                return None
            yield from self._consume_value()
        return False if (yield from self._lookahead("}")) else None

    def _read_key(self) -> ScanStep[str | None]:
        """Consume an object's next key and its colon. Return None if no value follows."""
        yield from self._accept(",")
        yield from self._skip_space()
        if not (yield from self._lookahead('"')):
            return None
        key = yield from self._read_value()
        if not (yield from self._accept(":")):
            return None
        yield from self._skip_space()
        return key if (yield from self._peek()) else None

    def _is_known(self, name: str) -> bool:
        return bool(name) and (self._schemas is None or name in self._schemas)

    def _start_call(self, name: str) -> None:
        self._events.append(ToolCallStart(name))
        self._has_arguments = False

    def _add_arguments(self, piece: str) -> None:
        self._events.append(ArgumentsDelta(piece))
        self._has_arguments |= bool(piece)
        self._release()

    def _end_call(self) -> None:
        self._add_arguments("" if self._has_arguments else "{}")

    def _drop_markup(self, *markers: str) -> ScanStep[None]:
        """Consume and discard each of the markers that is present, in this order."""
        for marker in markers:
            if (yield from self._accept(marker.strip())):
                self._release()

    def _emit_content(self, _latest_piece: str = "") -> None:
        """Emit all held text as content. The argument lets this serve as a sink."""
        self._events.append(ContentDelta(self._release()))


@cache
def _word_before(following: Part = "") -> re.Pattern[str]:
    """A name or an id ends at white space, at a character that starts markup or JSON, or where the next part starts."""
    first = following.strip()[:1] if isinstance(following, str) else ""
    return re.compile(rf'[^\s<\[{{"`{re.escape(first)}]+')
