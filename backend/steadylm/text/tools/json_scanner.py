"""Finding where a JSON value ends. Only strings and brackets count: what lies between is passed on unchecked."""

import json
import re

from steadylm.text.tools.scanner import Scanner, Sink, Waiting, discard

_UNESCAPED = re.compile(r'[^"\\]+')
_SCALAR = re.compile(r"[\w.+-]+")
_HEX_DIGIT = re.compile("[0-9a-fA-F]")
# Surrogates stay escaped: half a pair is not text, and in JSON arguments the escape means the same.
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4})')


class JsonScanner(Scanner):
    _markers: tuple[str, ...] = ()
    """Outside a string, one of these ends a value whose brackets were left open."""

    def _value(self, sink: Sink = discard) -> Waiting[None]:
        """Take a value. The sink gets a string's characters, nothing for null, and anything else as it is written."""
        if (yield from self._accept('"')):
            yield from self._string(lambda piece: sink(_unescaped(piece)))
            self._take(1)
        elif (yield from self._sees("{", "[")):
            yield from self._brackets(sink)
        elif (scalar := (yield from self._word(_SCALAR))) != "null":
            sink(scalar)

    def _whole_value(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._value(pieces.append)
        return "".join(pieces)

    def _brackets(self, sink: Sink, depth: int = 0) -> Waiting[None]:
        """Take an object or an array, or the rest of `depth` open ones."""
        while True:
            yield from self._until((*self._markers, *'"{[]}'), sink)
            if not (yield from self._peek()) or (yield from self._sees(*self._markers)):
                return
            sink(character := self._take(1))
            if character == '"':
                yield from self._string(sink)
                sink(self._take(1))
            elif not (depth := depth + (1 if character in "{[" else -1)):
                return

    def _string(self, sink: Sink) -> Waiting[None]:
        """Take a string's inside, up to its closing quote or the end. No escape is cut in two."""
        yield from self._run(_UNESCAPED, sink)
        while (yield from self._sees("\\")):
            escape = self._take(1)
            yield from self._peek()
            escape += self._take(1)
            while escape.startswith("\\u") and len(escape) < 6 and _HEX_DIGIT.match((yield from self._peek())):
                escape += self._take(1)
            sink(escape)
            yield from self._run(_UNESCAPED, sink)


def _unescaped(piece: str) -> str:
    return json.loads(f'"{piece}"') if _ESCAPE.fullmatch(piece) else piece
