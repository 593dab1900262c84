"""The runner as a GPU uses it, without one."""

import contextlib
import dataclasses
import random
from collections import deque

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder, load_engine
from steadylm.kernels.reference import ReferenceKernels
from steadylm.runner import kv_cache
from steadylm.runner.device import Device
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.speculation import DraftModelPlanner, NGramPlanner, SpecDecodeConfig
from steadylm.text.structured_output.grammar import build_grammar
from tests.support.engines import EngineFactory, make_request, run_requests


def every_feature(compiler, max_tokens):
    sampled = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 2**64 - 1, "num_top_tokens": 2}
    penalised = {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.2,
        "logit_bias_ids": (4, 5),
        "logit_bias_values": (9.0, 8.0),
    }
    return [
        make_request(range(20, 31), max_tokens=max_tokens, return_prompt_scores=True),
        make_request(
            [7],
            max_tokens=max_tokens - 1,
            bad_words=((4, 4),),
            min_tokens=2,
            stop_token_ids=(5,),
            **sampled,
            **penalised,
        ),
        make_request(
            [8, 9], max_tokens=max_tokens, grammar=build_grammar(compiler, "regex", "[0-9]{2}"), stop_token_ids=(2,)
        ),
    ]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_tiny_model_generates_the_references_tokens_through_the_whole_gpu_path(tiny_model, compiler, kv_cache_dtype):
    """The path has the profiling run, the Triton kernels, padded graphs and overlap, as `load_engine` chooses them."""
    requests = every_feature(compiler, max_tokens=4)
    settings = Settings(device="cpu", max_batch_size=3, max_num_tokens=4, max_seq_len=16, kv_cache_tokens_per_block=4)
    settings = dataclasses.replace(settings, cuda_graph_batch_sizes=(3,), kv_cache_dtype=kv_cache_dtype)
    (_, ours), (_, reference) = (
        load_engine(Checkpoint.open(tiny_model), dataclasses.replace(settings, kernels=kernels), print)
        for kernels in ("triton", "reference")
    )
    assert (ours._overlap, reference._overlap) == (True, False)
    assert [(shape.tokens, shape.is_decode) for shape in ours.runner._passes[None]._graphs] == [(4, False), (3, True)]
    expected = run_requests(reference, *requests, compiler=compiler)[0]
    approximate = [[(token, pytest.approx(logprob, abs=1e-3)) for token, logprob in each] for each in expected]
    assert run_requests(ours, *requests, compiler=compiler)[0] == approximate


@pytest.mark.long
def test_drafts_change_no_bit_through_the_whole_gpu_path(tiny_model):
    """The profiling run is skipped, because it is slow in the interpreter."""
    biased = {"logit_bias_ids": (4,), "logit_bias_values": (30.0,)}
    requests = [make_request([4, 4], max_tokens=4, **biased), make_request([7], max_tokens=3, temperature=0.9)]
    settings = Settings(device="cpu", kernels="triton", deterministic=True, use_cuda_graph=False)
    answers = []
    for kind in (None, "NGram", "DraftTarget"):
        chosen = dataclasses.replace(settings, speculative_decoding_type=kind, speculative_model=str(tiny_model))
        engine = EngineBuilder.load(Checkpoint.open(tiny_model), chosen).build(Capacity(2, 16, 8, 64, 4))
        outputs, stats = run_requests(engine, *requests)
        answers.append(outputs)
        assert (engine._overlap, stats.total_accepted_tokens > 0) == (True, kind is not None)
    assert answers[1:] == [answers[0]] * 2


def test_overlap_changes_no_bit_of_any_feature(engines, compiler):
    requests = every_feature(compiler, max_tokens=30)
    plain, overlapped = engines.new(token_budget=5), engines.new(token_budget=5, overlap=True, graphs=(4,))
    assert (
        run_requests(overlapped, *requests, compiler=compiler)[0]
        == run_requests(plain, *requests, compiler=compiler)[0]
    )


def test_padding_touches_no_block_of_the_pool_and_no_batch_slot(engines):
    engine = engines.new(batch_slots=4, blocks=4, block_size=8, graphs=(4,))
    run_requests(engine, make_request([5, 6], max_tokens=5))
    written = [
        each.flatten(1).any(1).tolist()
        for layer_cache in engine.runner.kv_cache.layer_caches
        for each in layer_cache.cache
    ]
    assert written == [[True, False, False, False, True]] * len(written)  # the request's, and the spare one
    assert engine.runner.input_batch.lengths.tolist() == [6, 0, 0, 0, 0]


