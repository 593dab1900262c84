r"""Parses the regex dialect of JSON Schema, which is JavaScript's, and writes it so that every engine reads it alike.

Engines disagree on `\d`, `\w`, `\s`, `.` and on stray brackets and braces. So `respell` spells out each set of
characters. A pattern matches anywhere in a string, unless it has `^` or `$`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]
"""A set of code points, as sorted, inclusive ranges that do not touch."""

MAX_CODE_POINT = 0x10FFFF
EVERY_CHARACTER: Ranges = ((0, MAX_CODE_POINT),)
WORD_CHARACTERS: Ranges = ((48, 57), (65, 90), (95, 95), (97, 122))
NEVER = r"[^\s\S]"
"""The pattern that matches no string."""

_SURROGATES = (0xD800, 0xDFFF)
_LINE_ENDS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
_CLASS_ESCAPES = {"d": ((48, 57),), "w": WORD_CHARACTERS, "s": tuple((ord(each), ord(each)) for each in _SPACES)}
_CONTROL_ESCAPES = {"0": 0, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_SHORT_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(,([0-9]{1,9})?)?\})\??")
_GROUP_START = re.compile(r"\((?:\?(<?[=!])|\?:|\?P?<\w+>|(?!\?))")
_ANCHOR = re.compile(r"[$^]|\\[bB]")
_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_HEX_ESCAPE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{(10[0-9a-fA-F]{4}|0?[0-9a-fA-F]{1,5})\}")


class PatternError(ValueError):
    """The pattern is invalid, is too large to translate, or has syntax such as a backreference or a flag."""


# Nodes compare by identity, so that hashing one is cheap.
@dataclass(frozen=True, eq=False)
class Characters:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Anchor:
    text: str


@dataclass(frozen=True, eq=False)
class Group:
    """Alternatives, each a sequence of nodes."""

    alternatives: tuple[tuple["Node", ...], ...]
    lookaround: str = ""
    """One of `=`, `!`, `<=` and `<!`. It is empty in a plain group."""


@dataclass(frozen=True, eq=False)
class Repeat:
    node: "Node"
    least: int
    most: int | None


Node = Characters | Anchor | Group | Repeat


def parse(pattern: str, stray_brackets: bool = False) -> Group:
    """With `stray_brackets`, an unpaired `]` or `{` is itself, as in JavaScript without the `u` flag.

    Otherwise it is an error, as it is a sign of another dialect. In Python and Rust, `[^]]` is one class.
    """
    parser = _Parser(pattern, stray_brackets)
    alternatives = parser.alternatives()
    if parser.position < len(pattern):
        raise PatternError("it has an unmatched )")
    return Group(alternatives)


def respell(pattern: str, stray_brackets: bool = False) -> str:
    """Return the same pattern, with each set of characters spelled out."""
    return _write_alternatives(parse(pattern, stray_brackets), lookarounds=True)


def unrolled_length(node: Node) -> int:
    """How many sets of characters there are once each count is written out. `(ab){3}` has six."""
    match node:
        case Group(alternatives):
            return sum(unrolled_length(each) for nodes in alternatives for each in nodes)
        case Repeat(inner, least, most):
            return unrolled_length(inner) * max(least, most or 1)
    return 1


def drop_lookarounds(pattern: str) -> str:
    """Return the pattern without its lookarounds and word boundaries. It matches every string that it did before."""
    return _write_alternatives(parse(pattern), lookarounds=False)


def split_lookaheads(pattern: str) -> list[str]:
    """Return patterns that must all match. `^(?=a)(?!b)c` gives `^(?:a)`, `^(?!b)` and `^c`."""
    parts = []
    match parse(pattern).alternatives:
        case [[Anchor("^"), *rest]]:
            while rest and isinstance(first := rest[0], Group) and first.lookaround in ("=", "!"):
                parts.append("^" + _write(first if first.lookaround == "!" else Group(first.alternatives), True))
                del rest[0]
            return [*parts, "^" + "".join(_write(node, True) for node in rest)]
    return [pattern]


def match_all(patterns: Iterable[str]) -> str:
    return "^" + "".join(rf"(?=[\s\S]*(?:{pattern}))" for pattern in patterns)


def match_any(patterns: Iterable[str]) -> str:
    return "|".join(patterns) or NEVER


def match_none(patterns: Iterable[str]) -> str:
    return "^" + "".join(rf"(?![\s\S]*(?:{pattern}))" for pattern in patterns)


def match_exactly(texts: Iterable[str]) -> str:
    written = ["".join(_write_character(ord(character)) for character in text) for text in texts]
    return f"^(?:{'|'.join(written)})$" if written else NEVER


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], last))
        else:
            merged.append((first, last))
    return tuple(merged)


def write_ranges(ranges: Ranges) -> str:
    """Surrogates are left out, as no valid string holds one and Rust refuses to name one."""
    is_negated = bool(ranges) and ranges[-1][1] == MAX_CODE_POINT
    listed = _complement([*(ranges if is_negated else _complement(ranges)), _SURROGATES])
    if not listed:
        return r"[\s\S]" if is_negated else NEVER
    if not is_negated and len(listed) == 1 and listed[0][0] == listed[0][1]:
        return _write_character(listed[0][0])
    written = "".join("-".join(map(_write_character, sorted(set(ends)))) for ends in listed)
    return f"[^{written}]" if is_negated else f"[{written}]"


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for first, last in (*merge_ranges(ranges), (MAX_CODE_POINT + 1, 0)):
        if start < first:
            gaps.append((start, first - 1))
        start = last + 1
    return tuple(gaps)


def _write_character(code: int) -> str:
    return chr(code) if code > 0xFFFF or (code < 128 and chr(code).isalnum()) else f"\\u{code:04x}"


def _write_alternatives(group: Group, lookarounds: bool) -> str:
    written = ("".join(_write(node, lookarounds) for node in nodes) for nodes in group.alternatives)
    return "|".join(written) or "(?:)"


def _write(node: Node, lookarounds: bool) -> str:
    match node:
        case Characters(ranges):
            return write_ranges(ranges)
        case Anchor(text):
            return text if lookarounds or text in "^$" else ""
        case Group(_, lookaround):
            if lookaround and not lookarounds:
                return "(?:)"
            return f"(?{lookaround or ':'}{_write_alternatives(node, lookarounds)})"
        case Repeat(inner, least, most):
            return f"{_write(inner, lookarounds)}{{{least},{'' if most is None else most}}}"


class _Parser:
    def __init__(self, pattern: str, stray_brackets: bool) -> None:
        self._pattern, self._stray_brackets, self.position = pattern, stray_brackets, 0

    def alternatives(self) -> tuple[tuple[Node, ...], ...]:
        alternatives: list[list[Node]] = [[]]
        while self._peek() not in ("", ")"):
            if self._skip("|"):
                alternatives.append([])
            elif anchor := self._match(_ANCHOR):
                alternatives[-1].append(Anchor(anchor[0]))
            else:
                alternatives[-1].append(self._quantified(self._atom()))
        return tuple(map(tuple, alternatives))

    def _atom(self) -> Node:
        if start := self._match(_GROUP_START):
            group = Group(self.alternatives(), start[1] or "")
            if not self._skip(")"):
                raise PatternError("it has an unmatched (")
            return group
        if self._peek() == "(" or self._match(_QUANTIFIER):
            raise PatternError("it has a flag, or a quantifier with nothing to repeat")
        if self._peek() in "]{" and not self._stray_brackets:
            raise PatternError("it has a stray bracket")
        if self._skip("."):
            return Characters(_complement(_LINE_ENDS))
        return Characters(self._character_class() if self._skip("[") else self._character())

    def _quantified(self, node: Node) -> Node:
        if not (quantifier := self._match(_QUANTIFIER)):
            return node
        short, least, comma, most = quantifier.groups()
        if short:
            return Repeat(node, *_SHORT_QUANTIFIERS[short])
        if most and int(most) < int(least):
            raise PatternError("a quantifier's bounds are out of order")
        return Repeat(node, int(least), None if comma and not most else int(most or least))

    def _character_class(self) -> Ranges:
        is_negated = self._skip("^")
        ranges: list[tuple[int, int]] = []
        while not self._skip("]"):
            if self._peek(2) == "[:":
                raise PatternError("it has a POSIX class")
            low = self._character()
            if self._peek(2) == "-]" or not self._skip("-"):
                ranges += low
                continue
            high = self._character()
            if any(end[0][0] != end[-1][1] for end in (low, high)):  # as in [\w-.], where the dash is itself
                ranges += [*low, (45, 45), *high]
            elif low > high:
                raise PatternError("a range of characters is out of order")
            else:
                ranges.append((low[0][0], high[0][0]))
        return _complement(ranges) if is_negated else merge_ranges(ranges)

    def _character(self) -> Ranges:
        """Read one character or one escape."""
        if not self._skip("\\"):
            code = ord(self._take())
        elif pair := self._match(_SURROGATE_PAIR):
            code = ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        elif digits := self._match(_HEX_ESCAPE):
            code = int(digits[1] or digits[2] or digits[3], 16)
        elif (letter := self._take()) in "dwsDWS":
            return (merge_ranges if letter.islower() else _complement)(_CLASS_ESCAPES[letter.lower()])
        elif letter in _CONTROL_ESCAPES:
            code = _CONTROL_ESCAPES[letter]
        elif letter.isascii() and letter.isalnum():
            raise PatternError(f"it has the escape \\{letter}")
        else:
            code = ord(letter)
        return ((code, code),)

    def _peek(self, count: int = 1) -> str:
        return self._pattern[self.position : self.position + count]

    def _take(self) -> str:
        if not (character := self._peek()):
            raise PatternError("it ends too early")
        self.position += 1
        return character

    def _skip(self, character: str) -> bool:
        if is_next := self._peek() == character:
            self.position += 1
        return is_next

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._pattern, self.position):
            self.position = found.end()
        return found
