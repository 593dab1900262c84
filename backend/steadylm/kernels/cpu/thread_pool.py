"""A work-stealing thread pool for the kernels. A job is one kernel call, divided into independent work items.

Triton Inference Server's threads share our cores, so any of our threads may be descheduled at any moment. OpenMP would
then stall at every kernel's closing barrier. Here each thread gets a queue of neighboring items, and steals from the
other queues when its own is empty. The caller waits only for items that a thread has already claimed.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import typeof
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu.simd import Ints, Pointer, at, compiled

ThreadPool = Ints
"""The pool's shared state, as one array that compiled code can use. Only one thread at a time may submit jobs."""

# Indices into that array. Slots that different threads write lie on different cache lines.
_JOB_COUNT, _FUNCTION, _ARGUMENTS, _THREADS, _DONE, _SLEEPERS, _SEMAPHORE = 0, 1, 2, 3, 16, 32, 48
_RECORDING, _LOG_END = 64, 65
_QUEUES, _QUEUE_SIZE = 80, 16  # a thread's queue is its number of unclaimed items, then the end of its range
_LOG_SIZE = 2**21  # the array's last slots hold recorded jobs, and become resident only as they are written
_ROWS_PER_ITEM = 4
_WORKER_SPINS, _CALLER_SPINS = 600, 300_000  # before sleeping; each takes a few hundred microseconds

_I64 = ir.IntType(64)
_ITEM_FUNCTION = ir.FunctionType(ir.VoidType(), [_I64, _I64])  # the arguments' address, and the item
_SLOT = types.CPointer(types.int64)
_sem_wait, _sem_post = (types.ExternalFunction(name, types.int32(_SLOT)) for name in ("sem_wait", "sem_post"))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep: Any = types.ExternalFunction("usleep", types.int32(types.uint32))


@cache
def start_thread_pool(threads: int) -> ThreadPool:
    """Starts `threads - 1` workers, which sleep when there is no work. The caller is the remaining thread."""
    pool = np.zeros(_QUEUES + threads * _QUEUE_SIZE + _LOG_SIZE, np.int64)
    pool[_THREADS] = threads
    ctypes.CDLL(None).sem_init(ctypes.c_void_p(pool[_SEMAPHORE:].ctypes.data), 0, 0)
    if threads > 1:
        # Compile on this thread. A daemon thread that is importing when the process exits keeps the import lock
        # forever.
        _worker_loop.compile((typeof(pool), types.int64))
    for thread in range(1, threads):
        threading.Thread(target=_worker_loop, args=(pool, thread), daemon=True).start()
    return pool


@contextlib.contextmanager
def record_jobs(pool: ThreadPool) -> Iterator[Callable[[], Ints]]:
    """Records the jobs that are submitted in the block. Yields a function that returns those so far, for `replay`.

    A job is stored as its function, its number of items, the size of its arguments, and the arguments. Arrays are
    stored by address.
    """
    start = len(pool) - _LOG_SIZE
    pool[_RECORDING], pool[_LOG_END] = True, start
    try:
        yield lambda: pool[start : pool[_LOG_END]].copy()
    finally:
        pool[_RECORDING] = False


def work_item(function: Callable[..., None]) -> Any:
    """Turns `f(item, *arguments)` into a parallel loop, which compiled code calls as `f(pool, items, arguments)`."""
    dispatcher = compiled(function)

    @intrinsic
    def run(_typing: Any, pool: Any, items: Any, arguments: Any) -> Any:
        def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
            entry = _emit_entry(context, b.module, dispatcher, arguments)
            stored = cgutils.alloca_once_value(b, _without_refcounts(context, b, arguments, args[2]))
            slots = _I64(-(-context.get_abi_sizeof(args[2].type) // 8))
            submit = _submit.get_compile_result(types.void(pool, types.int64, types.int64, _SLOT, types.int64))
            context.add_linking_libs([submit.library])
            job = [b.ptrtoint(entry, _I64), b.bitcast(stored, _I64.as_pointer()), slots]
            context.call_internal(b, submit.fndesc, submit.signature, [*args[:2], *job])
            return context.get_dummy_value()

        return types.void(pool, types.int64, arguments), emit

    return run


def _without_refcounts(context: Any, b: ir.IRBuilder, kind: Any, value: ir.Value) -> ir.Value:
    """Drops each array's owner. Threads would contend for its reference count, and a recorded job outlives it."""
    if isinstance(kind, types.BaseTuple):
        parts = zip(kind, cgutils.unpack_tuple(b, value), strict=True)
        return context.make_tuple(b, kind, [_without_refcounts(context, b, *part) for part in parts])
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, b, value)
        array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
        return array._getvalue()
    return value


def _emit_entry(context: Any, module: ir.Module, dispatcher: Any, arguments: Any) -> ir.Function:
    """Emits a C function that runs one item. It takes the address of the arguments, and the item's index."""
    target = dispatcher.get_compile_result(types.void(types.int64, *arguments))
    context.add_linking_libs([target.library])
    entry = ir.Function(module, _ITEM_FUNCTION, module.get_unique_name("work_item"))
    entry.linkage = "internal"
    b = ir.IRBuilder(entry.append_basic_block())
    stored = b.load(b.inttoptr(entry.args[0], context.get_value_type(arguments).as_pointer()))
    values = [entry.args[1], *cgutils.unpack_tuple(b, stored)]
    status, _ = context.call_internal_no_propagate(b, target.fndesc, target.signature, values)
    with b.if_then(status.is_error, likely=False):  # out of memory: a dead engine is better than a wrong answer
        b.call(cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), []), "abort"), [])
    b.ret_void()
    return entry


