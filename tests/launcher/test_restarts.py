from steadylm.launcher.restart_budget import RestartBudget


def test_only_those_within_the_window_count():
    recent, forgotten = RestartBudget(2, window_s=60), RestartBudget(2, window_s=0)
    assert [recent.take() for _ in range(3)] == [True, True, False]
    assert all(forgotten.take() for _ in range(3))
