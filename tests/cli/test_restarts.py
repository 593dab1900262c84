from steadylm.cli.restarts import Restarts


def test_only_those_within_the_window_count():
    recent, forgotten = Restarts(2, window_s=60), Restarts(2, window_s=0)
    assert [recent.take() for _ in range(3)] == [True, True, False]
    assert all(forgotten.take() for _ in range(3))
