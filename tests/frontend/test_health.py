import pytest

from steadylm.config.settings import Settings
from steadylm.frontend.dispatcher import EngineHealth
from steadylm.system.errors import EngineFault


def test_a_short_restart_is_not_ill_health_but_a_stall_is():
    health = EngineHealth(Settings(stall_timeout_s=10), 0)
    assert health.may_restart(1, found_poison=False)
    health.on_ready(5)
    assert health.is_progressing(9)
    health.check_stall(14)
    assert not health.is_progressing(14)
    with pytest.raises(EngineFault, match="no progress for 10 s"):
        health.check_stall(16)


@pytest.mark.parametrize(("lasts_s", "found_poison", "allowed"), [(59, False, 2), (60, False, 5), (1, True, 5)])
def test_only_unexplained_failures_in_a_row_use_up_the_restarts(lasts_s, found_poison, allowed):
    health, verdicts = EngineHealth(Settings(max_engine_restarts=2), 0), []
    for start_s in range(0, 500, 100):
        health.on_ready(start_s)
        health.on_step(start_s + lasts_s)
        verdicts.append(health.may_restart(start_s + lasts_s, found_poison))
    assert verdicts == [True] * allowed + [False] * (5 - allowed)


def test_an_engine_that_dies_of_every_request_uses_up_the_restarts():
    health = EngineHealth(Settings(max_engine_restarts=5), 0)
    verdicts = [health.may_restart(death, found_poison=death % 3 == 2) for death in range(9)]
    assert verdicts == [True] * 7 + [False] * 2


def test_idleness_is_not_health_without_an_engine():
    health = EngineHealth(Settings(stall_timeout_s=10), 0)
    health.on_idle(20)
    assert not health.is_progressing(20)