class Blind(Device):
    """Tensors on torch's meta device have no values. So whatever would make a GPU synchronise fails here."""

    def __init__(self):
        self.uploaded, self.downloaded = [], []

    def upload(self, values):
        self.uploaded.append(values.nbytes)
        return super().upload(values).to("meta")

    def download(self, tensor):
        self.downloaded.append(tensor.nbytes)
        return super().download(torch.full(tensor.shape, 7, dtype=tensor.dtype))


class ShapesOnly(ReferenceKernels):
    """The kernels' own tests show that they wait for nothing."""

    def attend(self, qkv, batch, cache, heads, scale, window, options):
        return qkv[:, : heads.query * heads.size]

    def uniforms(self, seeds, samples, positions):
        return seeds.float()

    def sample(self, logits, draws):
        return logits.argmax(1)


class NoStrayCopies(TorchDispatchMode):
    """An operation that mixes devices copies from the host, and waits for the GPU to do so."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [each for each in torch.utils._pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
        assert len({tensor.device for tensor in tensors}) <= 1, operation
        return operation(*args, **kwargs or {})


def test_a_step_waits_for_nothing_and_moves_only_what_is_new(tiny_model, compiler):
    engines, device = EngineFactory(tiny_model, ShapesOnly(torch.device("meta"))), Blind()
    with NoStrayCopies():
        run_requests(
            engines.new(token_budget=5, overlap=True, graphs=(2,), device=device),
            *every_feature(compiler, 4),
            compiler=compiler,
        )

    engine = engines.new(overlap=True, graphs=(4,), device=device, block_size=64)
    for fields in ({}, {"temperature": 1.0}, {"presence_penalty": 1.0}):
        engine.scheduler.add(make_request([5], return_log_probs=False, **fields))
    for _ in range(3):
        device.uploaded, device.downloaded = [], []
        engine.step()
    assert (device.uploaded, device.downloaded) == ([], [3 * 8])


@pytest.mark.parametrize("drafter", [NGramPlanner(2, True), DraftModelPlanner(512)], ids=["NGram", "DraftTarget"])
def test_drafts_reach_the_host_only_by_downloads(tiny_model, compiler, drafter):
    engines = EngineFactory(tiny_model, ShapesOnly(torch.device("meta")))
    draft_model = engines.model if isinstance(drafter, DraftModelPlanner) else None
    engine = engines.new(
        overlap=True, device=Blind(), speculation=SpecDecodeConfig(drafter, 2, 4, 0.2), draft_model=draft_model
    )
    with NoStrayCopies():
        _, stats = run_requests(engine, *every_feature(compiler, 6), compiler=compiler)
    assert stats.total_accepted_tokens > 0


class SlowBus(Device):
    """What is set aside really runs later: when a mark after it is waited for, or by chance when one is asked about."""

    def __init__(self):
        self.pending, self._rng, self._aside = deque(), random.Random(0), False

    def allocate_host_memory(self, size):
        return torch.full([size], 255, dtype=torch.uint8)  # NaN

    def record_event(self):
        if not self._aside:
            return super().record_event()
        bus, passed = self, []
        self.pending.append(lambda: passed.append(True))

        class Mark:
            def query(self):
                while bus.pending and bus._rng.random() < 0.7:
                    bus.pending.popleft()()
                return bool(passed)

            def synchronize(self):
                while not passed:
                    bus.pending.popleft()()

        return Mark()

    def wait_event(self, mark):
        mark.synchronize()

    @contextlib.contextmanager
    def copy_stream(self):
        pending = self.pending

        class Deferring(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                if not operation._schema.is_mutable:
                    return operation(*args, **kwargs or {})
                pending.append(lambda: operation(*args, **kwargs or {}))
                return args[0]

        self._aside = True
        with Deferring():
            yield
        self._aside = False


def test_late_copies_through_a_small_staging_buffer_spoil_nothing(engines, monkeypatch):
    monkeypatch.setattr(kv_cache, "_STAGING_BYTES", 2 * 4 * 704)  # two blocks
    monkeypatch.setattr(kv_cache, "_SLAB_BYTES", 5 * 4 * 704)
    rng = random.Random(0)
    prefixes = [rng.choices(range(3, 400), k=21) for _ in range(5)]
    requests = [make_request(rng.choice(prefixes) + rng.choices(range(3, 400), k=2), max_tokens=3) for _ in range(40)]
    expected, _ = run_requests(engines.new(), *requests)
    _, without = run_requests(engines.new(blocks=16, block_size=4, overlap=True), *requests)
    outputs, stats = run_requests(
        engines.new(blocks=16, block_size=4, overlap=True, cpu_blocks=22, device=SlowBus()), *requests
    )
    assert outputs == expected
    assert stats.total_reused_blocks > without.total_reused_blocks + 20
