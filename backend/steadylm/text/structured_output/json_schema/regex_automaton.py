"""Translates a regex with lookaheads, which llguidance lacks, into a plain regex that matches the same strings.

The regex becomes a DFA by Brzozowski derivatives. The DFA is minimized, and becomes a regex again by state elimination.
A state is a Boolean formula over threads. A thread is what one way of matching has yet to read. So a lookahead is an
`and` of its own thread with the thread that goes on after it.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from steadylm.text.structured_output.json_schema.ecma_regex import (
    EVERY_CHARACTER,
    MAX_CODE_POINT,
    NEVER,
    WORD_CHARACTERS,
    Anchor,
    Characters,
    Group,
    Node,
    PatternError,
    Ranges,
    Repeat,
    merge_ranges,
    parse,
    write_ranges,
)

# Both steps can take exponential time. The limits are counts, so that load does not decide what is enforced.
_MAX_STEPS = 20_000
_MAX_STATES = 300
_MAX_PATTERN_LENGTH = 20_000
_MAX_CACHED = 256

_Thread = tuple[Node | tuple[Repeat, int], ...]
"""A pair stands for a repeat that has matched so many times."""
_Formula = bool | tuple[str, Any]
"""A pair is ("thread", thread), ("not", formula), ("and", formulas) or ("or", formulas)."""
_START, _END = -1, -2
"""These stand in for the character before a string and the one after it."""


def to_plain_regex(pattern: str) -> str:
    """Return `NEVER` if no string matches. Raise PatternError for a lookbehind or a pattern that is too large."""
    if (plain := _translate(pattern)) is None:
        raise PatternError("it cannot be written without lookarounds")
    return plain


@functools.lru_cache(_MAX_CACHED)
def _translate(pattern: str) -> str | None:
    """A failure is cached too, as it is the most costly outcome."""
    try:
        root = parse(pattern)
        alphabet = _alphabet(root)
        return _eliminate_states(*_minimize(*_build_dfa(root, alphabet)), alphabet)
    except (PatternError, RecursionError):
        return None


def _contains(ranges: Ranges, code: int) -> bool:
    return any(first <= code <= last for first, last in ranges)


def _character_sets(node: Node) -> Iterator[Ranges]:
    match node:
        case Characters(ranges):
            yield ranges
        case Anchor("\\b" | "\\B"):
            yield WORD_CHARACTERS
        case Repeat(inner):
            yield from _character_sets(inner)
        case Group(alternatives):
            for each in itertools.chain(*alternatives):
                yield from _character_sets(each)


def _alphabet(root: Group) -> list[Ranges]:
    """Divide all characters into sets whose members the regex cannot tell apart."""
    sets = list(dict.fromkeys(_character_sets(root)))
    cuts = sorted({0, MAX_CODE_POINT + 1} | {cut for each in sets for first, last in each for cut in (first, last + 1)})
    if len(sets) * len(cuts) > _MAX_STEPS:
        raise PatternError("it has too many different characters")
    by_membership = defaultdict(list)
    for first, after in itertools.pairwise(cuts):
        by_membership[tuple(_contains(each, first) for each in sets)].append((first, after - 1))
    return list(map(merge_ranges, by_membership.values()))


def _join(operator: str, formulas: Iterable[_Formula]) -> _Formula:
    decisive = operator == "or"
    terms: set[_Formula] = set()
    for formula in formulas:
        if formula is decisive:
            return decisive
        if not isinstance(formula, bool):
            terms.update(formula[1] if formula[0] == operator else [formula])
    if len(terms) > 1:
        return operator, frozenset(terms)
    return terms.pop() if terms else not decisive


def _negate(formula: _Formula) -> _Formula:
    return not formula if isinstance(formula, bool) else ("not", formula)


class _Derivatives:
    def __init__(self) -> None:
        self._num_steps = 0
        self._known: dict[tuple[_Formula, int, int], _Formula] = {}

    def of_formula(self, formula: _Formula, before: int, code: int) -> _Formula:
        """Return what must match after the character `code`. After `_END`, that is True or False."""
        if isinstance(formula, bool):
            return formula
        if (derivative := self._known.get((formula, before, code))) is None:
            self._count_step()
            operator, operand = formula
            if operator == "thread":
                derivative = self._of_thread(operand, before, code, ())
            elif operator == "not":
                derivative = _negate(self.of_formula(operand, before, code))
            else:  # a list and not a generator: stopping early would make the count of steps depend on the set's order
                derivative = _join(operator, [self.of_formula(each, before, code) for each in operand])
            self._known[formula, before, code] = derivative
        return derivative

    def _count_step(self) -> None:
        self._num_steps += 1
        if self._num_steps > _MAX_STEPS:
            raise PatternError("it is too large")

    def _of_thread(self, thread: _Thread, before: int, code: int, loops: tuple[_Thread, ...]) -> _Formula:
        """`loops` are the repeats entered since the last character. Coming back to one would loop forever."""
        self._count_step()
        if not thread:
            return True
        rest = thread[1:]

        def follow(*nodes: Node | tuple[Repeat, int]) -> _Formula:
            return self._of_thread((*nodes, *rest), before, code, loops)

        match thread[0]:
            case Characters(ranges):
                return _contains(ranges, code) and (("thread", rest) if rest else True)
            case Anchor(text):
                return _anchor_holds(text, before, code) and follow()
            case Group(alternatives, ""):
                return _join("or", (follow(*nodes) for nodes in alternatives))
            case Group(alternatives, "=" | "!" as sign):
                ahead = _join("or", (self._of_thread(nodes, before, code, ()) for nodes in alternatives))
                return _join("and", [ahead if sign == "=" else _negate(ahead), follow()])
            case Repeat() as repeat:
                return follow((repeat, 0))
            case (Repeat(inner, least, most) as repeat, count):
                if count < least:
                    return follow(inner, (repeat, count + 1))
                if thread in loops:
                    return False
                if count == most:
                    return follow()
                again = (inner, (repeat, count if most is None else count + 1), *rest)
                return _join("or", [follow(), self._of_thread(again, before, code, (*loops, thread))])
        raise PatternError("it has a lookbehind")


def _anchor_holds(anchor: str, before: int, code: int) -> bool:
    if anchor in "^$":
        return before == _START if anchor == "^" else code == _END
    is_boundary = _contains(WORD_CHARACTERS, before) != _contains(WORD_CHARACTERS, code)
    return is_boundary == (anchor == "\\b")


def _build_dfa(root: Group, alphabet: list[Ranges]) -> tuple[list[list[int]], list[bool]]:
    """Return each state's successor for each set of the alphabet, and whether it accepts. State 0 is the start."""
    derivatives = _Derivatives()
    has_boundaries = any(each is WORD_CHARACTERS for each in _character_sets(root))
    states: list[tuple[_Formula, int]] = [(("thread", (Repeat(Characters(EVERY_CHARACTER), 0, None), root)), _START)]
    numbers, table, accepts = {states[0]: 0}, [], []
    for formula, before in states:  # the list grows meanwhile
        row = []
        for code in (ranges[0][0] for ranges in alphabet):
            # Of the last character, it only matters whether it is a word character.
            last = ord("a" if has_boundaries and _contains(WORD_CHARACTERS, code) else " ")
            state = (derivatives.of_formula(formula, before, code), last)
            row.append(numbers.setdefault(state, len(states)))
            if row[-1] == len(states):
                states.append(state)
        if len(states) > _MAX_STATES:
            raise PatternError("it is too large")
        table.append(row)
        accepts.append(derivatives.of_formula(formula, before, _END) is True)
    return table, accepts


