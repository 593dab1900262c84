"""The errors of the dry run when a machine has too few GPUs, cores or bytes for the ranks and engines."""

import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine import dry_run
from steadylm.engine.devices import choose_kernels
from steadylm.system.errors import SetupError


def test_too_few_gpus_are_refused_before_a_weight_is_fetched(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(SetupError, match="dp_size 2 with tp_size 2 needs 4 GPUs in this machine, and torch finds 3"):
        list(dry_run.check_checkpoint(Settings(model=str(tiny_model), dp_size=2, tp_size=2)))


def test_an_engine_that_is_left_without_a_gpu_blames_dp_size(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SetupError, match="dp_size 3 needs 3 GPUs in this machine, and torch finds none for this"):
        choose_kernels(Checkpoint.open(tiny_model), Settings(device="cuda", dp_size=3))


def test_on_a_cpu_each_engine_counts_for_a_copy_of_the_weights(tiny_model, monkeypatch):
    needed = []
    monkeypatch.setattr(dry_run, "check_weights_fit", lambda size, free: needed.append(size))
    for engines in (1, 3):
        list(dry_run.check_checkpoint(Settings(model=str(tiny_model), device="cpu", dp_size=engines)))
    assert needed[1] == 3 * needed[0] > 0
