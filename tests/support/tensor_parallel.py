"""Runs tensor-parallel engines in real processes, which are forked from one that has already loaded the kernels."""

import contextlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from steadylm.engine.distributed import start_tp_group
from steadylm.engine.messages import LoadEngine
from steadylm.text.structured_output.matcher import GrammarCompiler
from tests.support.engines import make_request, run_with_logits

WARMING_MODEL = "TEST_WARMING_MODEL"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.warm_kernels"])
_USUAL = {"device": "cpu", "threads": 1, "max_seq_len": 512, "max_batch_size": 8, "kv_cache_tokens_per_block": 4}


def run_in_tp_group(folder, job, *arguments, all_reduce=False, **settings):
    """Runs `job(engine, *arguments)` in the process of rank 0, and returns its result.

    With `all_reduce`, the ranks sum as GPUs do by default.
    """
    os.environ.setdefault(WARMING_MODEL, str(folder))
    settings = Settings(**_USUAL | {"model": str(folder)} | settings)
    with ProcessPoolExecutor(1, _FORKS) as process:
        return process.submit(_first_rank, folder, settings, all_reduce, job, arguments).result()


def run_with_logits_and_memory(engine, request):
    """Runs one request. Returns its tokens, their logits, and each rank's private memory (USS) afterwards."""
    tokens, logits = run_with_logits(engine, request)
    ranks = [psutil.Process(), *psutil.Process().children()]
    return tokens, logits.numpy(), [rank.memory_full_info().uss for rank in ranks]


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


def _first_rank(folder, settings, all_reduce, job, arguments):
    checkpoint = Checkpoint.open(folder)
    if settings.tp_size == 1:
        return job(load_engine(checkpoint, settings, _ignore)[1], *arguments)

    def give_up(cause):
        print(cause, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.ExitStack() as lifetime:
        load = LoadEngine(str(folder), settings, None, None)
        _, engine = start_tp_group(checkpoint, load, _ignore, give_up, lifetime, all_reduce=all_reduce)
        return job(engine, *arguments)
