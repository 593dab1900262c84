"""The engine process and its busy loop: `python -m steadylm.engine.process FD`, where FD is a socket to the parent.

Any exception in a step, such as a CUDA fault or a lack of memory, ends the process. The parent then starts another.
"""

import contextlib
import dataclasses
import gc
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.pins import ModelChangedError, Pins, Reader
from steadylm.engine.beam_driver import BeamDriver
from steadylm.engine.engine import Engine
from steadylm.engine.grammar_queue import GrammarQueue
from steadylm.engine.messages import (
    CODEC,
    AddSequences,
    CancelSequence,
    CheckUpdate,
    EngineFailed,
    EngineMessage,
    EngineReady,
    LoadEngine,
    LoadProgress,
)
from steadylm.engine.sibling_queue import SiblingQueue
from steadylm.scheduler.dp_attention import rank_capacity
from steadylm.system.errors import EngineFault, SetupError
from steadylm.system.ipc import Channel
from steadylm.system.process import parent_channel
from steadylm.text.structured_output import TokenizerInfo

if TYPE_CHECKING:
    from steadylm.engine.builder import EngineBuilder
    from steadylm.engine.update_checker import UpdateChecker
    from steadylm.text.structured_output.matcher import GrammarCompiler


class Inbox:
    """Receives the parent's messages.

    A thread keeps reading, so that the parent's writes never wait for a step, and so that we exit when the parent does.
    """

    def __init__(self, channel: Channel[EngineMessage]) -> None:
        self._channel = channel
        self._messages: list[EngineMessage] = []
        self._arrival = threading.Condition()
        threading.Thread(target=self._listen, daemon=True).start()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Returns whether there is a message within the timeout."""
        with self._arrival:
            return bool(self._arrival.wait_for(lambda: self._messages, timeout_s))

    def take(self) -> list[EngineMessage]:
        """Returns all messages so far.

        It reads the socket too, because on busy cores the thread can be a step behind.
        """
        with self._arrival:
            self._read()
            messages, self._messages = self._messages, []
        return messages

    def _listen(self) -> NoReturn:
        while True:
            self._channel.wait()
            with self._arrival:
                self._read()
                self._arrival.notify()

    def _read(self) -> None:
        try:
            while messages := self._channel.receive(0):
                self._messages += messages
        except EOFError:
            os._exit(0)
        except Exception:
            traceback.print_exc()
            os._exit(1)


class LoadedEngine(NamedTuple):
    """Everything that refers to one version of the weights."""

    engine: Engine
    grammar_queue: GrammarQueue
    sibling_queue: SiblingQueue
    beams: BeamDriver
    update_checker: "UpdateChecker"


def run_steps(loaded: LoadedEngine, inbox: Inbox, channel: Channel[EngineMessage]) -> LoadEngine:
    """Returns when the parent has asked for other weights, and no work is left."""
    engine, grammar_queue, sibling_queue, beams, update_checker = loaded
    next_load = None
    while True:
        if not engine.has_work and not grammar_queue and not sibling_queue:
            if next_load:
                return next_load
            has_prefaulted = engine.prefault_while_idle(inbox.wait)
            if not has_prefaulted:  # otherwise an empty step reports the new pages, lest they be taken for a leak
                inbox.wait()
        began_at_s, answers = time.monotonic(), []
        for message in inbox.take():
            match message:
                case LoadEngine():
                    next_load = message
                case CheckUpdate():
                    answers.append(update_checker.check(message))
                case _:
                    assert isinstance(message, AddSequences | CancelSequence)
                    message.apply(beams)
        sibling_queue.promote_ready()
        grammar_queue.promote_ready()
        plan = engine.schedule()
        if started := beams.step_started(plan, began_at_s):
            channel.send(started)
        outputs = beams.complete(*engine.launch(plan))
        stats = dataclasses.replace(
            outputs.stats,
            queued=outputs.stats.queued + len(grammar_queue) + len(sibling_queue),
            touched_blocks=outputs.stats.touched_blocks + engine.runner.num_prefaulted_blocks(),
        )
        channel.send(dataclasses.replace(outputs, stats=stats, began_at_s=began_at_s, ended_at_s=time.monotonic()))
        for answer in answers:
            channel.send(answer)


class EngineLoader:
    """Builds the process's engines, one after another. The ranks and the grammar compiler outlast each engine."""

    def __init__(
        self, tokenizer_info: TokenizerInfo | None, channel: Channel[EngineMessage], lifetime: contextlib.ExitStack
    ) -> None:
        self._channel, self._lifetime = channel, lifetime
        # Build the compiler now, because doing so on first use would stall the running streams.
        self._compiler = _grammar_compiler(tokenizer_info) if tokenizer_info else None
        self._reload_ranks: Callable[[Checkpoint, LoadEngine], tuple[EngineBuilder, Engine]] | None = None

    def load(self, load: LoadEngine) -> LoadedEngine:
        from steadylm.engine.fingerprint_parts import engine_parts, why_not_reproducible
        from steadylm.engine.update_checker import UpdateChecker

        # Rank 0 checks for all ranks: it starts them after the first check, and waits for them before the second.
        with Pins.of_server().reading(dataclasses.replace(load.settings, model=load.folder), Reader.ENGINE):
            checkpoint = Checkpoint.open(Path(load.folder))
            builder, engine = self._build(checkpoint, load)
            update_checker = UpdateChecker(builder, checkpoint)
        capacity = engine.scheduler.capacity
        per_rank = rank_capacity(capacity, load.settings.attention_dp_size)
        platform = builder.kernels.platform
        gpu_bytes = platform.reserved_gpu_memory() * builder.tp_group.size
        pinned_bytes = per_rank.num_cpu_blocks * builder.block_bytes if platform.is_gpu else 0
        gc.freeze()  # otherwise each full collection walks every imported object, and holds up a step
        kv_cache_bytes = per_rank.num_blocks * (builder.block_bytes + builder.draft_block_bytes)
        parts, caveat = engine_parts(builder), why_not_reproducible(builder)
        self._channel.send(EngineReady(capacity, kv_cache_bytes, gpu_bytes, pinned_bytes, parts, caveat))
        grammar_queue = GrammarQueue(engine.scheduler, self._compiler)
        token_bytes = load.tokenizer_info.token_bytes if load.tokenizer_info else ()
        sibling_queue = SiblingQueue(engine.scheduler, grammar_queue)
        beams = BeamDriver(engine.scheduler, sibling_queue, token_bytes)
        return LoadedEngine(engine, grammar_queue, sibling_queue, beams, update_checker)

    def _build(self, checkpoint: Checkpoint, load: LoadEngine) -> tuple["EngineBuilder", Engine]:
        from steadylm.engine.builder import load_engine

        send = self._channel.send
        if load.settings.tp_size == 1:
            return load_engine(checkpoint, load.settings, lambda text: send(LoadProgress(text)), load.capacity)
        if self._reload_ranks:
            return self._reload_ranks(checkpoint, load)

        from steadylm.engine.distributed import BroadcastingRunner, reload_tp_group, start_tp_group

        builder, engine = start_tp_group(checkpoint, load, send, partial(_fail, self._channel), self._lifetime)
        assert isinstance(engine.runner, BroadcastingRunner)
        self._reload_ranks = partial(reload_tp_group, tp_group=builder.tp_group, connections=engine.runner.connections)
        return builder, engine


