import shutil
from types import SimpleNamespace

import pytest

from tests.support.lora import ATTENTION, write_lora_adapter
from tests.support.server import running_server
from tests.support.updates import FLAGS, write_trained
from tests.support.waiting import is_idle, wait_until


@pytest.fixture(scope="session")
def files(tiny_model, tmp_path_factory):
    """Three versions of the weights, and three adapters of different ranks and targets, all within `allowed`."""
    allowed = tmp_path_factory.mktemp("allowed")
    weights = [write_trained(allowed / f"weights{seed}", tiny_model, seed) for seed in range(3)]
    configs = [{"r": 2}, {"r": 8}, {"r": 5, "target_modules": ATTENTION[::2]}]
    adapters = [
        write_lora_adapter(allowed / f"adapter{seed}", tiny_model, seed, **config)
        for seed, config in enumerate(configs)
    ]
    flags = [*FLAGS, f"--lora-update-dir={allowed}", f"--weights-update-dir={allowed}", "--max_lora_rank=8"]
    return SimpleNamespace(allowed=allowed, weights=weights, adapters=adapters, flags=flags)


@pytest.fixture(scope="module")
def shared_updated_server(files, tmp_path_factory):
    folder = shutil.copytree(files.weights[0], files.allowed / "first")
    flags = ["--max_loras=2", "--kv_cache_host_cache_size=4M", f"--trace_dir={tmp_path_factory.mktemp('traces')}"]
    with running_server(folder, *files.flags, *flags) as server:
        shutil.rmtree(folder)  # a trainer keeps only its latest checkpoints
        yield server


@pytest.fixture
def server(shared_updated_server):
    """It started with no adapters. Its tests must unload theirs, and may leave any weights."""
    yield shared_updated_server
    print(shared_updated_server.log())
    wait_until(lambda: is_idle(shared_updated_server))
