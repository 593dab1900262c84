import os
import re

import pytest
from click.testing import CliRunner

from perf.accuracy.perplexity import main


def scores(arguments):
    output = CliRunner().invoke(main, f"--passages 1 {arguments}", catch_exceptions=False).stdout
    return {name: float(value) for name, value in re.findall(r"^(.+): ([\d.]+)", output, re.MULTILINE)}


@pytest.mark.long
def test_only_the_chosen_modes_are_scored_and_the_default_comes_first():
    assert list(scores("-m int8 -m default")) == ["default", "--quantization int8"]


@pytest.mark.long
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP must name a built checkout of llama.cpp")
def test_llama_cpp_scores_the_same_weights_as_we_do():
    ours, theirs = scores(f"-m default -m F16 --llama-cpp {os.environ['LLAMA_CPP']}").values()
    assert theirs == pytest.approx(ours, rel=0.002)
