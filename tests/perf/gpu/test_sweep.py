"""The tile sweep in the interpreter, on real values. `test_sweep_on_stub.py` has it at real sizes."""

import dataclasses
import math
import pickle
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from perf.gpu.job import Job
from perf.gpu.models import load_random
from perf.gpu.sweep import tuner
from perf.gpu.sweep.recording import ModelCase, Recording, StepShape
from perf.gpu.sweep.timing import wins
from perf.gpu.sweep.tuner import Scope, sweep_tiles
from perf.gpu.sweep.validation import Reference, Trial, worst_error
from steadylm.kernels.cuda import elementwise
from steadylm.kernels.cuda.tile_table import TileKey, read_tile_file, write_tile_file
from steadylm.kernels.platform import GpuInfo
from steadylm.kernels.reference import ReferenceKernels
from tests.support.architectures import DEEPSEEK

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

KEY = TileKey("activation", "planted", 2)
DEFAULT, SLOWER, FASTER, WRONG, UNWRITTEN, RAISES, OTHER_BITS, FAULTS = range(8)


class Behaviour(NamedTuple):
    kind: int


@pytest.fixture
def job(tmp_path):
    return Job.of(None, True, tmp_path / "report.md")


@pytest.fixture
def planted(monkeypatch):
    """An activation kernel whose tiles misbehave, as the sweep's only key. The worse a tile is, the faster it is."""
    state = SimpleNamespace(kinds=[], fallback=DEFAULT, last=None, spoilt=False)

    def activate(x, activation, gated, gpu):
        tile = gpu.tiles.choose(*KEY[:2], len(x), Behaviour(state.fallback), lambda: map(Behaviour, state.kinds))
        state.last, out = tile.kind, ReferenceKernels(x.device).activate(x, activation, gated)
        if tile.kind == UNWRITTEN:  # as if the allocator handed out the memory of a right result
            return torch.empty(out.shape, out=out)
        if tile.kind in (RAISES, FAULTS):
            state.spoilt = tile.kind == FAULTS
            raise RuntimeError("planted")
        if tile.kind == WRONG:
            out[-1, -1] += 0.01
        return out.nextafter(out + 1) if tile.kind == OTHER_BITS else out

    def samples_us(timer, work, around=None, enough_us=None):
        work()
        return [{DEFAULT: 10.0, SLOWER: 11.0, FASTER: 8.0}.get(state.last, 5.0)]

    choices = Recording.choices
    monkeypatch.setattr(elementwise, "activate", activate)
    monkeypatch.setattr(Recording, "choices", lambda recording: {KEY: choices(recording)[KEY]})
    monkeypatch.setattr(tuner.HostTimer, "samples_us", samples_us)
    monkeypatch.setattr(tuner.Sweep, "_context_works", lambda self: not state.spoilt)
    monkeypatch.setattr("perf.gpu.sweep.recording._LAYERS", 1)
    return state


def run(job, *modes):
    """Returns the report and this card's entries."""
    cases = [ModelCase(f"case {mode}", job.config, settings={"deterministic": mode}) for mode in modes]
    sweep_tiles(job, Scope(cases, [StepShape(1, 2, 0)]))
    return job.report.read_text(), read_tile_file(job.tile_table)["interpreter"]


def test_bad_candidates_lose_however_fast_they_are_and_the_winner_is_served(job, planted):
    planted.kinds = [WRONG, RAISES, OTHER_BITS, SLOWER, FASTER]
    other_card = {KEY: {"kind": 99}}
    write_tile_file(job.tile_table, {"another card": other_card})
    report, entries = run(job, False, True)  # both modes ask for the key, so deterministic mode's rule holds
    assert entries == {KEY: {"kind": FASTER}}
    assert f"kind={WRONG} differs from the reference" in report
    assert f"kind={RAISES} fails with RuntimeError: planted" in report
    assert f"kind={OTHER_BITS} changes bits in deterministic mode" in report
    assert read_tile_file(job.tile_table)["another card"] == other_card

    load_random(job.config, "cpu", tile_table=str(job.tile_table)).kernels.activate(torch.ones(2, 8), "silu", True)
    assert planted.last == FASTER


def test_outside_deterministic_mode_a_tile_may_change_bits_but_must_write_its_result(job, planted):
    planted.kinds = [UNWRITTEN, OTHER_BITS]
    assert run(job, False)[1] == {KEY: {"kind": OTHER_BITS}}


def test_a_slower_candidate_leaves_the_default_and_removes_an_older_entry(job, planted):
    planted.kinds = [SLOWER]
    write_tile_file(job.tile_table, {"interpreter": {KEY: {"kind": SLOWER}}})
    report, entries = run(job, False)
    assert (entries, "1 kept their default tile" in report) == ({}, True)


