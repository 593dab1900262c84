"""Scores as the JSON of the `token_scores` and `prompt_scores` outputs."""

import functools
import math
from collections.abc import Iterable

from steadylm.core.results import Alternative, Score
from steadylm.text.vocabulary import Vocabulary


def scores_json(vocabulary: Vocabulary, scores: Iterable[Score]) -> str:
    """Written by hand, as a long prompt has many entries about few tokens."""

    @functools.cache
    def opening(token: int) -> str:
        special = ',"special":true' if token in vocabulary.special_ids else ""
        return f'{{"id":{token},"bytes":"{vocabulary.piece(token).hex()}"{special},"log_prob":'

    def entry(scored: Score | Alternative) -> str:
        return opening(scored.token) + (repr(scored.log_prob) if math.isfinite(scored.log_prob) else "null")

    entries = (f'{entry(score)},"top":[{",".join(entry(each) + "}" for each in score.top)}]}}' for score in scores)
    return f"[{','.join(entries)}]"
