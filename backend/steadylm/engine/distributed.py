"""Tensor parallelism across processes: starts the ranks, and sends them each step's plan.

Rank 0 is the engine process itself, and it alone has a scheduler. It forks the other ranks, the workers, and sends each
plan to them over a socket. All ranks then make the same calls to their model runners, and so meet in the same
collectives. Workers send nothing back: a worker that falls behind holds up the next collective.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import distributed

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.tensor_parallel import check_tp_size, tp_notices
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder, load_engine, release_engine_memory
from steadylm.engine.engine import Engine, StepRunner
from steadylm.engine.messages import EngineMessage, LoadEngine, LoadProgress, WorkersForked
from steadylm.models.tensor_parallel import TPGroup
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.runner.out_of_memory import AllocationError, Stage, allocating
from steadylm.scheduler.dp_attention import rank_capacity, with_own_copies
from steadylm.scheduler.output import (
    Admission,
    BlockCopy,
    BlockFork,
    Draft,
    ModelRunnerOutput,
    SchedulerOutput,
    StateLoad,
    StateSave,
)
from steadylm.system.errors import EngineFault, SetupError
from steadylm.system.ipc import Channel, Codec
from steadylm.system.process import die_with_parent

_LOAD_TIMEOUT = timedelta(minutes=30)


def start_tp_group(
    checkpoint: Checkpoint,
    load: LoadEngine,
    send: Callable[[EngineMessage], None],
    fail: Callable[[str], NoReturn],
    lifetime: contextlib.ExitStack,
    *,
    all_reduce: bool = False,
) -> tuple[EngineBuilder, Engine]:
    """`all_reduce` makes any ranks sum as GPUs do by default. It is for tests and benchmarks without GPUs."""
    settings = load.settings
    check_tp_size(checkpoint, settings)
    for notice in tp_notices(checkpoint, settings):
        send(LoadProgress(notice))
    if settings.kernels == "auto" and (settings.device == "cpu" or not torch.backends.cuda.is_built()):
        importlib.import_module("steadylm.kernels.cpu.backend")  # import before forking, so that it is done only once
    store_path = f"/proc/self/fd/{os.memfd_create('tp_group')}"  # needs no port, and disappears with the last rank
    join = partial(join_tp_group, settings, store_path, all_reduce=all_reduce)
    gc.freeze()  # or a full collection would write to every imported object, and each rank would copy those pages
    workers = WorkerProcesses(settings.tp_size, partial(_run_worker, checkpoint, load, join))
    send(WorkersForked(tuple(workers.pids)))
    workers.watch(fail)
    lifetime.enter_context(workers.explain_errors())
    with _naming_rank(0):
        tp_group = join(0)
    return _load_rank_0(checkpoint, load, tp_group, workers.connections, lambda text: send(LoadProgress(text)))


def reload_tp_group(
    checkpoint: Checkpoint, load: LoadEngine, tp_group: TPGroup, connections: list[socket.socket]
) -> tuple[EngineBuilder, Engine]:
    """Has every rank load other weights. Rank 0 must have released its engine, and the workers release theirs."""
    Channel.send_to_all([Channel(connection, WORKER_CODEC) for connection in connections], load)
    _wait_for_release()
    return _load_rank_0(checkpoint, load, tp_group, connections, lambda text: None)


def _load_rank_0(
    checkpoint: Checkpoint,
    load: LoadEngine,
    tp_group: TPGroup,
    connections: list[socket.socket],
    progress: Callable[[str], None],
) -> tuple[EngineBuilder, Engine]:
    builder, engine = _load(checkpoint, load, tp_group, progress)
    engine.runner = BroadcastingRunner(engine.runner, tp_group, connections, _collective_timeout_s(load.settings))
    return builder, engine


@allocating(Stage.JOINING_RANKS)
def join_tp_group(settings: Settings, store_path: str, rank: int, *, all_reduce: bool = False) -> TPGroup:
    """Initializes torch.distributed. Returns once every rank has opened the file store at `store_path`."""
    size, device = settings.tp_size, None
    if settings.device != "cpu" and torch.cuda.is_available():
        if (found := torch.cuda.device_count()) < size:
            raise SetupError(f"tp_size {size} needs as many GPUs in this machine, and torch finds {found}; lower it.")
        torch.cuda.set_device(device := torch.device("cuda", rank))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
    with contextlib.nullcontext() if device else _batch_scheduling():
        distributed.init_process_group(
            "nccl" if device else "gloo",
            timeout=_LOAD_TIMEOUT,
            world_size=size,
            rank=rank,
            store=distributed.FileStore(store_path, size),  # type: ignore[attr-defined]
            device_id=device,
        )
    tp_invariant = (settings.deterministic or not device) and not all_reduce
    return TPGroup(rank, size, tp_invariant, settings.expert_parallel_size, settings.enable_attention_dp)


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started here get SCHED_BATCH, so that they do not preempt others when they wake.

    Otherwise gloo's event loop spins on the core of the very thread that it is waiting for.
    """
    is_default = os.sched_getscheduler(0) == os.SCHED_OTHER

    def set_policy(policy: int) -> None:
        if is_default:
            with contextlib.suppress(OSError):  # a sandbox without policies
                os.sched_setscheduler(0, policy, os.sched_param(0))

    set_policy(os.SCHED_BATCH)
    yield
    set_policy(os.SCHED_OTHER)


