from steadylm.frontend.dp_router import DPRouter
from steadylm.frontend.request_state import SequenceState, SubmitState
from steadylm.protocol.request import SamplingParams, SequenceRequest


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
