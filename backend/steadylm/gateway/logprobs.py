"""Logprobs in OpenAI's two formats: one for chat and responses, and one for completions."""

import codecs

from steadylm.gateway.generation import Logprobs, OutputDelta
from steadylm.gateway.json_io import LazyList
from steadylm.gateway.request_body import JsonObject
from steadylm.protocol.logprobs import LogprobEntry


def output_logprobs(output: OutputDelta) -> Logprobs:
    """Without the entry of a final stop token, which is not part of the output."""
    return output.logprobs[: output.num_tokens]


def chat_logprobs(logprobs: Logprobs) -> LazyList:
    def to_json(entry: LogprobEntry) -> JsonObject:
        return {
            "token": entry.token_bytes.decode(errors="replace"),
            "bytes": list(entry.token_bytes),
            "logprob": entry.logprob,
        }

    return LazyList(lambda entry: to_json(entry) | {"top_logprobs": list(map(to_json, entry.top_logprobs()))}, logprobs)


class TextLogprobs:
    """The /v1/completions format, for one choice. It counts the characters so far, for `text_offset`."""

    def __init__(self, skip_special_tokens: bool) -> None:
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def format(self, prompt: Logprobs, prompt_text: str, output: Logprobs) -> JsonObject:
        offsets = self._prompt_offsets(prompt, prompt_text) if prompt else []
        offsets += [self._advance(entry, hidden=entry.special and self._skip_special_tokens) for entry in output]
        logprobs = prompt + output
        return {
            "tokens": list(map(_token_text, logprobs)),
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": LazyList(_top_logprobs, logprobs),
            "text_offset": offsets,
        }

    def _prompt_offsets(self, prompt: Logprobs, text: str) -> list[int]:
        """A tokenizer may add to the start of a text, so the offsets are aligned to its end."""
        not_in_text = {
            token_bytes
            for token_bytes in {entry.token_bytes for entry in prompt if entry.special}
            if token_bytes.decode() not in text
        }
        offsets = [self._advance(entry, hidden=entry.special and entry.token_bytes in not_in_text) for entry in prompt]
        added, self._offset = self._offset - len(text), len(text)
        return [max(offset - added, 0) for offset in offsets]

    def _advance(self, entry: LogprobEntry, hidden: bool) -> int:
        start = self._offset
        self._offset += 0 if hidden else len(self._decoder.decode(entry.token_bytes))
        return start


def _top_logprobs(entry: LogprobEntry) -> JsonObject | None:
    """As in OpenAI's API, this includes the chosen token. Of two tokens with the same text, the likelier is kept."""
    if entry.logprob is None:
        return None
    top_by_text: JsonObject = {}
    for each in (*entry.top_logprobs(), entry):
        top_by_text.setdefault(_token_text(each), each.logprob)
    return top_by_text


def _token_text(entry: LogprobEntry) -> str:
    try:
        return entry.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)
