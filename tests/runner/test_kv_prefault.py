import ctypes
import mmap
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from steadylm.config.settings import Settings
from steadylm.engine.distributed import WORKER_CODEC, WorkerStep, worker_loop
from steadylm.engine.messages import AddSequences
from steadylm.frontend.engine_client import EngineClient
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.protocol.outputs import EngineOutputs
from steadylm.runner import kv_prefault
from steadylm.runner.kv_prefault import MAX_LEAD_TOKENS, KVPrefaulter
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import SchedulerOutputBuilder
from steadylm.system.host import make_resident
from tests.support.engines import EngineFactory, make_request

_PAGE = torch.zeros(mmap.PAGESIZE)
pytestmark = pytest.mark.skipif(not make_resident(_PAGE.data_ptr(), 1), reason="needs Linux 5.14")

NUM_PLANES, NUM_BLOCKS, BLOCK_SIZE = 3, 4000, 16
LEAD = MAX_LEAD_TOKENS // BLOCK_SIZE


def new_storage():
    """A block takes one page of each plane."""
    memory = mmap.mmap(-1, NUM_PLANES * NUM_BLOCKS * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).view(NUM_PLANES, NUM_BLOCKS, -1)


def new_prefaulter(*storage, tp_group=SINGLE_RANK):
    prefaulter = KVPrefaulter(Capacity(1, 1, 64, NUM_BLOCKS, BLOCK_SIZE), tp_group)
    for each in storage:
        prefaulter.add([each])
    return prefaulter


def resident_blocks(storage):
    """Asks Linux. Returns the number for each plane, having checked that they are its first blocks."""
    pages = np.zeros((NUM_PLANES, NUM_BLOCKS), np.uint8)
    address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes)
    assert not ctypes.CDLL(None).mincore(address, size, ctypes.c_void_p(pages.ctypes.data))
    pages &= 1
    assert (pages[:, :-1] >= pages[:, 1:]).all()
    return pages.sum(1).tolist()


def top_up(prefaulter, highest_used=None):
    if highest_used is not None:
        prefaulter.note_use(SchedulerOutputBuilder(new_blocks=[(0, 0, 0, highest_used)]).build())
    while prefaulter.prefault():
        pass


def test_the_lead_follows_the_highest_used_block_to_the_end_of_the_pool_and_changes_no_byte():
    prefaulter = new_prefaulter(storage := new_storage())
    top_up(prefaulter)
    assert resident_blocks(storage) == [LEAD] * NUM_PLANES
    storage[:, :1500] = 7  # a busy engine runs past the lead
    top_up(prefaulter, 1499)
    top_up(prefaulter, 3)
    assert (resident_blocks(storage), prefaulter.num_unused_resident) == ([1500 + LEAD] * NUM_PLANES, LEAD)
    top_up(prefaulter, NUM_BLOCKS - 11)
    assert (resident_blocks(storage), prefaulter.num_unused_resident) == ([NUM_BLOCKS] * NUM_PLANES, 10)
    assert (storage[:, :1500] == 7).all()
    assert not storage[:, 1500:].any()


def test_the_ranks_and_a_draft_model_share_the_limit_on_bytes(monkeypatch):
    monkeypatch.setattr(kv_prefault, "MAX_LEAD_BYTES", 400 * NUM_PLANES * mmap.PAGESIZE)
    target, draft = new_storage(), new_storage()
    top_up(new_prefaulter(target, draft, tp_group=TPGroup(size=2)))
    assert resident_blocks(target) == resident_blocks(draft) == [100] * NUM_PLANES


@pytest.mark.parametrize(("attention_dp", "num_used"), [(False, 2000), (True, 10)])
def test_a_rank_with_its_own_pool_counts_only_its_own_blocks(attention_dp, num_used):
    prefaulter = new_prefaulter(storage := new_storage(), tp_group=TPGroup(1, 2, attention_dp=attention_dp))
    for new_blocks in ([(0, 2, 0, 1999), (0, 3, 0, 9)], [(0, 2, 1, 1500)]):  # the odd batch slots are rank 1's
        prefaulter.note_use(SchedulerOutputBuilder(new_blocks=new_blocks).build())
    top_up(prefaulter)
    assert resident_blocks(storage) == [num_used + LEAD] * NUM_PLANES


def test_one_call_does_no_more_than_a_huge_page():
    assert new_prefaulter(storage := new_storage()).prefault()
    assert sum(resident_blocks(storage)) * mmap.PAGESIZE == 2 * 2**20


def test_nothing_is_done_on_another_device_or_after_linux_has_refused(monkeypatch):
    assert not new_prefaulter(new_storage().to("meta")).prefault()
    calls = []
    monkeypatch.setattr(kv_prefault, "make_resident", lambda *memory: calls.append(memory))
    prefaulter = new_prefaulter(new_storage())
    assert (prefaulter.prefault(), prefaulter.prefault(), len(calls)) == (False, False, 1)


def test_a_message_interrupts_an_idle_engines_prefaulting(tiny_model):
    engine = EngineFactory(tiny_model).new()
    assert not engine.prefault_while_idle(lambda timeout_s: True)
    arrivals = iter([False, True])
    assert engine.prefault_while_idle(lambda timeout_s: next(arrivals))
    assert engine.runner.num_prefaulted_blocks() == 0
    assert engine.prefault_while_idle(lambda timeout_s: False)
    assert engine.runner.num_prefaulted_blocks() == engine.scheduler.capacity.num_blocks
    assert not engine.prefault_while_idle(lambda timeout_s: False)


def test_a_worker_rank_tops_up_its_lead_after_a_step(tiny_model, monkeypatch):
    monkeypatch.setattr(kv_prefault, "MAX_LEAD_TOKENS", 1)  # one block
    engine, (ours, theirs) = EngineFactory(tiny_model).new(), socket.socketpair()
    engine.scheduler.add(make_request([5], max_tokens=1))
    ours.sendall(WORKER_CODEC.encode(WorkerStep.of(engine.schedule())))  # it uses block 0
    with theirs, ThreadPoolExecutor(1) as threads, ours:
        worker = threads.submit(worker_loop, engine, SINGLE_RANK, theirs)
        deadline_s = time.monotonic() + 120
        while not engine.runner.num_prefaulted_blocks() and not worker.done() and time.monotonic() < deadline_s:
            time.sleep(0.01)
    assert engine.runner.num_prefaulted_blocks() == 1
    assert isinstance(worker.exception(), EOFError)


def test_an_engine_process_starts_with_its_lead_and_reports_that_it_has_topped_it_up(tiny_model):
    engine, touched = EngineClient(tiny_model, Settings(device="cpu", kv_cache_tokens_per_block=BLOCK_SIZE)), []
    try:
        engine.wait_until_ready(print)
        engine.send(AddSequences.of([make_request([5] * 10 * BLOCK_SIZE, max_tokens=1)]))
        deadline_s = time.monotonic() + 120
        while len(touched) < 2 and time.monotonic() < deadline_s:
            touched += [each.stats.touched_blocks for each in engine.receive(1) if isinstance(each, EngineOutputs)]
    finally:
        engine.close()
    assert touched == [LEAD, LEAD + 10]