def _run_worker(
    checkpoint: Checkpoint, load: LoadEngine, join: Callable[[int], TPGroup], rank: int, connection: socket.socket
) -> None:
    with _naming_rank(rank):
        tp_group = join(rank)
    while True:
        engine = _load(checkpoint, load, tp_group, lambda text: None)[1]
        gc.freeze()
        load = worker_loop(engine, tp_group, connection)
        del engine
        release_engine_memory()
        _wait_for_release()
        checkpoint = Checkpoint.open(Path(load.folder))


def _load(
    checkpoint: Checkpoint, load: LoadEngine, tp_group: TPGroup, progress: Callable[[str], None]
) -> tuple[EngineBuilder, Engine]:
    capacity = load.capacity and rank_capacity(load.capacity, load.settings.attention_dp_size)
    with _naming_rank(tp_group.rank):
        builder, engine = load_engine(checkpoint, load.settings, progress, capacity, tp_group)
        with allocating(Stage.KV_POOL):  # NCCL may allocate at any collective, and the pool has just taken its share
            distributed.barrier()
    _set_collective_timeout(timedelta(seconds=_collective_timeout_s(load.settings)))
    return builder, engine


@contextlib.contextmanager
def _naming_rank(rank: int) -> Iterator[None]:
    try:
        yield
    except AllocationError as error:
        raise SetupError(f"Rank {rank}: {error}") from error


def _wait_for_release() -> None:
    """No rank may measure the free memory while another still holds its old engine."""
    _set_collective_timeout(_LOAD_TIMEOUT)
    distributed.barrier()


def _set_collective_timeout(timeout: timedelta) -> None:
    assert distributed.group.WORLD is not None
    distributed.group.WORLD.set_timeout(timeout)


def _collective_timeout_s(settings: Settings) -> float:
    """Shorter than the parent's stall timeout, because the parent could not say which rank is at fault."""
    return settings.stall_timeout_s / 2


class _Admission(NamedTuple):
    """Only rank 0 samples, so a worker gets only the parts of a request that the forward pass depends on."""

    batch_slot: int
    request: SequenceRequest
    cached_tokens: int
    lora_slot: int | None
    forks: tuple[BlockFork, ...]
    num_claimed: int

    @classmethod
    def of(cls, admission: Admission) -> "_Admission":
        request = admission.request
        sampling = SamplingParams(seed=0, temperature=0, return_prompt_scores=request.sampling.return_prompt_scores)
        output_ids = tuple(admission.tokens[len(request.prompt_ids) :].tolist())
        images = tuple(replace(image, data=b"") for image in request.images)  # rank 0 broadcasts their features
        reduced = replace(
            request,
            sampling=sampling,
            output_ids=output_ids,
            bad_words=(),
            grammar=None,
            beam_step=None,
            images=images,
            replay_ids=(),
        )
        return cls(
            admission.batch_slot,
            reduced,
            admission.cached_tokens,
            admission.lora_slot,
            admission.forks,
            admission.num_claimed,
        )

    def unpack(self) -> Admission:
        tokens = np.array(self.request.prompt_ids + self.request.output_ids, np.int32)
        return Admission(
            self.batch_slot,
            self.request,
            tokens,
            self.cached_tokens,
            None,
            self.lora_slot,
            self.forks,
            self.num_claimed,
        )


