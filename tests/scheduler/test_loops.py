import random
from array import array
from pathlib import Path

import pytest

from steadylm.scheduler.sequence import is_looping
from steadylm.text.tokenizer import load_tokenizer

RANDOM = random.Random(0).choices(range(50_000), k=3000)


def ends_at(output, prompt=()):
    tokens = array("i", prompt)
    for count, token in enumerate(output, 1):
        tokens.append(token)
        if is_looping(tokens, count):
            return count
    return None


@pytest.mark.parametrize(("period", "run"), [(1, 1024), (7, 1024), (512, 1024), (513, 4096), (2048, 4096)])
def test_a_loop_ends_once_it_has_repeated_for_long(period, run):
    lead_in = RANDOM[-100:]
    assert 0 <= ends_at(lead_in + (RANDOM[:period] * 8000)[:8000]) - (100 + period + run) < 16


def test_the_prompt_does_not_count():
    assert ends_at([7] * 1000, prompt=[7] * 2000) is None


def test_tables_and_code_are_left_alone(real_model):
    tokenizer = load_tokenizer(real_model)
    table = "".join(f"| {batch_slot} | 0 | 0 | 0 | n/a | n/a |\n" for batch_slot in range(400))
    zeros = "".join(f"row{batch_slot} = [{'0, ' * 100}]\n" for batch_slot in range(20))
    for text in (table, zeros, Path(random.__file__).read_text()):
        assert ends_at(tokenizer.encode(text)) is None
