import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadylm.text.reasoning_counter import ReasoningCounter, reasoning_markers
from steadylm.text.tool_parsers.base import ReasoningDelta
from steadylm.text.tool_parsers.formats import REASONING_PARSERS
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.parsers import create_tool_parser
from steadylm.text.tool_parsers.turn import ReasoningState

ANALYSIS = ["<|channel|>", "analysis", "<|message|>"]


def count(pieces, name="think", prompt="", cuts=(), tool_format="hermes"):
    """Each piece is a token. `cuts` are the places at which a new response starts."""
    output_format = OutputFormat(tool_format, True, reasoning_format=name)
    markers = reasoning_markers(output_format, ReasoningState.after(prompt, REASONING_PARSERS[name]))
    counter, counts = ReasoningCounter(markers, lambda token: pieces[token].encode()), []
    for start, end in itertools.pairwise([0, *sorted(cuts), len(pieces)]):
        counter.add(range(start, end), final=False)
        counts.append(counter.count)
    counter.add((), final=True)
    assert sorted([*counts, counter.count]) == [*counts, counter.count]
    return counter.count


@pytest.mark.parametrize(
    ("pieces", "options", "expected"),
    [
        (["<think>", "a", "b", "</think>", "c"], {}, 2),
        (["\n", "<", "think", ">a", "b", ".</", "think>", "c"], {}, 3),
        (["<think>", "</think>", "c"], {}, 0),
        (["<think>", "a", "</", "thi"], {}, 3),
        (["a", "<think>", "b", "</think>"], {}, 0),
        (["<think>", "a", "</think>", "<think>", "b"], {}, 1),
        (["a", "b", "</think>", "c"], {"prompt": "<think>\n"}, 2),
        (["<think>", "a", "</think>"], {"prompt": "<think>"}, 1),
        (["<", "t"], {"prompt": "<think>"}, 2),
        (["a", "</think>"], {"prompt": "<think></think>"}, 0),
        ([], {"prompt": "<think>"}, 0),
        ([*ANALYSIS, "a", "<|end|>", "<|start|>", "assistant", *ANALYSIS, "b", "c"], {"name": "harmony"}, 3),
        (["<|inner_prefix|>", "a", "<|tools_prefix|>", "[", "]"], {"name": "apertus", "tool_format": "apertus"}, 1),
    ],
)
def test_the_tokens_between_the_markers_count_however_they_arrive(pieces, options, expected):
    assert count(pieces, **options) == count(pieces, **options, cuts=range(len(pieces))) == expected


@pytest.mark.parametrize("name", REASONING_PARSERS)
@given(data=st.data(), is_opened=st.booleans())
def test_with_a_token_for_each_character_the_count_is_the_length_of_what_the_parser_reads(name, data, is_opened):
    begin, end = REASONING_PARSERS[name].begin, REASONING_PARSERS[name].end
    text = "".join(data.draw(st.lists(st.sampled_from([begin, end, begin[:3], end[:-1], "x"]), max_size=8)))
    prompt, cuts = begin if is_opened else "", data.draw(st.lists(st.integers(0, len(text)), max_size=5))
    parser = create_tool_parser("hermes", (), name, prompt)
    events = parser.feed(text) + parser.finish()
    assert count(text, name, prompt, cuts) == sum(len(each.text) for each in events if isinstance(each, ReasoningDelta))
