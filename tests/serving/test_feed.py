from steadylm.core.request import Sampling, SequenceRequest
from steadylm.serving.call import Place, Sample
from steadylm.serving.feed import Feed


def test_only_a_sample_that_had_the_engine_to_itself_is_convicted():
    innocent, deadly = (Sample(SequenceRequest(i, i, 0, (i,), Sampling()), 0, None, (), 1) for i in (1, 2))
    live = [innocent, deadly]
    feed = Feed(lambda: live, lambda message: None)
    for _ in range(2):
        feed.engine_ready()
        assert feed.engine_lost() is None

    feed.engine_ready()
    assert (innocent.place, deadly.place) == (Place.HELD, Place.SUBMITTED)
    live.remove(deadly)  # it is cancelled, but the engine dies of it before reading that
    feed.remove(deadly, 0)
    assert innocent.place is Place.SUBMITTED
    assert feed.engine_lost() is None

    feed.engine_ready()
    assert feed.engine_lost() is innocent  # alone, it has no excuse


def test_strikes_follow_a_request_that_gives_up_and_retries_but_not_for_ever():
    live, admitted = [], []
    feed = Feed(lambda: live, lambda message: None)
    for now_s in (0, 1, 2, 3, 700):
        retry = Sample(SequenceRequest(now_s, now_s, 0, (5,), Sampling(seed=now_s)), 0, None, (), 1)
        feed.engine_ready()
        admitted.append(feed.recall([retry], now_s))
        if admitted[-1]:
            live.append(retry)
            feed.add([retry])
            feed.engine_lost()
            feed.remove(live.pop(), now_s)
    assert admitted == [True, True, True, False, True]
