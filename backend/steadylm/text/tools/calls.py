"""What the formats share: text with calls among it, and calls written as JSON objects."""

from abc import abstractmethod
from collections.abc import Collection

from steadylm.text.tools.events import Arguments, CallStart, Content
from steadylm.text.tools.json_scanner import JsonScanner
from steadylm.text.tools.scanner import Waiting

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class CallScanner(JsonScanner):
    """A call starts once its name is known and its arguments have begun, or it has ended without any.

    Until then its text is held, to be shown as content if it turns out to be something else.
    """

    _openers: tuple[str, ...] = ()
    """What may be the beginning of a call."""

    def __init__(self, names: Collection[str] | None) -> None:
        """With `names` None, any name will do."""
        super().__init__()
        self._names = names
        self._has_arguments = False  # of the latest call

    @abstractmethod
    def _calls(self) -> Waiting[bool]:
        """Take an opener and what it opens. True if that ended with a call."""

    def _read(self) -> Waiting[None]:
        while True:
            yield from self._space()
            if (yield from self._sees(*self._openers)) and (yield from self._calls()):
                yield from self._space()  # shown only if text follows
            else:
                self._show()
                yield from self._until(self._openers, self._show)
            if not (yield from self._peek()):
                return

    def _json_calls(self, marked: bool = True) -> Waiting[bool]:
        """Take objects, in an array or not. Unless a marker has announced them, they may be any JSON at all."""
        in_array, called = bool((yield from self._accept("["))), False
        while (yield from self._accept("{")):
            yield from self._space()
            if not (yield from self._sees('"')):
                return False
            if called := (yield from self._json_call(marked)):
                yield from self._drop("}", ",", ";")  # a brace too many is a common slip
            else:
                self._show()
                yield from self._brackets(self._show, depth=2 if in_array and not marked else 1)
                if not marked:
                    return False
                yield from self._accept(",")
        if called and in_array:
            yield from self._drop("]")
        return called

    def _json_call(self, marked: bool) -> Waiting[bool]:
        """Take an object after its opening brace: all of it if it is a call, and otherwise enough to tell."""
        name = arguments = None
        while name is None or arguments is None:
            key = yield from self._key()
            if key is None and name is not None and (yield from self._sees("}")):
                arguments = ""
            elif key is None or not (marked or key in _CALL_KEYS):
                return False
            elif key in _ARGUMENT_KEYS and name is not None:
                break
            elif key in _ARGUMENT_KEYS:
                arguments = yield from self._whole_value()
            elif key != "name":
                yield from self._value()
            elif not self._knows(name := (yield from self._whole_value())):
                return False
        yield from self._call(name, arguments)
        while (yield from self._key()) is not None:
            yield from self._value()
            self._release()
        yield from self._drop("}")
        return True

    def _key(self) -> Waiting[str | None]:
        """Take all that comes before an object's next value. None if no value follows."""
        yield from self._accept(",")
        yield from self._space()
        if not (yield from self._sees('"')):
            return None
        key = yield from self._whole_value()
        if not (yield from self._accept(":")):
            return None
        yield from self._space()
        return key if (yield from self._peek()) else None

    def _named_call(self, name: str, ended: bool) -> Waiting[bool]:
        """Take the arguments of a call whose name stood before them. One that has `ended` has none."""
        if not (ended or (yield from self._sees("{", '"'))):
            return False
        if self._knows(name):
            yield from self._call(name, "" if ended else None)
        elif not ended:
            yield from self._value(self._show)
        return self._knows(name)

    def _call(self, name: str, arguments: str | None = None) -> Waiting[None]:
        """Arguments that are not given come next, and are passed on as they arrive."""
        self._events.append(CallStart(name))
        self._has_arguments = False
        if arguments is None:
            yield from self._value(self._add_arguments)
        else:
            self._add_arguments(arguments)
        if not self._has_arguments:
            self._add_arguments("{}")
        self._release()

    def _add_arguments(self, piece: str) -> None:
        self._events.append(Arguments(piece))
        self._has_arguments |= bool(piece)

    def _knows(self, name: str) -> bool:
        return bool(name) and (self._names is None or name in self._names)

    def _drop(self, *markers: str) -> Waiting[None]:
        """Take each marker that is there, in this order, as the markup of a call."""
        for marker in markers:
            if (yield from self._accept(marker)):
                self._release()

    def _show(self, _latest_piece: str = "") -> None:
        """All that is held is content. This is also a sink."""
        self._events.append(Content(self._release()))