def _serve(load: LoadEngine, inbox: Inbox, channel: Channel[EngineMessage]) -> NoReturn:
    import torch

    from steadylm.engine.builder import release_engine_memory

    torch.set_grad_enabled(False)
    with contextlib.ExitStack() as lifetime:
        loader = EngineLoader(load.tokenizer_info, channel, lifetime)
        while True:
            load = run_steps(loader.load(load), inbox, channel)
            release_engine_memory()


def _grammar_compiler(tokenizer_info: TokenizerInfo) -> "GrammarCompiler | None":
    from steadylm.text.structured_output.matcher import GrammarCompiler

    try:
        return GrammarCompiler(tokenizer_info)
    except ValueError as error:  # the frontend's check of each grammar fails in the same way, so none arrives here
        print(f"Guided decoding is off, as llguidance cannot use this tokenizer: {error}", file=sys.stderr)
        return None


def _fail(channel: Channel[EngineMessage], cause: str, is_permanent: bool = False) -> NoReturn:
    with contextlib.suppress(OSError):
        channel.send(EngineFailed(cause, is_permanent))
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    channel = parent_channel(CODEC)
    inbox = Inbox(channel)
    importlib.import_module("steadylm.engine.builder")  # this takes seconds, while the parent loads the tokenizer
    inbox.wait()
    (load,) = inbox.take()
    assert isinstance(load, LoadEngine)
    try:
        _serve(load, inbox, channel)
    except (SetupError, EngineFault) as error:
        _fail(channel, str(error), is_permanent=isinstance(error, ModelChangedError))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # after a CUDA fault, tidying up can hang


if __name__ == "__main__":
    main()
