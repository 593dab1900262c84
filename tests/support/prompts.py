"""Random text prompts of a known length."""

import random

_COMMON_WORDS = (
    "the of and to in is was for on that with as by at from his her they we you this have had not are but one all were"
    " when there can said each which she how their will up other about out many then them these so some would make"
    " like into time has look two more write go see number way could people than first water been call who now find"
)


def random_text(words: int) -> str:
    """Returns random common words. Each word is one token in the usual vocabularies."""
    return " ".join(random.choices(_COMMON_WORDS.split(), k=words))
