"""`EncoderCache`: which images the vision tower encodes next, and which of its outputs are kept.

A sequence is admitted before its images are encoded, because only then is its prefix hit known, and an image inside
that is never needed. Its prefill stops in front of the first image that is not ready, and other sequences go on.

A sequence holds nothing here. What it needs follows from its position, and is worked out anew in every step. So cancels
and preemptions have nothing to release. An output can be evicted as soon as the step that reads it has been planned,
because the model runner takes the plans in order.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from steadylm.protocol.outputs import NO_TOKEN, FinishReason, SchedulerStats, TokenOutput
from steadylm.scheduler.output import Admission, EncoderPlan, EncoderResult, EncoderTask
from steadylm.scheduler.prompt_images import PromptImage, prompt_images
from steadylm.scheduler.sequence import Sequence

_MAX_TASKS = 2
"""While one image is encoded, the next is decoded and resized. This bounds the pixels in memory."""


class VisionCapacity(NamedTuple):
    cache_bytes: int
    """The limit on the tower's outputs. An image that exceeds it alone is still served, and is then the only one."""
    token_bytes: int
    """The size of the output for one image token."""
    bidirectional: bool = False
    """See `VisionEncoder.bidirectional`."""


class EncoderCache:
    def __init__(self, capacity: VisionCapacity) -> None:
        self._capacity = capacity
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # of the outputs and the tasks, least recently used first
        self._tasks: dict[bytes, EncoderTask] = {}  # in the order in which they run
        self._task_ids, self._used_bytes = itertools.count(), 0
        self._num_images = self._num_in_prefix = self._num_hits = self._num_encoded = self._num_failures = 0

    def limit_chunk(self, sequence: Sequence, count: int) -> int:
        """Shortens a chunk so that it needs no image that is not ready, and does not end inside a bidirectional tile.

        The result may be 0.
        """
        start, end = sequence.num_computed, sequence.num_computed + count
        for image in _images_ahead(sequence):
            if not self._is_ready(image):
                end = min(end, image.start)
            elif self._capacity.bidirectional:
                end = next((span.start for span in image.input.spans if span.start < end < span.stop), end)
        return max(end - start, 0)

    def next_whole_tile(self, running: list[Sequence], max_num_tokens: int) -> tuple[Sequence, int] | None:
        """Finds the most urgent sequence that stands at a bidirectional tile, and returns the tile's remaining tokens.

        Those are planned before all else, because a fair part of a busy step might never be enough for them. Only the
        sequences ahead in `running` keep their token, and the others may have to skip the step.
        """
        if not self._capacity.bidirectional:
            return None
        for num_ahead, sequence in enumerate(running):
            if sequence.images and (image := next(_images_ahead(sequence), None)) and self._is_ready(image):
                position, spans = sequence.num_computed, image.input.spans
                count = next((span.stop - position for span in spans if span.start <= position < span.stop), 0)
                if 1 < count <= max_num_tokens - num_ahead:
                    return sequence, count
        return None

    def plan(self, running: Iterable[Sequence], admissions: Iterable[Admission], num_tokens: int) -> EncoderPlan | None:
        """Call it once the step's chunks are planned. `running` has the most urgent sequence first."""
        self._count_lookups(admissions)
        wanted, evicted = self._wanted(running), []
        for key in [key for key in self._tasks if key not in wanted]:
            self._remove(key)
            evicted.append(key)  # a step in flight may have finished it
        for key, image in wanted.items():
            if key in self._sizes:
                self._sizes.move_to_end(key)
            elif len(self._tasks) < _MAX_TASKS:
                self._tasks[key] = EncoderTask(next(self._task_ids), key, image.input)
                self._sizes[key] = self._size(image)
                self._used_bytes += self._sizes[key]
        while self._used_bytes > self._capacity.cache_bytes and (oldest := next(iter(self._sizes))) not in wanted:
            self._remove(oldest)
            evicted.append(oldest)
        return EncoderPlan(tuple(self._tasks.values()), tuple(evicted), num_tokens) if self._tasks or evicted else None

    def complete(self, results: Iterable[EncoderResult]) -> None:
        """It ignores the result of a task that has been given up since, or that it has seen before."""
        for result in results:
            if (task := self._tasks.get(result.key)) and task.id == result.task_id:
                if result.error:
                    self._remove(result.key)
                    self._num_failures += 1
                else:
                    del self._tasks[result.key]
                    self._num_encoded += 1

    def with_stats(self, stats: SchedulerStats) -> SchedulerStats:
        return replace(
            stats,
            encoding=len(self._tasks),
            encoder_cache_bytes=self._used_bytes,
            total_images=self._num_images,
            total_images_in_prefix=self._num_in_prefix,
            total_encoder_cache_hits=self._num_hits,
            total_images_encoded=self._num_encoded,
            total_encoder_failures=self._num_failures,
        )

    def _wanted(self, running: Iterable[Sequence]) -> dict[bytes, PromptImage]:
        """The images to have in the cache: each sequence's next one, and then the later ones, as far as they fit.

        The most urgent sequence's next image always fits, so that sequence always advances.
        """
        ahead = [list(_images_ahead(sequence)) for sequence in running if sequence.images]
        firsts = (images[0] for images in ahead if images)
        later = (image for images in ahead for image in images[1:])
        wanted: dict[bytes, PromptImage] = {}
        room = self._capacity.cache_bytes
        for image in itertools.chain(firsts, later):
            if image.key not in wanted:
                room -= self._size(image)
                if room < 0 and wanted:
                    break
                wanted[image.key] = image
        return wanted

    def _count_lookups(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            has_output = len(admission.settled_tokens) > len(admission.request.prompt_ids)
            if has_output:  # it resumes, or is a beam's later step
                continue
            for image in prompt_images(admission.request):
                self._num_images += 1
                if image.stop <= admission.cached_tokens:
                    self._num_in_prefix += 1
                elif image.key in self._sizes:
                    self._num_hits += 1

    def _is_ready(self, image: PromptImage) -> bool:
        return image.key in self._sizes and image.key not in self._tasks

    def _size(self, image: PromptImage) -> int:
        return image.num_tokens * self._capacity.token_bytes

    def _remove(self, key: bytes) -> None:
        self._used_bytes -= self._sizes.pop(key)
        self._tasks.pop(key, None)


def failed_sequences(running: Iterable[Sequence], results: Iterable[EncoderResult]) -> list[TokenOutput]:
    """The last output of each sequence that needs an image which could not be encoded."""
    errors = {result.key: result.error for result in results if result.error}
    outputs = []
    for sequence in running if errors else ():
        if image := next((each for each in _images_ahead(sequence) if each.key in errors), None):
            error = f"Image {sequence.images.index(image) + 1} could not be encoded: {errors[image.key]}."
            outputs.append(TokenOutput(sequence.id, NO_TOKEN, 0.0, FinishReason.ERROR, error=error))
    return outputs


def _images_ahead(sequence: Sequence) -> Iterator[PromptImage]:
    return (image for image in sequence.images if image.stop > sequence.num_computed)
