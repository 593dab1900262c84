import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.faults import CANARY, NAN_TOKEN
from tests.support.server import running_server
from tests.support.triton import get_response, tokens_and_logprobs
from tests.support.waiting import is_idle, wait_until


@pytest.fixture(scope="session")
def canary(shared_tiny_server):
    """The tokens and logprobs that any server of the tiny model must return for `CANARY`, under any load or fault."""
    return tokens_and_logprobs([get_response(shared_tiny_server, **CANARY)])


@pytest.fixture(scope="package")
def shared_faulty_server(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("faulty") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][NAN_TOKEN] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    (folder / "sitecustomize.py").write_text("from tests.support.faults import install_faults\ninstall_faults()\n")
    flags = ["--stall_timeout_s=4", "--max_engine_restarts=20", "--max_batch_size=8", "--kv_cache_tokens_per_block=4"]
    flags += ["--disable_overlap_scheduler=false"]  # as on a GPU
    environment = {"PYTHONPATH": f"{folder}:{os.getcwd()}", "OUT_OF_MEMORY_FLAG": str(folder / "exhausted")}
    with running_server(folder, *flags, environment=environment) as server:
        yield server


@pytest.fixture
def faulty_server(shared_faulty_server):
    """A server of the tiny model in which certain prompt tokens trigger faults. `tests/support/faults.py` has them."""
    yield shared_faulty_server
    wait_until(lambda: is_idle(shared_faulty_server))
