"""Scores as the JSON of the `token_scores` and `prompt_scores` outputs."""

import functools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from steadylm.core.results import Alternative, Score
from steadylm.text.vocabulary import Vocabulary

_ENTRY = re.compile(r'"bytes":"(\w*)"(,"special":true)?,"log_prob":(?:null|([^,}]+))(?:,"top":\[([^]]*)])?')


class ScoredToken(NamedTuple):
    """An entry, read back. Its likeliest tokens, which are most of the text, are read only when they are wanted."""

    data: bytes
    special: bool
    log_prob: float | None
    top_json: str

    def top(self) -> list["ScoredToken"]:
        return read_scores(self.top_json)


def read_scores(text: str) -> list[ScoredToken]:
    return [
        ScoredToken(bytes.fromhex(data), bool(special), float(log_prob) if log_prob else None, top)
        for data, special, log_prob, top in map(re.Match.groups, _ENTRY.finditer(text))
    ]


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