def test_a_wrong_default_tile_fails_the_sweep(job, planted):
    planted.kinds, planted.fallback = [FASTER], WRONG
    with pytest.raises(AssertionError, match="the default tile differs from the reference"):
        run(job, False)


def test_a_hazard_in_the_default_tile_fails_the_sweep(job, planted, monkeypatch):
    monkeypatch.setattr(tuner.CompilerPool, "flaw", lambda *arguments: "has a wgmma hazard")
    planted.kinds = [FASTER]
    with pytest.raises(AssertionError, match="the default tile has a wgmma hazard"):
        run(job, False)


def test_after_a_cuda_fault_a_new_process_goes_on_without_that_tile(job, planted, monkeypatch):
    def process(target, args):
        planted.spoilt = False
        return SimpleNamespace(start=lambda: target(*pickle.loads(pickle.dumps(args))), join=lambda: None, exitcode=0)

    monkeypatch.setattr(tuner.multiprocessing, "get_context", lambda method: SimpleNamespace(Process=process))
    planted.kinds = [FAULTS, FASTER]
    with job.sharing_the_gpu():
        report, entries = run(job, False)
    assert (entries, f"kind={FAULTS} causes a CUDA fault" in report) == ({KEY: {"kind": FASTER}}, True)


def test_when_time_runs_out_it_says_what_was_not_reached(job, planted, monkeypatch):
    plan = tuner.Sweep._adopt_entries

    def plan_slowly(self, recording):
        self._progress.deadline_s = -math.inf
        plan(self, recording)

    monkeypatch.setattr(tuner.Sweep, "_adopt_entries", plan_slowly)
    planted.kinds = [FASTER]
    with pytest.raises(AssertionError, match="Time ran out"):
        run(job, False, True)
    report = job.report.read_text()
    assert read_tile_file(job.tile_table)["interpreter"] == {}
    assert "Not reached in case False: 1 of activation" in report
    assert "Not reached: all of case True" in report


@pytest.mark.parametrize(
    ("candidate", "fallback", "expected"),
    [
        ([[9, 9.1, 9.2, 9.1]], [[10, 10.1, 9.9, 10]], True),
        ([[9.8] * 4], [[10] * 4], False),  # too small a gain
        ([[7, 9, 9, 12]], [[8, 10, 10, 13]], False),  # within the noise
        ([[5] * 4, [102] * 4], [[10] * 4, [100] * 4], True),
        ([[5] * 4, [110] * 4], [[10] * 4, [100] * 4], False),  # a large step pays for it
    ],
)
def test_a_candidate_wins_only_beyond_the_noise(candidate, fallback, expected):
    assert wins(candidate, fallback) == expected


def test_a_rare_tie_between_experts_is_no_error_but_a_wrong_weight_or_a_stray_nan_is():
    def error(rows_with_other_experts, rows_with_other_weights, weight=2.0):
        experts, weights = torch.zeros(200, 2, dtype=torch.int64), torch.ones(200, 2)
        expected = [experts.clone(), weights.clone()]
        experts[:rows_with_other_experts, 1], weights[:rows_with_other_weights, 1] = 1, weight
        return worst_error([experts, weights], expected)

    assert [error(2, 2), error(2, 3), error(3, 0), error(0, 1, torch.nan)] == [0, 0.5, math.inf, math.inf]


@pytest.mark.long
@pytest.mark.parametrize(("changes", "weight_format"), [({}, None), (DEEPSEEK | {"first_k_dense_replace": 0}, "fp8")])
def test_real_candidates_pass_the_checks(job, changes, weight_format):
    job = dataclasses.replace(job, config=job.config | changes)
    scope = Scope.of(job)
    cases = [dataclasses.replace(case, weight_format=weight_format) for case in scope.cases]
    sweep_tiles(job, dataclasses.replace(scope, cases=cases))
    report = job.report.read_text()
    assert "**" not in report  # which marks a candidate that is wrong
    assert "Not reached" not in report
    assert all(f"| {kernel} at " in report for kernel in ("add_norm", "activation", "sample"))
    load_random(job.config, "cpu", tile_table=str(job.tile_table))


@pytest.mark.long
def test_mla_decompression_is_recorded_and_has_a_reference(job):
    config = job.config | DEEPSEEK | {"num_key_value_heads": 2, "max_position_embeddings": 256}
    recording = Recording(
        ModelCase("mla", config), [StepShape(1, 130, 20)], torch.device("cpu"), GpuInfo.of(torch.device("cpu"))
    )
    (call,) = recording.calls_for(next(key for key in recording.choices() if key.kernel == "mla_decompress"))
    assert Trial(recording, call, {}, Reference(recording)).fallback_fault() == ""
