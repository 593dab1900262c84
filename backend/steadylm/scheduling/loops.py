"""Telling when an output has fallen into a loop.

Only exact repetition counts, and only for long: the rows of a table and the lines of a program differ
somewhere within a thousand tokens, however alike they look.
"""

from array import array

_CHECK_EVERY = 16
_LIMITS = ((1024, 512), (4096, 2048))
"""(run, period): a loop is `run` tokens in a row that each equal the one a fixed distance of at most `period` back."""


def is_looping(tokens: "array[int]", num_output: int) -> bool:
    """A function of the last `num_output` tokens alone, with no state to lose, and a cost that no length raises."""
    if num_output % _CHECK_EVERY:
        return False
    return any(
        tokens[-run:].tobytes() in tokens[-min(num_output, run + period) : -1].tobytes()
        for run, period in _LIMITS
        if num_output > run
    )
