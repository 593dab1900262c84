"""The engine in this process."""

import itertools
from unittest import mock

import torch

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.request import Sampling, SequenceRequest
from steadylm.engine.engine import Engine
from steadylm.models.architectures import load_model
from steadylm.runner.device import open_device
from steadylm.runner.graphs import NO_GRAPHS, GraphConfig
from steadylm.runner.layout import table_windows
from steadylm.runner.runner import Runner
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.scheduler import Scheduler
from tests.support.capturing import CapturableCpuKernels

_ids = itertools.count()


def request(prompt_ids, sample=0, bad_words=(), grammar="", **sampling):
    sampling = Sampling(**{"seed": 0, "max_tokens": 12, "return_log_probs": True} | sampling)
    return SequenceRequest(next(_ids), 0, sample, tuple(prompt_ids), sampling, bad_words, grammar=grammar)


class Engines:
    """Makes engines that share one loaded model."""

    def __init__(self, folder, kernels=None, **options):
        self.kernels = kernels or CapturableCpuKernels(threads=2)
        self.model = load_model(Checkpoint.open(folder), self.kernels, **options)

    def new(
        self,
        rows=8,
        budget=256,
        blocks=64,
        block_size=16,
        host_blocks=0,
        overlap=False,
        graphs=(),
        kv_dtype=None,
        device=None,
        speculation=None,
        draft_model=None,
        windows=None,
    ):
        """`blocks` and `host_blocks` are for each block table.

        `graphs` has the decode graphs' batch sizes. With any, other steps get two token buckets, and drafts get graphs.
        """
        windows = windows or table_windows(self.model.cache_layers, draft_model.cache_layers if draft_model else ())
        pool, host = blocks * len(windows), host_blocks * len(windows)
        capacity = Capacity(rows, budget, 512, pool, block_size, host, windows=windows).fitted()
        device = device or open_device(self.kernels.device)
        runner = Runner(
            self.model,
            self.kernels,
            device,
            capacity,
            kv_dtype or self.kernels.kv_dtype,
            GraphConfig(graphs, True, (min(budget // 2, 12), min(budget, 48)), rows, 48, rows) if graphs else NO_GRAPHS,
            draft_model=draft_model,
        )
        return Engine(Scheduler(capacity, speculation=speculation), runner, overlap)


def run(engine, *requests, compiler=None):
    """Each request's tokens with their log-probabilities, and the last step's statistics."""
    outputs = {request.id: [] for request in requests}
    for each in requests:
        engine.scheduler.add(each, compiler.matcher(each.grammar, each.output_ids) if each.grammar else None)
    while engine.has_work:
        report = engine.step()
        for output in report.outputs:
            outputs[output.sequence_id].append((output.token, output.log_prob))
    return list(outputs.values()), report.stats


def run_with_logits(engine, request):
    """Its tokens, and the logits that each was drawn from."""
    forward, logits = engine.runner.forward, []

    def keeping(plan):
        result = forward(plan)
        logits.extend(() if result.logits is None else result.logits.cpu().clone())
        return result

    with mock.patch.object(engine.runner, "forward", keeping):
        (output,), _ = run(engine, request)
    return [token for token, _ in output], torch.stack(logits)
