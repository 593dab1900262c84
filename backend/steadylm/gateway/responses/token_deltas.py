"""Splits a delta into one for each token, so that a logprob goes to the item that holds its token's text.

Under load, one delta has many tokens. It may then hold the end of the reasoning and the start of the message.
"""

import codecs
from collections.abc import Iterator
from dataclasses import replace

from steadylm.gateway.generation import OutputDelta
from steadylm.gateway.logprobs import output_logprobs


def one_per_token(output: OutputDelta) -> Iterator[OutputDelta]:
    """Each delta has its own text and logprob. The texts join to `output.text`, and only the last delta finishes."""
    logprobs = output_logprobs(output)
    data, decoder, start = output.text.encode(), codecs.getincrementaldecoder("utf-8")(), 0
    for entry in logprobs[:-1]:
        # The text lacks a hidden special token, and may lack the space that begins an output.
        token = entry.token_bytes.lstrip(b" ") or entry.token_bytes
        position = data.find(token, start)
        end = start if position < 0 else position + len(token)
        yield replace(output, text=decoder.decode(data[start:end]), logprobs=[entry], finish_reason=None)
        start = end
    yield replace(output, text=decoder.decode(data[start:]), logprobs=logprobs[-1:])
