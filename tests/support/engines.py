"""Builds and runs engines inside the test's own process, without a server."""

import itertools
from unittest import mock

import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.engine.engine import Engine
from steadylm.models.architectures import load_model
from steadylm.models.mtp import MTPModel
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.runner.cuda_graphs import NO_GRAPHS, GraphConfig
from steadylm.runner.device import open_device
from steadylm.runner.kv_cache import choose_kv_cache_groups, snapshot_blocks
from steadylm.runner.model_runner import ModelRunner
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.spec import attention_groups
from steadylm.scheduler.scheduler import Scheduler
from steadylm.spec_decode.draft_model import DraftModelProposer
from steadylm.spec_decode.mtp import MTPProposer
from tests.support.capturable_kernels import CapturableCpuKernels

_ids = itertools.count()


def make_request(prompt_ids, sample=0, bad_words=(), grammar=None, **sampling):
    sampling = SamplingParams(**{"seed": 0, "max_tokens": 12, "return_log_probs": True} | sampling)
    return SequenceRequest(next(_ids), 0, sample, tuple(prompt_ids), sampling, bad_words, grammar=grammar)


class EngineFactory:
    """Makes engines that share one loaded model."""

    vision = None

    def __init__(self, folder, kernels=None, **options):
        self.kernels = kernels or CapturableCpuKernels(threads=2)
        self.model = load_model(Checkpoint.open(folder), self.kernels, **options)

    def new(
        self,
        batch_slots=8,
        token_budget=256,
        blocks=64,
        block_size=16,
        cpu_blocks=0,
        overlap=False,
        graphs=(),
        kv_dtype=None,
        device=None,
        speculation=None,
        draft_model=None,
        windows=(),
        encoder_cache_bytes=2**20,
    ):
        """Builds an engine. `blocks` and `cpu_blocks` are counts for each KV cache group.

        `graphs` lists the batch sizes of the decode graphs. If it is not empty, the other steps get graphs for two
        token buckets, and drafting gets graphs too.
        """
        draft_specs = draft_model.kv_cache_specs if draft_model else ()
        groups = attention_groups(*windows) or choose_kv_cache_groups(self.model.kv_cache_specs, draft_specs)
        pool, host = blocks * len(groups), cpu_blocks * len(groups)
        kv_dtype = kv_dtype or self.kernels.kv_dtype
        vision = self.vision and self.vision.capacity(self.model, self.kernels.dtype, encoder_cache_bytes)
        snapshot = snapshot_blocks(self.model.kv_cache_specs, block_size, kv_dtype, groups)
        capacity = Capacity(
            batch_slots,
            token_budget,
            512,
            pool,
            block_size,
            host,
            groups=groups,
            snapshot_blocks=snapshot,
            vision=vision,
        ).fit_max_seq_len()
        proposer = DraftModelProposer(draft_model, self.model) if draft_model else None
        if isinstance(self.model, MTPModel):
            proposer = MTPProposer(self.model)
        device = device or open_device(self.kernels.device)
        runner = ModelRunner(
            self.model,
            self.kernels,
            device,
            capacity,
            kv_dtype,
            GraphConfig(graphs, True, (min(token_budget // 2, 12), min(token_budget, 48)), batch_slots, 48, batch_slots)
            if graphs
            else NO_GRAPHS,
            proposer,
            vision=self.vision and self.vision.for_runner(self.model),
        )
        return Engine(Scheduler(capacity, speculation=speculation), runner, overlap)


def run_to_end(engine, requests, compiler=None):
    """Returns every output of each request, without its id, and the last step's statistics."""
    outputs = {request.id: [] for request in requests}
    for each in requests:
        engine.scheduler.add(each, compiler.create_matcher(each.grammar, each.output_ids) if each.grammar else None)
    while engine.has_work:
        report = engine.step()
        for output in report.outputs:
            outputs[output.sequence_id].append(output._replace(sequence_id=0))
    return list(outputs.values()), report.stats


def run_requests(engine, *requests, compiler=None):
    """Runs requests to their end. Returns the (token, logprob) pairs of each, and the last step's statistics."""
    outputs, stats = run_to_end(engine, requests, compiler)
    return [[(output.token, output.logprob) for output in each] for each in outputs], stats


def run_with_logits(engine, request):
    """Runs one request. Returns its output tokens, and the logits that each was sampled from."""
    forward, logits = engine.runner.forward, []

    def keeping(plan):
        result = forward(plan)
        logits.extend(() if result.logits is None else result.logits.cpu().clone())
        return result

    with mock.patch.object(engine.runner, "forward", keeping):
        (output,), _ = run_requests(engine, request)
    return [token for token, _ in output], torch.stack(logits)
