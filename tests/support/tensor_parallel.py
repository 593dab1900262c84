"""Runs tensor-parallel engines in real processes, which are forked from one that has already loaded the kernels."""

import contextlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from steadylm.engine.distributed import reload_tp_group, start_tp_group
from steadylm.engine.messages import LoadEngine
from steadylm.text.structured_output.matcher import GrammarCompiler
from tests.support.engines import make_request, run_with_logits

WARMING_MODEL = "TEST_WARMING_MODEL"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.warm_kernels"])
_USUAL = {"device": "cpu", "threads": 1, "max_seq_len": 512, "max_batch_size": 8, "kv_cache_tokens_per_block": 4}


def run_in_tp_group(folder, job, *arguments, **settings):
    """Runs `job(engine, *arguments)` in the process of rank 0, and returns its result."""
    (result,) = run_models_in_tp_group([{"model": str(folder)}], job, *arguments, **settings)
    return result


def run_models_in_tp_group(models, job, *arguments, all_reduce=False, **settings):
    """Runs the job on one model after another, in the same ranks. Each of `models` is a dict of further settings.

    With `all_reduce`, the ranks sum as GPUs do by default.
    """
    os.environ.setdefault(WARMING_MODEL, models[0]["model"])
    loads = [LoadEngine(each["model"], Settings(**_USUAL | settings | each), None, None) for each in models]
    with ProcessPoolExecutor(1, _FORKS) as process:
        return process.submit(_first_rank, loads, all_reduce, job, arguments).result()


def assert_same_bits(logits, expected, message=""):
    """Unlike `==`, this tells -0 from +0."""
    np.testing.assert_array_equal(np.asarray(logits).view(np.int32), np.asarray(expected).view(np.int32), message)


def run_with_logits_and_memory(engine, request):
    """Runs one request. Returns its tokens, their logits, and each rank's private memory (USS) afterwards."""
    tokens, logits = run_with_logits(engine, request)
    ranks = [psutil.Process(), *psutil.Process().children()]
    return tokens, logits.numpy(), [rank.memory_full_info().uss for rank in ranks]


def run_with_logits_and_rounds(engine, request, *rounds):
    """Returns the logits of one request, and then the outputs of `run_rounds`."""
    return run_with_logits(engine, request)[1].numpy(), run_rounds(engine, None, *rounds)[0]


def logits_at_every_position(engine, prompt):
    """Returns the logits that follow each prefix of the prompt."""
    requests = [make_request(prompt[: last + 1], max_tokens=1) for last in range(len(prompt))]
    return torch.cat([run_with_logits(engine, request)[1] for request in requests]).numpy()


def run_with_a_stopped_rank(engine, request):
    psutil.Process().children()[0].suspend()
    run_with_logits(engine, request)


def run_rounds(engine, tokenizer_info, *rounds):
    """Runs rounds of requests. The requests of one round arrive together.

    Returns each request's prompt logprobs and outputs, and the counts of host cache restores and accepted drafts.
    """
    compiler, reported, restores = tokenizer_info and GrammarCompiler(tokenizer_info), [], 0
    for requests in rounds:
        outputs, prompts = {each.id: [] for each in requests}, {each.id: {} for each in requests}
        for each in requests:
            engine.scheduler.add(each, compiler.create_matcher(each.grammar) if each.grammar else None)
        while engine.has_work:
            report = engine.execute(plan := engine.schedule())
            restores += sum(not copy.to_cpu for copy in plan.copies)
            for output in report.outputs:
                outputs[output.sequence_id].append((output.token, output.logprob, output.top_logprobs))
            for sequence_id, position, logprobs in report.prompt_logprobs:
                prompts[sequence_id].update(enumerate(logprobs, position))
        reported += [[*prompts[each.id].values(), *outputs[each.id]] for each in requests]
    return reported, {"restores": restores, "accepted drafts": report.stats.total_accepted_tokens}


def _ignore(message):
    pass


def _give_up(cause):
    print(cause, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def _first_rank(loads, all_reduce, job, arguments):
    with contextlib.ExitStack() as lifetime:
        return [job(engine, *arguments) for engine in _engines(loads, all_reduce, lifetime)]


def _engines(loads, all_reduce, lifetime):
    engine = None
    for load in loads:
        checkpoint = Checkpoint.open(Path(load.folder))
        if load.settings.tp_size == 1:
            builder, engine = load_engine(checkpoint, load.settings, _ignore)
        elif engine is None:
            builder, engine = start_tp_group(checkpoint, load, _ignore, _give_up, lifetime, all_reduce=all_reduce)
        else:
            builder, engine = reload_tp_group(checkpoint, load, builder.tp_group, engine.runner.connections)
        yield engine
