"""Beam searches in an engine of the test's own process, and in transformers."""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import replace

import torch

from steadylm.engine.beam_driver import BeamDriver
from steadylm.protocol.beam_search import BeamSearchParams, EarlyStopping
from tests.support.engines import make_request

_ids = itertools.count(10**6)


def make_beams(prompt_ids, width=3, length_penalty=1.0, early_stopping="false", **sampling):
    """The requests for all the beams of one search."""
    sequence_ids = tuple(itertools.islice(_ids, width))
    params = BeamSearchParams(sequence_ids, width, length_penalty, EarlyStopping(early_stopping))
    shared = replace(make_request(prompt_ids, **sampling), parent_id=next(_ids), beam_search=params)
    return [replace(shared, id=next(_ids), sample_index=rank) for rank in range(width)]


class DrivenEngine:
    """Steps an engine as the engine process does, and keeps what it reports."""

    def __init__(self, engine, requests=(), token_bytes=()):
        self.engine, self.driver = engine, BeamDriver(engine.scheduler, engine.scheduler, token_bytes)
        self.outputs, self.plans, self.started = defaultdict(list), [], []
        for request in requests:
            self.driver.add(request)

    def step(self):
        self.plans.append(plan := self.engine.schedule())
        self.started += filter(None, [self.driver.step_started(plan)])
        report = self.driver.complete(*self.engine.launch(plan))
        self.stats = report.stats
        for output in report.outputs:
            self.outputs[output.sequence_id].append(output._replace(sequence_id=0))

    def finish(self):
        while self.engine.has_work:
            self.step()
        assert not self.driver
        assert self.stats.used_blocks == 0
        return self

    def outputs_of(self, requests):
        return [self.outputs[request.id] for request in requests]


def run_beams(engine, requests, token_bytes=()):
    return DrivenEngine(engine, requests, token_bytes).finish().outputs_of(requests)


@contextlib.contextmanager
def one_thread():
    """On busy cores, torch's threads spin while they wait for each other, which makes `generate` crawl."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


def transformers_beams(model, prompt_ids, width, max_tokens, eos_token_ids, **options):
    """Each beam's tokens, with its end token if it has one, and its score. The best is first."""
    with one_thread():
        result = model.generate(
            torch.tensor([prompt_ids]),
            attention_mask=torch.ones(1, len(prompt_ids), dtype=torch.long),
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=list(eos_token_ids),
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
    lengths = (result.beam_indices >= 0).sum(dim=1).tolist()
    outputs = result.sequences[:, len(prompt_ids) :].tolist()
    return [ids[:length] for ids, length in zip(outputs, lengths, strict=True)], result.sequences_scores.tolist()
