"""A worker's end of its pipes. The loop and its clock run in the worker, so it pays for no messages."""

import pickle
import sys
from collections.abc import Callable

from perf.load.closed_loop import Load, RunFailed, Stepper, drive


def serve(description: str, stepper_for: Callable[[Load], Stepper]) -> None:
    """Until the benchmark closes standard input. The last argument is the descriptor to answer on."""
    with open(sys.stdin.fileno(), "rb") as loads, open(int(sys.argv[-1]), "wb") as answers:

        def answer(content: object) -> None:
            pickle.dump(content, answers)
            answers.flush()

        answer(description)
        while loads.peek():
            load = pickle.load(loads)
            try:
                answer(drive(stepper_for(load), load))
            except RunFailed as error:
                answer(error)
                return
