"""Prompts with images under the same bad luck. The cache is small, the tower is slow, and some files are damaged."""

import dataclasses

from steadylm.protocol.images import ImageInput, TokenSpan
from steadylm.scheduler.encoder_cache import VisionCapacity
from steadylm.scheduler.output import EncoderResult
from steadylm.scheduler.prompt_images import prompt_images
from tests.simulation import fake_runner, invariants
from tests.simulation.world import Client, EngineProcess, World

IMAGE_TOKEN = 9
"""It is also an ordinary token, outside the images."""
DAMAGED = b"\0"


def as_seen(request):
    """The request, with a token of its own for each token of each image. It is what the model computes with."""
    prompt = list(request.prompt_ids)
    for image in request.images:
        positions = [position for span in image.spans for position in range(*span)]
        for offset, position in enumerate(positions):
            prompt[position] = 1000 * (1 + image.data[0]) + offset
    return dataclasses.replace(request, prompt_ids=tuple(prompt))


class ImageRunner(fake_runner.Runner):
    """It keeps what the real runner keeps, and checks that each image token finds its features."""

    def __init__(self, capacity, *arguments):
        super().__init__(capacity, *arguments)
        self._vision, self._images, self._outputs, self._jobs = capacity.vision, {}, {}, {}

    def forward(self, plan):
        admissions = []
        for admission in plan.admissions:
            self._images[admission.batch_slot] = prompt_images(admission.request)
            tokens = admission.tokens.copy()
            tokens[: len(admission.request.prompt_ids)] = as_seen(admission.request).prompt_ids
            admissions.append(admission._replace(tokens=tokens))
        for batch_slot, start, end in zip(plan.batch_slots, plan.starts, plan.ends, strict=True):
            for image in self._images[batch_slot]:
                for span in (span for span in image.input.spans if start < span.stop and span.start < end):
                    assert self._outputs[image.key].data == image.input.data, "an image has another's features"
                    assert end >= span.stop or not self._vision.bidirectional, "a bidirectional tile is split"
        forward = super().forward(dataclasses.replace(plan, admissions=tuple(admissions)))
        return forward, self._encode(plan.encoder) if plan.encoder else ()

    def sample(self, plan, forward):
        wait = super().sample(plan, forward[0])
        return lambda: wait()._replace(encoded=forward[1])

    def _encode(self, plan):
        for key in plan.evicted:
            self._outputs.pop(key, None)
        self._jobs = {task.id: self._jobs.get(task.id, task) for task in plan.tasks}
        results = []
        for task in filter(None, list(self._jobs.values())):
            if self._rng.random() < 0.6:
                break
            assert task.key not in self._outputs, "an image is encoded although it is kept"
            if task.image.data != DAMAGED:
                self._outputs[task.key] = task.image
            self._jobs[task.id] = None
            results.append(EncoderResult(task.id, task.key, "damaged" if task.image.data == DAMAGED else ""))
        sizes = [sum(span.stop - span.start for span in image.spans) for image in self._outputs.values()]
        assert len(sizes) <= 1 or sum(sizes) <= self._vision.cache_bytes, "the encoder cache is over its limit"
        return tuple(results)


class ImageClient(Client):
    def _run_alone(self, request):
        return super()._run_alone(as_seen(request))

    def _check(self, error):
        if any(image.data == DAMAGED for image in self.requests[0].images):
            assert not any(self._outputs), "an answer came from a damaged image"
            if error and "could not be encoded" in str(error):
                return
        super()._check(error)


class ImageEngineProcess(EngineProcess):
    """Its step leaves out the invariants that take every running sequence to be able to advance."""

    runner_class = ImageRunner

    def step(self):
        scheduler, counts = self.scheduler, self._counts
        plan, (earlier, _) = self.engine.schedule(), self.engine.in_flight
        assert plan.counts.sum() <= scheduler.capacity.max_num_tokens, "the step is over its budget"
        if scheduler.sequences and not earlier.has_work and not scheduler.cpu_cache.in_flight:
            assert plan.has_work, "nothing advances"
        invariants.check_copies(scheduler)
        invariants.check_adapters(scheduler, plan)
        invariants.check_drafts(scheduler, plan, earlier)
        counts["admitted to wait for an image"] += any(
            each.batch_slot not in plan.batch_slots for each in plan.admissions
        )
        counts["tokens beside the tower"] += bool(len(plan) and plan.encoder and plan.encoder.tasks)
        counts["evictions"] += len(plan.encoder.evicted) if plan.encoder else 0
        counts["preempted with images"] += sum(bool(scheduler.sequences[each].images) for each in plan.preempted)
        for admission in plan.admissions:
            spans = (span for image in admission.request.images for span in image.spans)
            counts["hits inside a tile"] += any(span.start < admission.cached_tokens < span.stop for span in spans)
        if admitted := self.beams.step_started(plan):
            self.outbox.append(admitted)
        self.outbox.append(report := self.beams.complete(*self.engine.launch(plan)))
        self.stats = report.stats
        invariants.check_conservation(scheduler, [self.engine.in_flight[0]])
        invariants.check_windows(scheduler, self.engine.in_flight[0])
        scheduler.overtakers.clear()
        scheduler.fairness_victims.clear()


class ImageWorld(World):
    workload, requests_per_seed, engine_class = "images", 100, ImageEngineProcess

    def _fit_to_model(self):
        vision = VisionCapacity(self._rng.choice([0, 8, 30, 1000]), 1, bidirectional=self._rng.random() < 0.5)
        self._capacity = dataclasses.replace(self._capacity, vision=vision)

    def _new_samples(self, first):
        """Images are in a few fixed places, so that prompts with one prefix often differ only in an image."""
        rng, prompt, images = self._rng, list(first.prompt_ids), []
        size = min(rng.choice([1, 6, 6, 12]), self._capacity.max_tile_tokens)
        position = rng.choice([0, 2, 2, len(prompt)])
        for _ in range(rng.choice([1, 1, 2, 4])):
            data = DAMAGED if rng.random() < 0.02 else bytes([rng.choice([1, 1, 1, 2, 3])])
            starts = range(position, position + (1 + data[0] // 3) * (size + 1), size + 1)
            spans = tuple(TokenSpan(start, start + size) for start in starts)
            if spans[-1].stop > len(prompt) - (prompt[-1] >= fake_runner.VOCAB_SIZE):
                break
            for start, stop in spans:
                prompt[start:stop] = [IMAGE_TOKEN] * size
            images.append(ImageInput(data, data, spans, (1, size)))
            position = spans[-1].stop + rng.choice([0, 3])
        samples, client = super()._new_samples(
            dataclasses.replace(first, prompt_ids=tuple(prompt), images=tuple(images))
        )
        return samples, ImageClient(client.requests, self._capacity.max_seq_len, client._has_stop_string, self._pacer)

    def _count_engines_work(self):
        super()._count_engines_work()
        if stats := self._engine.stats:
            self.counts["images encoded"] += stats.total_images_encoded
            self.counts["images in a prefix hit"] += stats.total_images_in_prefix
            self.counts["encoder cache hits"] += stats.total_encoder_cache_hits
            self.counts["damaged images"] += stats.total_encoder_failures
