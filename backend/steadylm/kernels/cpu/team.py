"""The threads that share a kernel's work.

Triton's threads share our cores, so at any moment one of ours may be descheduled. OpenMP would then stall at
every kernel's closing barrier. Here the caller posts a job on a board and starts on its items; helpers take
items when they are around, and the caller waits only for items that have been taken.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu.compiler import Ints, at, compiled

Team = Ints
"""The board. One thread at a time may post jobs on it."""

# Its slots. Those that different threads write lie on different cache lines.
_UNCLAIMED, _ITEMS, _FUNCTION, _ARGUMENTS, _DONE, _SLEEPERS, _SEMAPHORE, _BOARD_SIZE = 0, 1, 2, 3, 16, 32, 48, 64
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
    board = np.zeros(_BOARD_SIZE, np.int64)
    ctypes.CDLL(None).sem_init(ctypes.c_void_p(board[_SEMAPHORE:].ctypes.data), 0, 0)
    for _ in range(threads - 1):
        threading.Thread(target=_help, args=(board,), daemon=True).start()
    return board


def work_item(function: Callable[..., None]) -> Any:
    """Turn `f(item, *arguments)` into `f(team, items, arguments)`, which compiled code calls to run every item."""
    dispatcher = compiled(function)

    @intrinsic
    def run(_typing: Any, team: Any, items: Any, arguments: Any) -> Any:
        def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
            entry = _emit_entry(context, b.module, dispatcher, arguments)
            addresses = [b.ptrtoint(value, _I64) for value in (entry, cgutils.alloca_once_value(b, args[2]))]
            post = _post.get_compile_result(types.void(team, types.int64, types.int64, types.int64))
            context.add_linking_libs([post.library])
            context.call_internal(b, post.fndesc, post.signature, [*args[:2], *addresses])
            return context.get_dummy_value()

        return types.void(team, types.int64, arguments), emit

    return run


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
def _take_items(board: Team) -> bool:
    """The job is read only after a claim: it cannot end, and so cannot change, until that item is done."""
    worked = False
    while True:
        unclaimed = _load(at(board, (_UNCLAIMED,)))
        if unclaimed == 0:
            return worked
        if _replace(at(board, (_UNCLAIMED,)), unclaimed, unclaimed - 1):
            _call(board[_FUNCTION], board[_ARGUMENTS], board[_ITEMS] - unclaimed)
            _add(at(board, (_DONE,)), 1)
            worked = True


@compiled
def _post(board: Team, items: int, function: int, arguments: int) -> None:
    if items == 1:
        _call(function, arguments, 0)
        return
    board[_ITEMS], board[_FUNCTION], board[_ARGUMENTS], board[_DONE] = items, function, arguments, 0
    _add(at(board, (_UNCLAIMED,)), items)
    for _ in range(_load(at(board, (_SLEEPERS,)))):
        _add(at(board, (_SLEEPERS,)), -1)
        _sem_post(at(board, (_SEMAPHORE,)))
    _take_items(board)
    waited = 0
    while _load(at(board, (_DONE,))) < items:
        waited += 1
        if waited > _CALLER_PATIENCE:
            _usleep(50)  # a helper lost its core in mid-item, so let it have ours


@compiled
def _help(board: Team) -> None:
    """A helper that falls asleep just as a job is posted misses that job, which the others finish."""
    while True:
        idle = 0
        while idle < _HELPER_PATIENCE:
            idle = 0 if _take_items(board) else idle + 1
            _sched_yield()
        _add(at(board, (_SLEEPERS,)), 1)
        _sem_wait(at(board, (_SEMAPHORE,)))
