import math
from concurrent.futures import Future
from unittest.mock import Mock

from steadylm.config.settings import Settings
from steadylm.frontend.dp_router import DPRouter
from steadylm.frontend.request_manager import RequestManager
from steadylm.frontend.request_state import RequestState, SequenceState, SubmitState
from steadylm.protocol.outputs import NO_TOKEN, EngineOutputs, FinishReason, TokenOutput
from steadylm.protocol.request import ResponseOptions, SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity


def test_only_a_sequence_that_crashes_the_engine_alone_is_poison():
    innocent, poison = (SequenceState(SequenceRequest(i, i, 0, (i,), SamplingParams()), 0, None, (), 1) for i in (1, 2))
    live = [innocent, poison]
    router = DPRouter(lambda: live, [lambda message: None])
    for _ in range(2):
        router.engine_ready(0)
        assert router.engine_lost(0) is None

    router.engine_ready(0)
    assert (innocent.submit_state, poison.submit_state) == (SubmitState.HELD, SubmitState.SUBMITTED)
    live.remove(poison)  # it is cancelled, but the engine dies of it before reading that
    router.remove(poison, 0)
    assert innocent.submit_state is SubmitState.SUBMITTED
    assert router.engine_lost(0) is None

    router.engine_ready(0)
    assert router.engine_lost(0) is innocent  # alone, it has no excuse


def test_a_suspect_whose_output_is_being_checked_neither_isolates_the_engine_nor_is_blamed():
    manager, check = RequestManager(Settings(), Capacity(4, 64, 64, 16, 16), Mock(), [Mock()]), Future()
    other, suspect = (
        SequenceState(SequenceRequest(i, i, 0, (i,), SamplingParams()), 0, Mock(stopped_by=None), (), 1) for i in (1, 2)
    )
    suspect.check_output = lambda output_ids: check
    for each in (other, suspect):
        options = ResponseOptions(ticket=str(each.request.id))
        manager.add_request(RequestState(options, [each], Mock(needs_probes=False), "", 0, math.inf))
    for _ in range(2):
        manager.engine_ready()
        manager.engine_lost(0)
    manager.engine_ready()
    assert other.submit_state is SubmitState.HELD

    manager.process_outputs(EngineOutputs((TokenOutput(2, NO_TOKEN, 0, FinishReason.STOP),), Mock()), 0)
    assert other.submit_state is SubmitState.SUBMITTED
    assert not manager.engine_lost(0)
    check.set_result(None)
    manager.tick(0)
    assert (suspect.finish_reason, manager.router.load(0)) == (FinishReason.STOP, 1)


def test_crash_counts_follow_a_retried_request_until_they_expire():
    live, admitted = [], []
    router = DPRouter(lambda: live, [lambda message: None])
    for now_s in (0, 1, 2, 3, 700):
        retry = SequenceState(SequenceRequest(now_s, now_s, 0, (5,), SamplingParams(seed=now_s)), 0, None, (), 1)
        router.engine_ready(0)
        admitted.append(router.crash_history.restore([retry], now_s))
        if admitted[-1]:
            live.append(retry)
            router.add([retry])
            router.engine_lost(0)
            router.remove(live.pop(), now_s)
    assert admitted == [True, True, True, False, True]