def _minimize(table: list[list[int]], accepts: list[bool]) -> tuple[dict[int, list[int]], set[int]]:
    """Moore's algorithm. Return the merged states' rows, and the accepting ones. State 0 stays the start."""
    blocks, num_blocks = list(map(int, accepts)), 0
    while len(set(blocks)) > num_blocks:
        num_blocks = len(set(blocks))
        numbers: dict[tuple[int, ...], int] = {}
        signatures = [(block, *(blocks[target] for target in row)) for block, row in zip(blocks, table, strict=True)]
        blocks = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
    rows = {block: [blocks[target] for target in row] for block, row in zip(blocks, table, strict=True)}
    return rows, set(itertools.compress(blocks, accepts))


def _eliminate_states(rows: dict[int, list[int]], accepting: set[int], alphabet: list[Ranges]) -> str:
    # In a minimal DFA, the one state that leads to no match goes only to itself.
    live = [state for state, row in rows.items() if state in accepting or set(row) != {state}]
    if not live:
        return NEVER
    outgoing: dict[int, dict[int, str]] = defaultdict(dict)
    incoming: dict[int, set[int]] = defaultdict(set)

    def connect(source: int, target: int, label: str) -> None:
        if target in outgoing[source]:
            label = f"(?:{outgoing[source][target]}|{label})"
        if len(label) > _MAX_PATTERN_LENGTH:
            raise PatternError("it is too large")
        outgoing[source][target] = label
        incoming[target].add(source)

    def growth(state: int) -> int:
        """How much text eliminating the state would copy."""
        sources, targets = incoming[state] - {state}, outgoing[state]
        into = sum(len(outgoing[source][state]) for source in sources)
        return into * len(targets) + sum(map(len, targets.values())) * len(sources)

    connect(_START, 0, "")
    for state in live:
        for target in sorted(set(rows[state]).intersection(live)):
            sets = (ranges for ranges, each in zip(alphabet, rows[state], strict=True) if each == target)
            connect(state, target, write_ranges(merge_ranges(itertools.chain(*sets))))
        if state in accepting:
            connect(state, _END, "")
    while live:
        live.remove(state := min(live, key=growth))
        targets = outgoing.pop(state)
        loop = f"(?:{targets.pop(state)})*" if state in targets else ""
        for target in targets:
            incoming[target].remove(state)
        for source in sorted(incoming.pop(state) - {state}):
            into = outgoing[source].pop(state)
            for target, label in targets.items():
                connect(source, target, into + loop + label)
    return f"^{outgoing[_START][_END]}$"
