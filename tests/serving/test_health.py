import pytest

from steadylm.core.errors import EngineFault
from steadylm.core.settings import Settings
from steadylm.serving.health import Health


def test_a_short_restart_is_not_ill_health_but_a_stall_is():
    health = Health(Settings(stall_timeout_s=10), 0)
    assert health.may_restart(1, convicted=False)
    health.engine_ready(5)
    assert health.is_progressing(9)
    health.check(14)
    assert not health.is_progressing(14)
    with pytest.raises(EngineFault, match="no progress for 10 s"):
        health.check(16)


@pytest.mark.parametrize(("lasts_s", "convicted", "allowed"), [(59, False, 2), (60, False, 5), (1, True, 5)])
def test_only_unexplained_failures_in_a_row_use_up_the_restarts(lasts_s, convicted, allowed):
    health, verdicts = Health(Settings(max_engine_restarts=2), 0), []
    for start_s in range(0, 500, 100):
        health.engine_ready(start_s)
        health.worked(start_s + lasts_s)
        verdicts.append(health.may_restart(start_s + lasts_s, convicted))
    assert verdicts == [True] * allowed + [False] * (5 - allowed)


def test_an_engine_that_dies_of_every_request_uses_up_the_restarts():
    health = Health(Settings(max_engine_restarts=5), 0)
    verdicts = [health.may_restart(death, convicted=death % 3 == 2) for death in range(9)]
    assert verdicts == [True] * 7 + [False] * 2


def test_idleness_is_not_health_without_an_engine():
    health = Health(Settings(stall_timeout_s=10), 0)
    health.idled(20)
    assert not health.is_progressing(20)
