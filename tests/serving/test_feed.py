from steadylm.core.request import Sampling, SequenceRequest
from steadylm.serving.call import Place, Sample
from steadylm.serving.feed import Feed


def test_only_a_sample_that_had_the_engine_to_itself_is_convicted():
    innocent, deadly = (Sample(SequenceRequest(i, i, 0, (i,), Sampling()), 0, None, (), 1) for i in (1, 2))
    live = [innocent, deadly]
    feed = Feed(lambda: live, lambda message: None)
    for _ in range(2):
        feed.engine_ready()
        assert feed.engine_lost(0) is None

    feed.engine_ready()
    assert (innocent.place, deadly.place) == (Place.HELD, Place.SUBMITTED)
    live.remove(deadly)  # it is cancelled, but the engine dies of it before reading that
    feed.remove(deadly)
    assert innocent.place is Place.SUBMITTED
    assert feed.engine_lost(0) is None

    feed.engine_ready()
    assert feed.engine_lost(0) is innocent  # alone, it has no excuse