class _Draft(NamedTuple):
    entry: int
    size: int
    token_ids: tuple[int, ...]
    prefill_start: int
    prefill_length: int

    def unpack(self) -> Draft:
        return Draft(self.size, self.token_ids, range(self.prefill_start, self.prefill_start + self.prefill_length))


@dataclass(frozen=True)
class WorkerStep:
    """A `SchedulerOutput` in a form that can be sent to a worker."""

    ended_copies: tuple[int, ...]
    """The block copies that have completed on rank 0. A worker waits for its own before it runs the plan."""
    admissions: tuple[_Admission, ...]
    new_blocks: tuple[tuple[int, ...], ...]
    columns: tuple[tuple[int, ...], ...]
    drafts: tuple[_Draft, ...]
    copies: tuple[BlockCopy, ...]
    verifies_in_parallel: bool
    state_loads: tuple[StateLoad, ...]
    state_saves: tuple[StateSave, ...]

    @classmethod
    def of(cls, plan: SchedulerOutput, ended_copies: Iterable[int] = ()) -> "WorkerStep":
        columns = plan.sequence_ids, plan.batch_slots, plan.starts, plan.counts, plan.sampled, plan.draft_counts
        return cls(
            tuple(ended_copies),
            tuple(map(_Admission.of, plan.admissions)),
            plan.new_blocks.T.tolist(),
            np.array(columns).tolist(),
            tuple(
                _Draft(entry, d.size, d.token_ids, d.prefill.start, len(d.prefill)) for entry, d in plan.drafts.items()
            ),
            plan.copies,
            plan.verifies_in_parallel,
            plan.state_loads,
            plan.state_saves,
        )

    def plan(self) -> SchedulerOutput:
        ids, batch_slots, starts, counts, sampled, draft_counts = np.array(self.columns, np.int64)
        return SchedulerOutput(
            tuple(admission.unpack() for admission in self.admissions),
            np.array(self.new_blocks, np.int64).T,
            *(ids, batch_slots, starts, counts, sampled.astype(bool), draft_counts),
            {draft.entry: draft.unpack() for draft in self.drafts},
            self.copies,
            verifies_in_parallel=self.verifies_in_parallel,
            state_loads=self.state_loads,
            state_saves=self.state_saves,
        )


WORKER_CODEC: Codec[WorkerStep | LoadEngine] = Codec(WorkerStep, LoadEngine)


class BroadcastingRunner:
    """Rank 0's runner, which sends each plan to the workers before it runs it."""

    def __init__(
        self, runner: StepRunner, tp_group: TPGroup, connections: list[socket.socket], timeout_s: float
    ) -> None:
        for connection in connections:
            connection.settimeout(timeout_s)
        self._runner, self._channels = runner, [Channel(connection, WORKER_CODEC) for connection in connections]
        self._tp_group, self.connections = tp_group, connections
        self._ended: list[int] = []

    def forward(self, plan: SchedulerOutput) -> Any:
        Channel.send_to_all(self._channels, WorkerStep.of(plan, self._ended))
        self._ended.clear()
        return self._runner.forward(_local_plan(plan, self._tp_group))

    def sample(self, plan: SchedulerOutput, forward: Any) -> Callable[[], ModelRunnerOutput]:
        return self._runner.sample(plan, forward)

    def ended_copies(self, wait: bool) -> list[int]:
        ended = list(self._runner.ended_copies(wait))
        self._ended += ended
        return ended

    def prefault(self) -> bool:
        return self._runner.prefault()  # each worker sees for itself that it is idle

    def num_prefaulted_blocks(self) -> int:
        """Under DP attention each rank has its own pool, and the others are taken to have the same lead as this one."""
        num_pools = self._tp_group.size if self._tp_group.attention_dp else 1
        return num_pools * self._runner.num_prefaulted_blocks()


def worker_loop(engine: Engine, tp_group: TPGroup, connection: socket.socket) -> LoadEngine:
    """Runs rank 0's plans, until it asks for other weights."""
    channel = Channel(connection, WORKER_CODEC)
    while True:
        engine.prefault_while_idle(channel.wait)
        for step in channel.receive():
            if isinstance(step, LoadEngine):
                return step
            wait_for_copies(engine.runner, step.ended_copies)
            engine.launch(_local_plan(step.plan(), tp_group))


