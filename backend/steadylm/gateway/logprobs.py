"""Logprobs in OpenAI's two formats, for chat and for completions, and a prompt's logprobs in vLLM's format."""

import codecs
from typing import NamedTuple

from steadylm.gateway.generation import Logprobs, OutputDelta
from steadylm.gateway.json_io import LazyList
from steadylm.gateway.request_body import JsonObject
from steadylm.protocol.logprobs import LogprobEntry


class LogprobOptions(NamedTuple):
    num_top: int | None = None
    """The server gives the prompt and the output equally many top logprobs. This many are shown, or all if None."""
    tokens_as_ids: bool = False
    """Write a token as `token_id:7`, and not as its text."""

    def top_logprobs(self, entry: LogprobEntry) -> Logprobs:
        return entry.top_logprobs()[: self.num_top]

    def token_name(self, entry: LogprobEntry, text: str) -> str:
        return f"token_id:{entry.id}" if self.tokens_as_ids else text


_AS_GIVEN = LogprobOptions()


def output_logprobs(output: OutputDelta) -> Logprobs:
    """Without the entry of a final stop token, which is not part of the output."""
    return output.logprobs[: output.num_tokens]


def chat_logprobs(logprobs: Logprobs, options: LogprobOptions = _AS_GIVEN) -> LazyList:
    def to_json(entry: LogprobEntry) -> JsonObject:
        return {
            "token": options.token_name(entry, entry.token_bytes.decode(errors="replace")),
            "bytes": list(entry.token_bytes),
            "logprob": entry.logprob,
        }

    return LazyList(
        lambda entry: to_json(entry) | {"top_logprobs": list(map(to_json, options.top_logprobs(entry)))}, logprobs
    )


def vllm_prompt_logprobs(logprobs: Logprobs, num_top: int) -> LazyList:
    """For each position, an object with the prompt's token and then the likeliest tokens, by id.

    The first position is null. So is the `rank` of a prompt token that is not among the likeliest.
    """

    def position(entry: LogprobEntry) -> JsonObject | None:
        if entry is logprobs[0]:
            return None
        top = entry.top_logprobs()[:num_top]
        ranks = {each.id: rank for rank, each in enumerate(top, 1)}
        return {
            str(each.id): {
                "logprob": each.logprob,
                "rank": ranks.get(each.id),
                "decoded_token": each.token_bytes.decode(errors="replace"),
            }
            for each in (entry, *top)
        }

    return LazyList(position, logprobs)


class TextLogprobs:
    """The /v1/completions format, for one choice. It counts the characters so far, for `text_offset`."""

    def __init__(self, skip_special_tokens: bool, options: LogprobOptions = _AS_GIVEN) -> None:
        self._skip_special_tokens, self._options = skip_special_tokens, options
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def format(self, prompt: Logprobs, prompt_text: str, output: Logprobs) -> JsonObject:
        offsets = self._prompt_offsets(prompt, prompt_text) if prompt else []
        offsets += [self._advance(entry, hidden=entry.special and self._skip_special_tokens) for entry in output]
        logprobs = prompt + output
        return {
            "tokens": list(map(self._token_name, logprobs)),
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": LazyList(self._top_logprobs, logprobs),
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

    def _top_logprobs(self, entry: LogprobEntry) -> JsonObject | None:
        """As in OpenAI's API, this includes the chosen token. Of two tokens with one name, the likelier is kept."""
        if entry.logprob is None:
            return None
        top_by_name: JsonObject = {}
        for each in (*self._options.top_logprobs(entry), entry):
            top_by_name.setdefault(self._token_name(each), each.logprob)
        return top_by_name

    def _token_name(self, entry: LogprobEntry) -> str:
        return self._options.token_name(entry, _token_text(entry))


def _token_text(entry: LogprobEntry) -> str:
    try:
        return entry.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)
