"""Python's `re` is the reference. On the few characters used here, it reads a pattern as JavaScript does."""

import itertools
import random
import re

import pytest

from steadylm.text.structured_output.json_schema.ecma_regex import (
    NEVER,
    PatternError,
    drop_lookarounds,
    respell,
    split_lookaheads,
)
from steadylm.text.structured_output.json_schema.regex_automaton import to_plain_regex

TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("ab1.", repeat=length)]


def matched(pattern):
    return set(filter(re.compile(pattern).search, TEXTS))


def random_pattern(rng, depth=0):
    pieces = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.random()
        if kind < 0.15:
            pieces.append(rng.choice(["^", "$", r"\b"]))
        elif kind < 0.4 and depth < 2:
            pieces.append(f"(?{rng.choice('=!')}{random_pattern(rng, depth + 1)})")
        else:
            atom = rng.choice(["a", "b", ".", r"\.", r"\d", r"\W", "[^a]", "[a-b]"])
            if kind < 0.6 and depth < 2:
                atom = f"({random_pattern(rng, depth + 1)}|{random_pattern(rng, depth + 1)})"
            pieces.append(atom + rng.choice(["", "", "*", "+", "?", "{2}", "{0,2}", "*?"]))
    return "".join(pieces)


def test_every_translation_matches_the_same_strings():
    rng, num_translated = random.Random(0), 0
    for _ in range(150):
        pattern = rng.choice(["", "^"]) + random_pattern(rng)
        expected = matched(pattern)
        assert matched(respell(pattern)) == expected, pattern
        assert set.intersection(*map(matched, split_lookaheads(pattern))) == expected, pattern
        assert matched(drop_lookarounds(pattern)) >= expected, pattern
        try:
            plain = to_plain_regex(pattern)
        except PatternError:
            continue
        assert not re.search(r"\(\?[=!]|\\b", plain)
        assert matched(plain) == expected, pattern
        num_translated += 1
    assert num_translated > 140


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d$", "7", "٣"),
        (r"^\w$", "_", "é"),
        (r"^\s$", "\ufeff", "\x85"),
        (r"^.$", "🙂", "\r"),
        (r"^[^]$", "\n", ""),
        (r"^[\w-.]$", "-", ","),
        (r"^a{$", "a{", "a"),
        (r"^[[]\<\/$", "[</", "</"),
        (r"^\uD83D\uDE42\u{e9}\x41$", "🙂éA", "éA"),
        (r"^[\u0000-\uDFFF]$", "\ud7ff", "\ue000"),
        (r"^(?<name>a)(?<=a)b$", "ab", "b"),
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(pattern, good, bad):
    assert re.search(respell(pattern, stray_brackets=True), good)
    assert not re.search(respell(pattern, stray_brackets=True), bad)


@pytest.mark.parametrize("pattern", ["(", ")", "[a", "*", "a{2,1}", "[b-a]", "\\", r"(a)\1", "(?i)a", r"\p{L}"])
def test_a_pattern_that_is_not_understood_is_not_guessed_at(pattern):
    with pytest.raises(PatternError):
        respell(pattern)


@pytest.mark.parametrize("pattern", ["(?<=a)b", "^(?![ab]*a[ab]{20}$)", "(?!a)(?:b?){100000}"])
def test_a_lookbehind_or_an_explosive_pattern_is_given_up(pattern):
    with pytest.raises(PatternError):
        to_plain_regex(pattern)


def test_a_contradiction_is_recognized():
    assert to_plain_regex("^(?!a)a") == NEVER
