"""The engine process: `python -m steadylm.engine.process FD`, where FD is a socket to the parent.

Nothing here catches an exception from a step. The process dies, and the supervisor starts another.
"""

import dataclasses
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
from steadylm.engine.inbox import Inbox
from steadylm.engine.protocol import CODEC, Add, Cancel, Load, LoadFailed, Message, Progress, Ready

if TYPE_CHECKING:
    from steadylm.engine.engine import Engine


def run_steps(engine: "Engine", inbox: Inbox, channel: Channel[Message]) -> NoReturn:
    scheduler = engine.scheduler
    while True:
        if not scheduler.sequences:
            inbox.wait()
        began_at_s = time.monotonic()
        for message in inbox.take():
            assert isinstance(message, Add | Cancel)
            message.apply(scheduler)
        plan = scheduler.schedule()
        if plan.admissions:
            channel.send(Admitted(plan.started(), began_at_s))
        report = engine.run(plan)
        channel.send(dataclasses.replace(report, began_at_s=began_at_s, ended_at_s=time.monotonic()))


def _load(load: Load, channel: Channel[Message]) -> "Engine":
    import torch  # after the inbox has started: this takes seconds

    from steadylm.engine.engine import load_engine
    from steadylm.runner.sizing import block_bytes

    torch.set_grad_enabled(False)
    checkpoint = Checkpoint.open(Path(load.folder))
    engine = load_engine(checkpoint, load.settings, lambda text: channel.send(Progress(text)), load.capacity)
    capacity = engine.scheduler.capacity
    pool_bytes = capacity.num_blocks * block_bytes(engine.model, capacity.block_size)
    channel.send(Ready(capacity, pool_bytes, torch.cuda.memory_reserved() if load.settings.device == "cuda" else 0))
    return engine


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    channel = Channel(socket.socket(fileno=int(sys.argv[1])), CODEC)
    inbox = Inbox(channel)
    inbox.wait()
    (load,) = inbox.take()
    assert isinstance(load, Load)
    try:
        engine = _load(load, channel)
    except SetupError as error:
        channel.send(LoadFailed(str(error)))
        sys.exit(1)
    run_steps(engine, inbox, channel)


if __name__ == "__main__":
    main()
