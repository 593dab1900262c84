"""Scores in OpenAI's two forms."""

import codecs

from steadylm.gateway.bodies import Object
from steadylm.gateway.generation import Piece, Scores
from steadylm.gateway.wire import Deferred
from steadylm.serving.scores import ScoredToken


def output_scores(piece: Piece) -> Scores:
    """Without the end token, which is not part of the output."""
    return piece.scores[: piece.num_tokens]


def chat_logprobs(scores: Scores) -> Deferred:
    def entry(score: ScoredToken) -> Object:
        return {"token": score.data.decode(errors="replace"), "bytes": list(score.data), "logprob": score.log_prob}

    return Deferred(lambda score: entry(score) | {"top_logprobs": list(map(entry, score.top()))}, scores)


class TextLogprobs:
    """The form of /v1/completions, for one choice. It counts the characters so far, for `text_offset`."""

    def __init__(self, skip_special_tokens: bool) -> None:
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of(self, prompt: Scores, prompt_text: str, output: Scores) -> Object:
        offsets = self._prompt_offsets(prompt, prompt_text) if prompt else []
        offsets += [self._advance(score, hidden=score.special and self._skip_special_tokens) for score in output]
        scores = prompt + output
        return {
            "tokens": list(map(_label, scores)),
            "token_logprobs": [score.log_prob for score in scores],
            "top_logprobs": Deferred(_likeliest, scores),
            "text_offset": offsets,
        }

    def _prompt_offsets(self, prompt: Scores, text: str) -> list[int]:
        """A tokenizer can add to the start of a text, so these are reckoned from its end."""
        unwritten = {data for data in {score.data for score in prompt if score.special} if data.decode() not in text}
        offsets = [self._advance(score, hidden=score.special and score.data in unwritten) for score in prompt]
        added, self._offset = self._offset - len(text), len(text)
        return [max(offset - added, 0) for offset in offsets]

    def _advance(self, score: ScoredToken, hidden: bool) -> int:
        start = self._offset
        self._offset += 0 if hidden else len(self._decoder.decode(score.data))
        return start


def _likeliest(score: ScoredToken) -> Object | None:
    """With the token itself, as OpenAI has it. Where two tokens have one text, the likelier stands."""
    if score.log_prob is None:
        return None
    likeliest: Object = {}
    for each in (*score.top(), score):
        likeliest.setdefault(_label(each), each.log_prob)
    return likeliest


def _label(score: ScoredToken) -> str:
    try:
        return score.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score.data)
