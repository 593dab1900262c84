"""Beam searches among ordinary requests, through the real `BeamDriver` and under the same bad luck."""

import dataclasses
import itertools

from steadylm.frontend.request_state import SequenceState
from steadylm.protocol.beam_search import BeamSearchParams, EarlyStopping
from steadylm.protocol.outputs import FinishReason
from steadylm.scheduler.beam_search import BeamSearch, NextTokens
from steadylm.scheduler.sequence import SequenceStatus
from steadylm.text.detokenizer import IncrementalDetokenizer
from tests.simulation import fake_runner
from tests.simulation.world import NO_STOPS, STOP_STRING, TOKEN_BYTES, Client, EngineProcess, Letters, World


def search_alone(request, max_seq_len):
    """The finished beams, with no driver, scheduler, blocks or cache. Every beam offers the whole vocabulary."""
    params, sampling = request.beam_search, request.sampling

    def check_stop(output_ids):
        is_stop_string = params.stop_words and output_ids[-1] == fake_runner.STOP_TOKEN
        return FinishReason.STOP if is_stop_string or output_ids[-1:] in sampling.stop_words_list else None

    max_tokens = min(sampling.max_tokens, max_seq_len - len(request.prompt_ids))
    search = BeamSearch(params, max_tokens, sampling.stop_token_ids, check_stop)
    while search.running:
        kvs = [fake_runner.kv_of(request, request.prompt_ids + beam.token_ids) for beam in search.running]
        search.advance([NextTokens(fake_runner.beam_candidates(request, kv)) for kv in kvs])
    return search.finished


class BeamClient(Client):
    _beams = None

    def _run_alone(self, request):
        if request.prompt_ids[-1] == fake_runner.NAN_TOKEN:
            return [], "error"
        self._beams = self._beams or search_alone(request, self._max_seq_len)
        beam = self._beams[request.sample_index]
        return list(beam.token_ids), beam.finish_reason


def check_searches(driver, scheduler):
    """Each running beam of a live search has reported or is in the scheduler, and the scheduler has no other beam."""
    expected = {}
    for search in driver._searches.values():
        assert search.returned, "a search runs for nobody"
        if search not in driver._unstarted:
            running = zip(search.sequence_ids, search.beams.running, strict=False)
            expected |= {each: beam.token_ids for each, beam in running if each not in search.next_tokens}
    scheduled = {
        each.id: each.request.output_ids
        for each in scheduler.sequences.values()
        if each.request.beam_step and each.status is not SequenceStatus.FINISHED
    }
    assert scheduled == expected, "a beam is lost, or has outlived its search"


def check_discard(scheduler, key):
    """Forking is only an optimization, so no output would show that a partial block had gone too soon."""
    groups = range(len(scheduler.capacity.groups))
    for each in scheduler.waiting:
        if (step := each.request.beam_step) and step.forked_from is not None and not each.steps_in_flight:
            needed = [each.partial_block_key(step.forked_from, each.length - 1, group) for group in groups]
            assert key not in needed, "a partial block was discarded while a beam waited to fork from it"


def check_partial_blocks(scheduler, beams):
    """Those of `beams` that have just reported have left no partial block from two steps ago."""
    for beam in beams:
        length = beam.prompt_length + len(beam.request.output_ids)
        if beam.status is not SequenceStatus.FINISHED or beam.num_lost != length or beam.batch_slot is not None:
            continue
        for group in range(len(scheduler.capacity.groups)):
            stale = beam.partial_block_key(beam.id, length - 2, group)
            assert stale not in scheduler.block_pool, "old partial blocks pile up in the prefix cache"


