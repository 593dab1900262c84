"""Finds the field that a client meant by an unknown name.

A client will act on a suggestion, so it must mean the same thing. `top_a` looks like `top_k`, and gets no suggestion.
"""

import re
from collections.abc import Collection

_SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens", "num_predict", "n_predict"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences", "stop_strings", "stop_words"),
    ("n", "num_return_sequences"),
    ("seed", "random_seed"),
    ("stream", "streaming"),
    ("repetition_penalty", "repeat_penalty"),
    ("thinking_token_budget", "thinking_budget"),
    ("prompt", "text_input"),
    ("model", "model_name"),
)
"""What the APIs here, and other servers, call one thing. The first name that the API knows is suggested."""
_MIN_MISSPELLED_LENGTH = 6  # one letter more or less makes another word of a short one, as with `mode` and `model`


def suggest_field(name: str, known: Collection[str]) -> str | None:
    words = re.sub("(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower().split("_")
    synonyms = (each for group in _SYNONYMS if "_".join(words) in group for each in group if each in known)
    misspelled = (each for each in known if _is_spelling_of(words, each.split("_")))
    return next(synonyms, None) or next(misspelled, None)


def _is_spelling_of(words: list[str], known: list[str]) -> bool:
    if "".join(words) == "".join(known):
        return True
    return len(words) == len(known) and all(map(_is_same_word, words, known))


def _is_same_word(word: str, known: str) -> bool:
    """A plural counts as the same, and so does a long word with a letter missing, added, changed or moved."""
    if word.removesuffix("s") == known.removesuffix("s"):
        return True
    return len(known) >= _MIN_MISSPELLED_LENGTH and not _shortened(word).isdisjoint(_shortened(known))


def _shortened(word: str) -> set[str]:
    """The word, and the word without each of its letters."""
    return {word[:index] + word[index + 1 :] for index in range(len(word) + 1)}
