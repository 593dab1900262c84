"""`PromptImage`: an image as the scheduler and the model runner know it, by its key and its place in the prompt."""

import hashlib
from typing import NamedTuple

from steadylm.protocol.images import ImageInput
from steadylm.protocol.request import SequenceRequest


class PromptImage(NamedTuple):
    key: bytes
    """The encoder cache's key. It covers the cache salt, because a hit shows in the time that a request takes."""
    start: int
    stop: int
    """The image's tokens are within these positions. There may be text between its tiles."""
    input: ImageInput

    @property
    def num_tokens(self) -> int:
        rows, columns = self.input.grid
        return len(self.input.spans) * rows * columns

    @property
    def prefix_key(self) -> bytes:
        """What the image adds to the prefix cache key of the block in which it starts."""
        return hashlib.sha256(self.key + repr(self.input.spans).encode()).digest()


def prompt_images(request: SequenceRequest) -> tuple[PromptImage, ...]:
    images = []
    for image in request.images:
        identity = request.cache_salt, image.digest, image.grid, len(image.spans)
        key = hashlib.sha256(repr(identity).encode()).digest()
        images.append(PromptImage(key, image.spans[0].start, image.spans[-1].stop, image))
    return tuple(images)
