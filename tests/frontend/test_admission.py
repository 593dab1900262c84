"""Who is refused, and who is displaced, when the queue is full."""

import itertools
import math

import pytest

from steadylm.config.settings import Settings
from steadylm.frontend.pacer import TRITON_BUDGET, Pacer
from steadylm.frontend.request_manager import RequestManager
from steadylm.frontend.request_state import RequestState, SequenceState
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.outputs import AdmittedSequence, StepStarted
from steadylm.protocol.request import ResponseOptions, SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.encoder_cache import VisionCapacity
from steadylm.text.detokenizer import IncrementalDetokenizer
from tests.simulation.world import NO_STOPS, Ledger, Letters


class Caller:
    needs_probes = probed_by_replies = counts_own_refusals = False
    pacer = Pacer(1, TRITON_BUDGET, is_congested=lambda now_s: False)

    def __init__(self):
        self.replies = []
        self.send = self.replies.append


class Queue:
    """Has room for `samples` samples, for `tokens` tokens, and for `image_bytes` of image files."""

    def __init__(self, samples, tokens=100_000, image_bytes=1):
        limits = {"max_queued_image_bytes": image_bytes, "max_image_bytes": image_bytes}
        settings = Settings(max_queued_requests=samples - 1, max_queued_tokens=tokens - 16, **limits)
        capacity = Capacity(1, 16, 16, 4, 4, vision=VisionCapacity(1, 1))
        self.ledger, self._ids = Ledger(), itertools.count()
        self.manager = RequestManager(settings, capacity, self.ledger, [lambda message: None])

    def add(self, user="", priority=50, samples=1, tokens=1, resumed_ids=(), image_bytes=0, **options):
        sequences = []
        for number in itertools.islice(self._ids, samples):
            request = SequenceRequest(number, number, 0, (1,), SamplingParams(), priority=priority, user=user)
            sequences.append(SequenceState(request, 0, IncrementalDetokenizer(Letters(), NO_STOPS, True), (), tokens))
            sequences[-1].charged_image_bytes = image_bytes
            sequences[-1].resume_after(resumed_ids)
        state = RequestState(ResponseOptions(ticket=str(number), **options), sequences, Caller(), "", 0.0, math.inf)
        self.manager.add_request(state)
        return state

    def refuses(self, *args, **options):
        before = self.manager.live()
        with pytest.raises(RequestError, match="the queue is full") as raised:
            self.add(*args, **options)
        return raised.value.code is ErrorCode.OVERLOADED and self.manager.live() == before


def test_the_latest_request_of_the_lowest_priority_gives_way_and_is_told_why():
    queue = Queue(3)
    early, late, usual = queue.add(priority=99), queue.add(priority=99), queue.add()
    urgent = queue.add(priority=1)
    assert queue.manager.live() == [early, usual, urgent]
    (reply,) = late.caller.replies
    error = RequestError.from_wire(reply.error)
    assert (error.code, reply.last) == (ErrorCode.OVERLOADED, True)
    assert "(max_queued_requests is 2), and this request gave way" in str(error)
    assert [queue.ledger.counts[kind] for kind in ("overloaded", "cancelled", "error")] == [1, 1, 0]
    assert queue.refuses("another", priority=100)


def test_an_acknowledged_request_gets_the_error_as_data():
    queue = Queue(2)
    queue.add()
    acknowledged = queue.add(acknowledge=True)
    queue.add(priority=1)
    _, reply = acknowledged.caller.replies
    assert reply.updates[0].error_message.startswith("UNAVAILABLE: the queue is full")


def test_a_flooder_gives_way_until_the_shares_are_similar():
    queue = Queue(20)
    flood = [queue.add("flooder") for _ in range(20)]
    assert queue.refuses("flooder")
    polite = [queue.add("polite") for _ in range(9)]
    assert queue.manager.live() == flood[:11] + polite
    assert queue.refuses("polite")
    assert queue.refuses("flooder")


def test_the_limit_that_is_reached_decides_who_holds_most():
    queue = Queue(20, tokens=1000)
    many = [queue.add("many") for _ in range(10)]
    long = [queue.add("long", tokens=495) for _ in range(2)]
    polite = queue.add("polite", tokens=100)
    assert queue.manager.live() == [*many, long[0], polite]


def test_a_request_that_has_started_here_or_elsewhere_stays():
    queue = Queue(3)
    started, _ = queue.add(samples=2), queue.add(resumed_ids=(3,))
    queue.manager.process_step_started(StepStarted((AdmittedSequence(started.sequences[0].request.id, 0),)))
    assert queue.refuses(priority=1)


def test_nobody_is_displaced_unless_that_makes_enough_room():
    queue = Queue(3)
    kept = [queue.add(priority=priority) for priority in (99, 99, 1)][-1]
    assert queue.refuses(samples=3)
    newcomer = queue.add(samples=2)
    assert queue.manager.live() == [kept, newcomer]


def test_image_bytes_have_a_limit_for_which_only_images_give_way():
    queue = Queue(9, image_bytes=100)
    picture, words = queue.add(priority=99, image_bytes=60), queue.add(priority=99)
    assert queue.refuses(priority=99, image_bytes=41)
    urgent = queue.add(priority=1, image_bytes=41)
    assert queue.manager.live() == [words, urgent]
    assert "(max_queued_image_bytes is 100)" in str(RequestError.from_wire(picture.caller.replies[0].error))
