"""The engine process: `python -m steadylm.engine.process FD`, where FD is a socket to the parent.

Nothing here catches an exception from a step. The process dies, and the supervisor starts another.
"""

import dataclasses
import importlib
import signal
import socket
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from steadylm.core.channel import Channel
from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.results import Admitted
from steadylm.engine.anteroom import Anteroom
from steadylm.engine.inbox import Inbox
from steadylm.engine.protocol import CODEC, Add, Cancel, Load, LoadFailed, Message, Progress, Ready
from steadylm.text.guides.lexicon import Lexicon

if TYPE_CHECKING:
    from steadylm.engine.engine import Engine
    from steadylm.text.guides.matching import Compiler


def run_steps(engine: "Engine", anteroom: Anteroom, inbox: Inbox, channel: Channel[Message]) -> NoReturn:
    scheduler = engine.scheduler
    while True:
        if not scheduler.sequences and not anteroom:
            inbox.wait()
        began_at_s = time.monotonic()
        for message in inbox.take():
            assert isinstance(message, Add | Cancel)
            message.apply(anteroom)
        anteroom.pass_on()
        plan = scheduler.schedule()
        if plan.admissions:
            channel.send(Admitted(plan.started(), began_at_s))
        report = engine.run(plan)
        stats = dataclasses.replace(report.stats, queued=report.stats.queued + len(anteroom))
        channel.send(dataclasses.replace(report, stats=stats, began_at_s=began_at_s, ended_at_s=time.monotonic()))


def _load(load: Load, channel: Channel[Message]) -> tuple["Engine", Anteroom]:
    import torch

    from steadylm.engine.engine import load_engine
    from steadylm.runner.sizing import block_bytes

    torch.set_grad_enabled(False)
    compiler = _grammar_compiler(load.lexicon) if load.lexicon else None  # now, as it would stall the streams later
    checkpoint = Checkpoint.open(Path(load.folder))
    engine = load_engine(checkpoint, load.settings, lambda text: channel.send(Progress(text)), load.capacity)
    capacity = engine.scheduler.capacity
    pool_bytes = capacity.num_blocks * block_bytes(engine.model, capacity.block_size)
    channel.send(Ready(capacity, pool_bytes, torch.cuda.memory_reserved() if load.settings.device == "cuda" else 0))
    return engine, Anteroom(engine.scheduler, compiler)


def _grammar_compiler(lexicon: Lexicon) -> "Compiler | None":
    from steadylm.text.guides.matching import Compiler

    try:
        return Compiler(lexicon)
    except ValueError as error:  # the check of each guide fails likewise, so none will get here
        print(f"Guided decoding is off, as llguidance cannot use this tokenizer: {error}", file=sys.stderr)
        return None


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    channel = Channel(socket.socket(fileno=int(sys.argv[1])), CODEC)
    inbox = Inbox(channel)
    importlib.import_module("steadylm.engine.engine")  # this takes seconds, while the parent loads the tokenizer
    inbox.wait()
    (load,) = inbox.take()
    assert isinstance(load, Load)
    try:
        engine, anteroom = _load(load, channel)
    except SetupError as error:
        channel.send(LoadFailed(str(error)))
        sys.exit(1)
    run_steps(engine, anteroom, inbox, channel)


if __name__ == "__main__":
    main()
