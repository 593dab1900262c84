"""Fixtures for the whole suite.

A server is slow to start, so the tests share two: `server` and `tiny_server`. Every test must leave them idle.
"""

import math
import os
from concurrent import futures
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL, Settings
from steadylm.runner import encoder_runner
from tests.support.on_card import pytest_runtest_setup  # noqa: F401
from tests.support.server import running_server
from tests.support.waiting import is_idle, wait_until

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

REPOSITORY = Path(__file__).parent.parent / "model_repository"


@pytest.fixture(scope="session")
def real_model():
    """The folder of the SmolLM2-135M-Instruct checkpoint."""
    return open_checkpoint(DEFAULT_MODEL, weights=True).folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import write_tiny_model  # it imports triton, which must come after the variable above

    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def engines(tiny_model):
    """Makes engines of the tiny model in the test's own process."""
    from tests.support.engines import EngineFactory

    return EngineFactory(tiny_model)


@pytest.fixture(scope="module")
def compiler(tiny_model):
    """Compiles grammars for the tiny model's vocabulary."""
    from steadylm.text.structured_output.matcher import GrammarCompiler
    from steadylm.text.tokenizer import ModelTokenizer

    return GrammarCompiler(ModelTokenizer.load(Settings(model=str(tiny_model))).tokenizer_info())


@pytest.fixture(scope="session")
def shared_server():
    with running_server("--model-repository", REPOSITORY, "--kv_cache_max_tokens=16384") as server:
        yield server


@pytest.fixture(scope="session")
def shared_tiny_server(tiny_model):
    flags = ["--kv_cache_max_tokens=1024", "--kv_cache_tokens_per_block=8", "--max_batch_size=8", "--max_num_tokens=40"]
    with running_server(tiny_model, *flags, "--max_queued_requests=128", "--stream_interval=1") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A server that runs the committed model repository, with real weights.

    Each token takes long enough that a test can cancel a request in mid-generation.
    """
    yield shared_server
    print(shared_server.log())  # shown if the test has failed
    wait_until(lambda: is_idle(shared_server))


@pytest.fixture
def tiny_server(shared_tiny_server):
    """A server of a tiny model with random weights and a SentencePiece tokenizer.

    Its batch and KV cache are so small that requests queue and are preempted.
    """
    yield shared_tiny_server
    print(shared_tiny_server.log())
    wait_until(lambda: is_idle(shared_tiny_server))


@pytest.fixture
def untimed_encoder(monkeypatch):
    """Images are preprocessed at once, and only the budget ends a step's stages. So no schedule depends on timing."""

    class WaitingExecutor(futures.ThreadPoolExecutor):
        def submit(self, *arguments):
            futures.wait([future := super().submit(*arguments)])
            return future

    monkeypatch.setattr(
        encoder_runner, "futures", SimpleNamespace(ThreadPoolExecutor=WaitingExecutor, wait=futures.wait)
    )
    monkeypatch.setattr(encoder_runner, "_MAX_STEP_S", math.inf)