def _local_plan(plan: SchedulerOutput, tp_group: TPGroup) -> SchedulerOutput:
    return with_own_copies(plan, tp_group.rank, tp_group.size) if tp_group.attention_dp else plan


def wait_for_copies(runner: StepRunner, ended_copies: tuple[int, ...]) -> None:
    """Waits for this rank's part of the copies that have ended on rank 0. They end in the same order on all ranks."""
    for copy_id in ended_copies:
        ours = next(iter(runner.ended_copies(wait=True)))
        assert ours == copy_id


_MAX_ERROR_BYTES = 2000
_GRACE_S = 0.2
"""A dying process closes its connections before it can be seen to have ended."""


class WorkerProcesses:
    """The processes of ranks 1 and up. If any rank ends, all of them end.

    Workers are forked, because importing torch would cost each of them seconds, so CUDA must not be initialized yet.
    They are never reaped here, so that their pids cannot be reused until the engine's parent has seen them end.
    """

    def __init__(self, size: int, worker_loop: Callable[[int, socket.socket], None]) -> None:
        self._errors_read_end, errors_write_end = os.pipe()
        os.set_blocking(self._errors_read_end, False)
        self._reporting = threading.Lock()
        self.pids: list[int] = []
        self.connections: list[socket.socket] = []
        parent_pid = os.getpid()
        for rank in range(1, size):
            ours, theirs = socket.socketpair()
            # Python warns of the inbox thread, but workers never take its lock.
            with theirs, warnings.catch_warnings(action="ignore"):
                if not (pid := os.fork()):
                    _worker_main(parent_pid, rank, errors_write_end, worker_loop, theirs)
            self.pids.append(pid)
            self.connections.append(ours)

    def watch(self, fail: Callable[[str], NoReturn]) -> None:
        """Calls `fail` as soon as a worker ends, even if the engine is idle or stuck waiting for the device."""

        def wait_for_exit(pid: int) -> None:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            self._reporting.acquire()
            fail(self._describe_failure())

        for pid in self.pids:
            threading.Thread(target=wait_for_exit, args=(pid,), daemon=True).start()

    @contextlib.contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Replaces a collective's error, which does not name the rank that failed, with one that does."""
        try:
            yield
        except (RuntimeError, OSError):
            time.sleep(_GRACE_S)
            self._reporting.acquire()
            if failure := self._describe_failure():
                raise EngineFault(failure) from None
            raise

    def _describe_failure(self) -> str:
        """One rank's failure soon causes errors in the others, so a signal is reported in preference to an error."""
        events = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        states = [(rank, state) for rank, pid in enumerate(self.pids, 1) if (state := os.waitid(os.P_PID, pid, events))]
        for rank, state in states:
            if state.si_code == os.CLD_STOPPED:
                return f"Rank {rank} is stopped, and the others have given up waiting for it."
            if state.si_code != os.CLD_EXITED:
                if state.si_status == signal.SIGKILL:
                    return f"Rank {rank} was killed, which is how Linux ends a process when memory runs out."
                return f"Rank {rank} ended on {signal.strsignal(state.si_status)}."
        with contextlib.suppress(BlockingIOError):
            return os.read(self._errors_read_end, _MAX_ERROR_BYTES).partition(b"\0")[0].decode(errors="replace")
        return next((f"Rank {rank} ended with status {state.si_status}." for rank, state in states), "")


def _worker_main(
    parent_pid: int,
    rank: int,
    errors_write_end: int,
    worker_loop: Callable[[int, socket.socket], None],
    connection: socket.socket,
) -> NoReturn:
    def report(text: str) -> None:
        os.write(errors_write_end, text.encode(errors="replace")[:_MAX_ERROR_BYTES] + b"\0")

    try:
        die_with_parent()
        if os.getppid() == parent_pid:
            worker_loop(rank, connection)
    except SetupError as error:
        report(str(error))
    except EOFError:  # rank 0 has ended
        pass
    except Exception as error:
        traceback.print_exc()
        report(f"Rank {rank} failed with {type(error).__name__}; its traceback is in the log.")
    finally:
        os._exit(1)
