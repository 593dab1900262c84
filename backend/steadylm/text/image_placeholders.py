"""Replaces the placeholder that stands for each image in a prompt's text with the text of all that image's tokens."""

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr
from steadylm.text.chat_markers import RenderedChat


class ImageTexts(NamedTuple):
    placeholder: str
    """What a chat template writes for an image, such as `<image>`."""
    expansions: Sequence[str]
    """For each of a request's images, the text that takes its placeholder's place."""


NO_IMAGES = ImageTexts("", ())


def expand_placeholders(prompt: RenderedChat, images: ImageTexts, field: str) -> RenderedChat:
    """A placeholder within one of the prompt's literals is a client's text, and stays. Errors blame `field`."""
    if not images.expansions:
        return prompt
    matches = re.finditer(re.escape(images.placeholder), prompt.text)
    found = [match for match in matches if not prompt.is_literal(*match.span())]
    if len(found) != len(images.expansions):
        problem = f"has {len(found)} of the placeholder {short_repr(images.placeholder)}"
        raise RequestError.invalid(field, f"{problem}, and needs one for each of {len(images.expansions)} images")
    pieces, copied, shifts = [], 0, [0]  # how far the text has moved after each placeholder
    for match, index in zip(found, prompt.image_order, strict=True):
        pieces += [prompt.text[copied : match.start()], images.expansions[index]]
        copied = match.end()
        shifts.append(shifts[-1] + len(images.expansions[index]) - len(images.placeholder))
    starts, literals = [match.start() for match in found], []
    for literal in prompt.literals:
        shift = shifts[bisect.bisect_left(starts, literal.start)]
        literals.append(range(literal.start + shift, literal.stop + shift))
    return prompt._replace(text="".join(pieces) + prompt.text[copied:], literals=literals)
