"""Assembles a grammar in llguidance's dialect of Lark.

llguidance splits the output into lexemes before it parses them. Its lexer goes on while any terminal can, and never
backs up. So free text has to be in one terminal with the marker that ends it, and a fixed string has to be one terminal
wherever another could start in the same way.
"""

import json
from collections.abc import Collection, Iterable
from typing import Any

ANY_TEXT = "/(?s:.*)/"
EMPTY = '""'
OPTIONAL_NEWLINE = r"/\n?/"
"""Goes before a tag, because the models of one family differ in whether they put each tag on a line of its own."""
_ANY_BYTES = '(~("" & "a"))'  # the complement of nothing, as a regex can match only valid UTF-8


def literal(text: str) -> str:
    return json.dumps(text)


def sequence(*expressions: str) -> str:
    return " ".join(filter(None, expressions)) or EMPTY


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def optional(*expressions: str) -> str:
    return f"({sequence(*expressions)})?"


def repeated(expression: str, low: int = 0, high: int | None = None) -> str:
    return EMPTY if high == 0 else f"({expression}){{{low},{'' if high is None else high}}}"


def text_without(markers: Collection[str]) -> str:
    """For use inside a terminal.

    With `_ANY_BYTES` after a marker, llguidance sees at once that the text has no way on. With `ANY_TEXT`, it searches
    for one, and a `maxLength` of 200 is enough for that search to exceed the limit on a mask's work.
    """
    return f"({ANY_TEXT} & ~({ANY_TEXT} {one_of(map(literal, markers))} {_ANY_BYTES}))" if markers else ANY_TEXT


class LarkBuilder:
    """Each method that defines a symbol returns its name. Equal definitions share one symbol."""

    def __init__(self, eos_texts: Collection[str]) -> None:
        self._eos_texts = eos_texts
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []
        self._num_symbols = 0
        self.markers: set[str] = set()
        """A special token is allowed if its text occurs in one of these."""
        self.has_schema = False

    def marker(self, text: str) -> str:
        """A fixed string, which the model may write with special tokens."""
        self.markers.add(text)
        return literal(text)

    def before_eos(self, text: str) -> str:
        """Cut a closing marker at an EOS token, such as Harmony's `<|call|>`. That token never reaches the grammar."""
        return text[: min((text.index(eos) for eos in self._eos_texts if eos in text), default=len(text))]

    def rule(self, *expressions: str) -> str:
        return self._define("rule", "", sequence(*expressions))

    def terminal(self, *expressions: str) -> str:
        return self._define("TERMINAL", "", sequence(*expressions))

    def lazy_terminal(self, *expressions: str) -> str:
        """It ends at its first match, and wins over any terminal that could go on."""
        return self._define("lazy", "[lazy]", self.terminal(*expressions))

    def json(self, schema: dict[str, Any]) -> str:
        self.has_schema = True
        return self.rule(f"%json {json.dumps(schema)}")

    def subgrammar(self, lark: str) -> str:
        """A whole grammar, whose symbols stay apart from ours."""
        return self.rule(f"%lark {{\n{lark}\n}}")

    def declare_rule(self) -> str:
        """For a rule that refers to itself. `define_rule` must follow."""
        return self._new_name("rule")

    def define_rule(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, prefix: str, attributes: str, expression: str) -> str:
        if (key := (prefix, attributes, expression)) not in self._names:
            self._names[key] = self._new_name(prefix)
            self._lines.append(f"{self._names[key]}{attributes}: {expression}")
        return self._names[key]

    def _new_name(self, prefix: str) -> str:
        self._num_symbols += 1
        return f"{prefix}_{self._num_symbols}"