class BeamEngineProcess(EngineProcess):
    def __init__(self, capacity, rng, counts, **modes):
        super().__init__(capacity, rng, counts, **modes)
        self._rng, self._added_again = rng, set()
        self._discard, self.scheduler.block_pool.discard = self.scheduler.block_pool.discard, self._checked_discard
        self.add = self._counted_add

    def step(self):
        if self.beams and self._rng.random() < 0.02:
            self._cancel_and_add_again(self._rng.choice(list(self.beams._searches.values())))
        beams = [each for each in self.scheduler.sequences.values() if each.request.beam_step]
        super().step()
        check_searches(self.beams, self.scheduler)
        check_partial_blocks(self.scheduler, beams)

    def _cancel_and_add_again(self, search):
        """The new search has the ids of the old one, which a step in flight and the partial blocks may still use.

        It happens once to a search at most, because a slow one would otherwise never end.
        """
        if search.request.parent_id in self._added_again:
            return
        self._added_again.add(search.request.parent_id)
        before = dict(search.returned)
        for sequence_id in before:
            self.cancel(sequence_id)
        for sequence_id, returned in before.items():
            sent = max(returned.resumed_ids, search.beams.running[0].token_ids[: returned.num_reported], key=len)
            self.beams.add(
                dataclasses.replace(search.request, id=sequence_id, sample_index=returned.rank, output_ids=sent)
            )

    def _checked_discard(self, key):
        check_discard(self.scheduler, key)
        self._counts["partial blocks discarded"] += key in self.scheduler.block_pool
        self._discard(key)

    def _counted_add(self, request):
        if request.beam_search:
            search = self.beams._searches.get(request.parent_id)
            self._counts["beams resumed with output"] += bool(request.output_ids)
            self._counts["beams that joined a search late"] += bool(search and search.beams.running[0].token_ids)
        self.beams.add(request)

    def _inspect(self, plan):
        counts, sequences = self._counts, self.scheduler.sequences
        counts["searches that waited for their ids"] += len(self.beams._unstarted)
        counts["preempted beams"] += sum(bool(sequences[each].request.beam_step) for each in plan.preempted)
        for admission in plan.admissions:
            if admission.forks:
                assert admission.cached_tokens == len(admission.tokens) - 1, "a fork leaves more than one token"
                counts["forks"] += 1
                counts["forks past a window"] += bool(sequences[admission.request.id].block_tables[-1].first)
                counts["forks beside an offload copy"] += bool(plan.copies)
                counts["forks beside drafts"] += plan.verifies
                counts["overlapped forks"] += bool(len(self.engine.in_flight[0]))
            elif admission.request.beam_step and admission.request.output_ids:
                counts["beams computed again"] += admission.cached_tokens < len(admission.tokens) - 1


class BeamWorld(World):
    workload, requests_per_seed, engine_class = "beams", 50, BeamEngineProcess

    def _fit_to_model(self):
        """Only a search that is in several crashes is isolated, and then has returned beams that come late."""
        self._kill_rate *= 2

    def _new_samples(self, first):
        rng = self._rng
        if rng.random() < 0.4:
            return super()._new_samples(first)
        width, has_stop_string = rng.choice([2, 2, 3, 5]), rng.random() < 0.2
        params = BeamSearchParams(
            sequence_ids=tuple(itertools.islice(self._ids, width)),
            num_returned=rng.randint(1, width),
            length_penalty=rng.choice([0.0, 1.0, 2.0]),
            early_stopping=rng.choice(list(EarlyStopping)),
            stop_words=(TOKEN_BYTES[fake_runner.STOP_TOKEN].decode(),) if has_stop_string else (),
        )
        sampling = dataclasses.replace(
            first.sampling,
            max_tokens=rng.choice([1, 2, 3, 4, 6, 16]),
            stop_token_ids=rng.choice([(), (fake_runner.END_TOKEN,), (fake_runner.END_TOKEN, 1, 2)]),
        )
        first = dataclasses.replace(first, sampling=sampling, grammar=None, beam_search=params)
        requests = [
            dataclasses.replace(first, id=next(self._ids), sample_index=rank) for rank in range(params.num_returned)
        ]
        stops = STOP_STRING if has_stop_string else NO_STOPS
        samples = [
            SequenceState(request, 0, IncrementalDetokenizer(Letters(), stops, True), (), len(first.prompt_ids))
            for request in requests
        ]
        samples[0].charged_samples += width - params.num_returned
        return samples, BeamClient(requests, self._capacity.max_seq_len, has_stop_string, self._pacer)
