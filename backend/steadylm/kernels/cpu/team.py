"""The threads that share a kernel's work.

Triton's threads share our cores, so at any moment one of ours may be descheduled. OpenMP would then stall at
every kernel's closing barrier. Here the caller posts a job on a board, with a run of neighbouring items for each
thread. A thread that has finished its run goes on with the others', and the caller waits only for items that have
been taken.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu.compiler import Ints, Pointer, at, compiled

Team = Ints
"""The board. One thread at a time may post jobs on it."""

# Its slots. Those that different threads write lie on different cache lines.
_JOBS, _FUNCTION, _ARGUMENTS, _THREADS, _DONE, _SLEEPERS, _SEMAPHORE = 0, 1, 2, 3, 16, 32, 48
_RECORDING, _TAPE_END = 64, 65
_RUNS, _RUN_SIZE = 80, 16  # each thread's run is its number of unclaimed items, then its end
_TAPE_SIZE = 2**21  # the board's last slots, which become resident as they are written
_HELPER_PATIENCE, _CALLER_PATIENCE = 600, 300_000  # yields and loads: each a few hundred microseconds

_I64 = ir.IntType(64)
_ITEM_FUNCTION = ir.FunctionType(ir.VoidType(), [_I64, _I64])  # the arguments' address, and the item
_SLOT = types.CPointer(types.int64)
_sem_wait, _sem_post = (types.ExternalFunction(name, types.int32(_SLOT)) for name in ("sem_wait", "sem_post"))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep: Any = types.ExternalFunction("usleep", types.int32(types.uint32))


@cache
def start_team(threads: int) -> Team:
    """The caller and `threads - 1` helpers, which sleep when there is no work."""
    board = np.zeros(_RUNS + threads * _RUN_SIZE + _TAPE_SIZE, np.int64)
    board[_THREADS] = threads
    ctypes.CDLL(None).sem_init(ctypes.c_void_p(board[_SEMAPHORE:].ctypes.data), 0, 0)
    for thread in range(1, threads):
        threading.Thread(target=_help, args=(board, thread), daemon=True).start()
    return board


@contextlib.contextmanager
def recording(board: Team) -> Iterator[Callable[[], Ints]]:
    """Yields a function that gives the jobs posted so far, as a tape for `replay`.

    Each job is its function, its number of items, the size of its arguments, and those. Arrays are there by address.
    """
    start = len(board) - _TAPE_SIZE
    board[_RECORDING], board[_TAPE_END] = True, start
    try:
        yield lambda: board[start : board[_TAPE_END]].copy()
    finally:
        board[_RECORDING] = False


def work_item(function: Callable[..., None]) -> Any:
    """Turn `f(item, *arguments)` into `f(team, items, arguments)`, which compiled code calls to run every item."""
    dispatcher = compiled(function)

    @intrinsic
    def run(_typing: Any, team: Any, items: Any, arguments: Any) -> Any:
        def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
            entry = _emit_entry(context, b.module, dispatcher, arguments)
            stored = cgutils.alloca_once_value(b, _borrowed(context, b, arguments, args[2]))
            slots = _I64(-(-context.get_abi_sizeof(args[2].type) // 8))
            post = _post.get_compile_result(types.void(team, types.int64, types.int64, _SLOT, types.int64))
            context.add_linking_libs([post.library])
            job = [b.ptrtoint(entry, _I64), b.bitcast(stored, _I64.as_pointer()), slots]
            context.call_internal(b, post.fndesc, post.signature, [*args[:2], *job])
            return context.get_dummy_value()

        return types.void(team, types.int64, arguments), emit

    return run


def _borrowed(context: Any, b: ir.IRBuilder, kind: Any, value: ir.Value) -> ir.Value:
    """Its arrays without their owners: threads would fight over the reference counts, and a tape outlives them."""
    if isinstance(kind, types.BaseTuple):
        parts = zip(kind, cgutils.unpack_tuple(b, value), strict=True)
        return context.make_tuple(b, kind, [_borrowed(context, b, *part) for part in parts])
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, b, value)
        array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
        return array._getvalue()
    return value


def _emit_entry(context: Any, module: ir.Module, dispatcher: Any, arguments: Any) -> ir.Function:
    """A plain C function that runs one item, with the arguments that lie on the caller's stack."""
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
def _load(_typing: Any, slot: Any) -> Any:
    return types.int64(slot), lambda _context, b, _signature, args: b.load_atomic(args[0], "acquire", 8)


@intrinsic
def _add(_typing: Any, slot: Any, amount: Any) -> Any:
    return types.int64(slot, types.int64), lambda _context, b, _signature, args: b.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _replace(_typing: Any, slot: Any, old: Any, new: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return b.extract_value(b.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(slot, types.int64, types.int64), emit


@compiled
def _take_items(board: Team, thread: int) -> None:
    """The job is read only after a claim: it cannot end, and so cannot change, until that item is counted as done."""
    threads, done = board[_THREADS], 0
    for turn in range(threads):
        run = at(board, (_RUNS + (thread + turn) % threads * _RUN_SIZE,))
        while True:
            unclaimed = _load(run)
            if unclaimed == 0:
                break
            if _replace(run, unclaimed, unclaimed - 1):
                _call(board[_FUNCTION], board[_ARGUMENTS], run[1] - unclaimed)
                done += 1
    if done:
        _add(at(board, (_DONE,)), done)


@compiled
def _run(board: Team, items: int, function: int, arguments: Pointer) -> None:
    if items == 1:
        _call(function, _address(arguments), 0)
        return
    board[_FUNCTION], board[_ARGUMENTS], board[_DONE] = function, _address(arguments), 0
    threads = board[_THREADS]
    for thread in range(threads):
        run = at(board, (_RUNS + thread * _RUN_SIZE,))
        run[1] = (thread + 1) * items // threads
        _add(run, run[1] - thread * items // threads)
    _add(at(board, (_JOBS,)), 1)
    for _ in range(_load(at(board, (_SLEEPERS,)))):
        _add(at(board, (_SLEEPERS,)), -1)
        _sem_post(at(board, (_SEMAPHORE,)))
    _take_items(board, 0)
    waited = 0
    while _load(at(board, (_DONE,))) < items:
        waited += 1
        if waited > _CALLER_PATIENCE:
            _usleep(50)  # a helper lost its core in mid-item, so let it have ours


@compiled
def _post(board: Team, items: int, function: int, arguments: Pointer, size: int) -> None:
    if board[_RECORDING]:
        end = board[_TAPE_END]
        assert end + 3 + size <= len(board), "the step has too many kernel calls to record"
        board[end], board[end + 1], board[end + 2], board[_TAPE_END] = function, items, size, end + 3 + size
        for slot in range(size):
            board[end + 3 + slot] = arguments[slot]
    _run(board, items, function, arguments)


@compiled
def replay(board: Team, tape: Ints) -> None:
    start = 0
    while start < len(tape):
        _run(board, tape[start + 1], tape[start], at(tape, (start + 3,)))
        start += 3 + tape[start + 2]


@compiled
def _help(board: Team, thread: int) -> None:
    """A helper that falls asleep just as a job is posted misses that job, which the others finish."""
    seen = 0
    while True:
        idle = 0
        while idle < _HELPER_PATIENCE:
            jobs = _load(at(board, (_JOBS,)))
            if jobs != seen:
                seen, idle = jobs, 0
                _take_items(board, thread)
            else:
                idle += 1
                _sched_yield()
        _add(at(board, (_SLEEPERS,)), 1)
        _sem_wait(at(board, (_SEMAPHORE,)))