@intrinsic
def _call(_typing: Any, function: Any, arguments: Any, item: Any) -> Any:
    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        b.call(b.inttoptr(args[0], _ITEM_FUNCTION.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _address(_typing: Any, slot: Any) -> Any:
    return types.int64(slot), lambda _context, b, _signature, args: b.ptrtoint(args[0], _I64)


@intrinsic
def _atomic_load(_typing: Any, slot: Any) -> Any:
    return types.int64(slot), lambda _context, b, _signature, args: b.load_atomic(args[0], "acquire", 8)


@intrinsic
def _atomic_add(_typing: Any, slot: Any, amount: Any) -> Any:
    return types.int64(slot, types.int64), lambda _context, b, _signature, args: b.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _compare_and_swap(_typing: Any, slot: Any, old: Any, new: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return b.extract_value(b.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(slot, types.int64, types.int64), emit


@compiled
def _run_items(pool: ThreadPool, thread: int) -> None:
    """Runs this thread's items, and then steals from the other threads' queues.

    The job is read only after an item is claimed. The job cannot end, and so cannot change, until that item is done.
    """
    threads, done = pool[_THREADS], 0
    for offset in range(threads):
        queue = at(pool, (_QUEUES + (thread + offset) % threads * _QUEUE_SIZE,))
        while True:
            unclaimed = _atomic_load(queue)
            if unclaimed == 0:
                break
            if _compare_and_swap(queue, unclaimed, unclaimed - 1):
                _call(pool[_FUNCTION], pool[_ARGUMENTS], queue[1] - unclaimed)
                done += 1
    if done:
        _atomic_add(at(pool, (_DONE,)), done)


@compiled
def _run_job(pool: ThreadPool, items: int, function: int, arguments: Pointer) -> None:
    if items == 1:
        _call(function, _address(arguments), 0)
        return
    pool[_FUNCTION], pool[_ARGUMENTS], pool[_DONE] = function, _address(arguments), 0
    threads = pool[_THREADS]
    for thread in range(threads):
        queue = at(pool, (_QUEUES + thread * _QUEUE_SIZE,))
        queue[1] = (thread + 1) * items // threads
        _atomic_add(queue, queue[1] - thread * items // threads)
    _atomic_add(at(pool, (_JOB_COUNT,)), 1)
    for _ in range(_atomic_load(at(pool, (_SLEEPERS,)))):
        _atomic_add(at(pool, (_SLEEPERS,)), -1)
        _sem_post(at(pool, (_SEMAPHORE,)))
    _run_items(pool, 0)
    waited = 0
    while _atomic_load(at(pool, (_DONE,))) < items:
        waited += 1
        if waited > _CALLER_SPINS:
            _usleep(50)  # a worker was descheduled in the middle of an item, so give it this core


@compiled
def _submit(pool: ThreadPool, items: int, function: int, arguments: Pointer, size: int) -> None:
    if pool[_RECORDING]:
        end = pool[_LOG_END]
        assert end + 3 + size <= len(pool), "the step has too many kernel calls to record"
        pool[end], pool[end + 1], pool[end + 2], pool[_LOG_END] = function, items, size, end + 3 + size
        for slot in range(size):
            pool[end + 3 + slot] = arguments[slot]
    _run_job(pool, items, function, arguments)


@compiled
def replay(pool: ThreadPool, jobs: Ints) -> None:
    start = 0
    while start < len(jobs):
        _run_job(pool, jobs[start + 1], jobs[start], at(jobs, (start + 3,)))
        start += 3 + jobs[start + 2]


@compiled
def _worker_loop(pool: ThreadPool, thread: int) -> None:
    """A worker that falls asleep just as a job is submitted misses that job, and the other threads finish it."""
    seen = 0
    while True:
        idle = 0
        while idle < _WORKER_SPINS:
            job_count = _atomic_load(at(pool, (_JOB_COUNT,)))
            if job_count != seen:
                seen, idle = job_count, 0
                _run_items(pool, thread)
            else:
                idle += 1
                _sched_yield()
        _atomic_add(at(pool, (_SLEEPERS,)), 1)
        _sem_wait(at(pool, (_SEMAPHORE,)))


@compiled
def num_items(rows: int) -> int:
    """Returns how many work items a row-wise kernel needs."""
    return -(-rows // _ROWS_PER_ITEM)


@compiled
def rows_of(item: int, rows: int) -> range:
    """Returns the rows of one of those items."""
    return range(item * _ROWS_PER_ITEM, min((item + 1) * _ROWS_PER_ITEM, rows))
