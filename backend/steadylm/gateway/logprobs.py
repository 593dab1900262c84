"""Scores in OpenAI's two forms."""

import codecs

from steadylm.gateway.bodies import Object
from steadylm.gateway.generation import Piece, Scores


def output_scores(piece: Piece) -> Scores:
    """Without the end token, which is not part of the output."""
    return piece.scores[: piece.num_tokens]


def chat_logprobs(scores: Scores) -> list[Object]:
    def entry(score: Object) -> Object:
        data = bytes.fromhex(score["bytes"])
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": score["log_prob"]}

    return [entry(score) | {"top_logprobs": list(map(entry, score["top"]))} for score in scores]


class TextLogprobs:
    """The form of /v1/completions, for one choice. It counts the characters so far, for `text_offset`."""

    def __init__(self, skip_special_tokens: bool) -> None:
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of(self, prompt: Scores, prompt_text: str, output: Scores) -> Object:
        offsets = list(map(self._advance, prompt))
        if prompt:  # a tokenizer can add to the start of a text, so these are reckoned from its end
            offsets = [max(offset + len(prompt_text) - self._offset, 0) for offset in offsets]
            self._offset = len(prompt_text)
        scores = prompt + output
        return {
            "tokens": list(map(_label, scores)),
            "token_logprobs": [score["log_prob"] for score in scores],
            "top_logprobs": [None if score["log_prob"] is None else _likeliest(score) for score in scores],
            "text_offset": offsets + list(map(self._advance, output)),
        }

    def _advance(self, score: Object) -> int:
        start = self._offset
        if not (self._skip_special_tokens and score.get("special")):
            self._offset += len(self._decoder.decode(bytes.fromhex(score["bytes"])))
        return start


def _likeliest(score: Object) -> dict[str, float]:
    """With the token itself, as OpenAI has it. Where two tokens have one text, the likelier stands."""
    likeliest: dict[str, float] = {}
    for each in (*score["top"], score):
        likeliest.setdefault(_label(each), each["log_prob"])
    return likeliest


def _label(score: Object) -> str:
    data = bytes.fromhex(score["bytes"])
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
