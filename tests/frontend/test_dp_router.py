import itertools

import pytest

from steadylm.engine.messages import AddSequences
from steadylm.frontend.dp_router import DPRouter
from steadylm.frontend.request_state import SequenceState, SubmitState
from steadylm.protocol.request import SamplingParams, SequenceRequest


class Server:
    def __init__(self, engines):
        self.live, self.sent, self._ids = [], [[] for _ in range(engines)], itertools.count()
        self.router = DPRouter(lambda: self.live, [inbox.append for inbox in self.sent])
        for engine in range(engines):
            self.router.engine_ready(engine)

    def add(self, prompt, samples=1):
        ids = [next(self._ids) for _ in range(samples)]
        requests = (SequenceRequest(each, ids[0], each - ids[0], tuple(prompt), SamplingParams()) for each in ids)
        self.live += (added := [SequenceState(request, 0, None, (), 1) for request in requests])
        self.router.add(added)
        return added[0]

    def crash(self, engine):
        self.sent[engine].clear()
        poison = self.router.engine_lost(engine)
        if poison:
            self.live.remove(poison)
            self.router.remove(poison, 0)
        self.router.reassign_held()
        return poison

    def given(self, engine):
        return [
            each.id for message in self.sent[engine] if isinstance(message, AddSequences) for each in message.siblings
        ]


@pytest.fixture
def server():
    return Server(3)


def test_a_prompts_samples_stay_together_and_its_next_turn_follows_it(server):
    first = server.add(range(100), samples=3)
    others = [server.add(range(start, start + 100)) for start in (200, 400)]
    assert {each.engine for each in (first, *others)} == {0, 1, 2}
    assert server.given(first.engine) == [0, 1, 2]
    assert server.add(range(150)).engine == first.engine


def test_a_lost_engines_samples_go_on_elsewhere_at_once(server):
    samples = [server.add([token]) for token in range(9)]
    server.crash(1)
    assert sorted(server.given(0) + server.given(2)) == list(range(9))
    assert [server.router.load(engine) for engine in range(3)] in ([4, 0, 5], [5, 0, 4])
    assert {sample.submit_state for sample in samples} == {SubmitState.SUBMITTED}


def test_a_poison_request_brings_down_two_engines_at_most(server):
    deadly, crashed = server.add([1]), []
    while not server.crash(engine := deadly.engine):
        crashed.append(engine)
        assert server.add([len(crashed)]).submit_state is SubmitState.SUBMITTED
        server.router.engine_ready(engine)
    assert len({*crashed, engine}) == 2
    assert deadly not in server.live


def test_with_no_engine_left_samples_wait_for_the_first_that_returns(server):
    for engine in range(3):
        server.crash(engine)
    for token in range(4):
        server.add([token])
    server.router.engine_ready(2)
    assert sorted(server.given(2)) == [0, 1, 2, 3]


def test_a_retired_engine_keeps_nothing_and_gets_nothing(server):
    suspect = server.add([1])
    server.crash(suspect.engine)
    server.crash(retired := suspect.engine)
    assert suspect.submit_state is SubmitState.HELD
    server.router.retire(retired)
    assert suspect.submit_state is SubmitState.SUBMITTED
    assert retired not in {server.add([token]).engine for token in range(6)}
