"""Joining the ranks in a torch.distributed group, and leading or following in it."""

import contextlib
import gc
import importlib
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import NoReturn

import torch
from torch import distributed

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.ranks import check_ranks, notices
from steadylm.core.settings import Settings
from steadylm.engine.engine import Engine
from steadylm.engine.loading import Loaded, load_engine
from steadylm.engine.protocol import Forked, Load, Message, Progress
from steadylm.engine.ranks.orders import Leading, follow
from steadylm.engine.ranks.processes import Followers
from steadylm.models.ranks import Ranks
from steadylm.runner.out_of_memory import AllocationError, Stage, allocating
from steadylm.scheduling.spread import of_each

_LOAD_TIMEOUT = timedelta(minutes=30)


def lead(
    checkpoint: Checkpoint,
    load: Load,
    send: Callable[[Message], None],
    give_up: Callable[[str], NoReturn],
    lifetime: contextlib.ExitStack,
) -> tuple[Loaded, Engine]:
    settings = load.settings
    check_ranks(checkpoint, settings)
    for notice in notices(checkpoint, settings):
        send(Progress(notice))
    if settings.kernels == "auto" and (settings.device == "cpu" or not torch.backends.cuda.is_built()):
        importlib.import_module("steadylm.kernels.cpu.backend")  # once for all
    meeting = f"/proc/self/fd/{os.memfd_create('ranks')}"  # a file that needs no port, and goes with its last user
    followers = Followers(settings.tp_size, partial(_follow, checkpoint, load, meeting))
    send(Forked(tuple(followers.pids)))
    followers.watch(give_up)
    lifetime.enter_context(followers.blamed())
    loaded, engine = _load(checkpoint, load, meeting, 0, lambda text: send(Progress(text)))
    engine.runner = Leading(engine.runner, loaded.ranks, followers.connections, _patience_s(settings))
    return loaded, engine


@allocating(Stage.JOINING_RANKS)
def join(settings: Settings, meeting: str, index: int) -> Ranks:
    """Returns once every rank has come to the file `meeting`."""
    size, device = settings.tp_size, None
    if settings.device != "cpu" and torch.cuda.is_available():
        if (found := torch.cuda.device_count()) < size:
            raise SetupError(f"tp_size {size} needs as many GPUs in this machine, and torch finds {found}; lower it.")
        torch.cuda.set_device(device := torch.device("cuda", index))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
    with contextlib.nullcontext() if device else _starting_patient_threads():
        distributed.init_process_group(
            "nccl" if device else "gloo",
            timeout=_LOAD_TIMEOUT,
            world_size=size,
            rank=index,
            store=distributed.FileStore(meeting, size),  # type: ignore[attr-defined]
            device_id=device,
        )
    return Ranks(
        index, size, settings.deterministic or not device, settings.expert_groups, settings.enable_attention_dp
    )


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """They preempt nobody when they wake. gloo's event loop would spin, on the core of the thread that it waits for."""
    is_usual = os.sched_getscheduler(0) == os.SCHED_OTHER

    def choose(policy: int) -> None:
        if is_usual:
            with contextlib.suppress(OSError):  # a sandbox without policies
                os.sched_setscheduler(0, policy, os.sched_param(0))

    choose(os.SCHED_BATCH)
    yield
    choose(os.SCHED_OTHER)


def _follow(checkpoint: Checkpoint, load: Load, meeting: str, index: int, connection: socket.socket) -> None:
    loaded, engine = _load(checkpoint, load, meeting, index, lambda text: None)
    gc.freeze()
    follow(engine, loaded.ranks, connection)


def _load(
    checkpoint: Checkpoint, load: Load, meeting: str, index: int, progress: Callable[[str], None]
) -> tuple[Loaded, Engine]:
    capacity = load.capacity and of_each(load.capacity, load.settings.attention_dp_size)
    try:
        ranks = join(load.settings, meeting, index)
        loaded, engine = load_engine(checkpoint, load.settings, progress, capacity, ranks)
        with allocating(Stage.KV_POOL):  # NCCL may allocate at any collective, and the pool has just taken its share
            distributed.barrier()
    except AllocationError as error:
        raise SetupError(f"Rank {index}: {error}") from error
    assert distributed.group.WORLD is not None
    distributed.group.WORLD.set_timeout(timedelta(seconds=_patience_s(load.settings)))
    return loaded, engine


def _patience_s(settings: Settings) -> float:
    """Less than the supervisor's, which could not say which rank is at fault."""
    return settings.stall_timeout_s / 2
