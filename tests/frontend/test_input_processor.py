"""Whatever tensors arrive, `InputProcessor` gives a request error or requests that the engine runs to their end."""

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from steadylm.config.settings import Settings
from steadylm.engine.messages import CODEC, AddSequences
from steadylm.frontend.input_processor import MAX_LOGPROBS, InputProcessor
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import Shape, input_fields
from steadylm.protocol.request import GenerationOptions, ResponseOptions, SamplingParams, TokenizedInputs
from steadylm.text.tokenizer import ModelTokenizer
from tests.support.beams import run_beams
from tests.support.engines import EngineFactory

FIELDS = {
    s: f
    for section in (TokenizedInputs, SamplingParams, GenerationOptions, ResponseOptions)
    for f in input_fields(section).values()
    for s in f.spellings
    if s != "prompt_source"  # errors would name its value, and not an input of the row
}
VALUES = {
    "BOOL": st.booleans(),
    "INT32": st.integers(1, 5) | st.integers(-2, 500) | st.integers(-(2**31), 2**31 - 1),
    "UINT64": st.integers(0, 2**64 - 1),
    "FP32": st.floats(0, 1, width=32) | st.floats(width=32),
    "STRING": st.text(max_size=5).map(str.encode) | st.binary(max_size=5),
}


@st.composite
def rows(draw):
    row = {"input_ids": draw(st.lists(st.integers(0, 400), min_size=1, max_size=20))}
    for name in draw(st.lists(st.sampled_from(sorted(FIELDS)), max_size=5)):
        size = 1 if FIELDS[name].shape is Shape.SCALAR else draw(st.integers(0, 3))
        values = st.lists(VALUES[FIELDS[name].dtype], min_size=size, max_size=size)
        row[name] = [draw(values), draw(values)] if FIELDS[name].shape is Shape.WORDS else draw(values)
    return row


@pytest.fixture(scope="module")
def parts(tiny_model):
    engines = EngineFactory(tiny_model)
    settings = Settings(model=str(tiny_model))
    return InputProcessor(ModelTokenizer.load(settings), None, settings, max_seq_len=16), engines


@settings(max_examples=600)
@given(row=rows())
def test_any_row_is_refused_by_name_or_served(parts, row):
    processor, engines = parts
    try:
        _, samples = processor.process([row])
    except RequestError as error:
        event("refused")
        message = str(error)
    else:
        add = CODEC.decode(CODEC.encode(AddSequences.of([samples[0].request])))
        assert add.shared == samples[0].request
        (output,) = run_beams(engines.new(blocks=1), [add.shared], [b"x"] * 500)
        assert 0 < len(output) <= 16 - len(add.shared.prompt_ids)
        return
    assert any(name in message for name in row), message


def test_an_output_without_max_tokens_ends_at_the_limit_on_logprobs(parts):
    row = {"input_ids": [5], "return_token_scores": [True], "num_top_tokens": [20], "num_return_sequences": [128]}
    _, samples = parts[0].process([row, row])
    assert {sample.request.sampling.max_tokens for sample in samples} == {MAX_LOGPROBS // (256 * 21)}


def test_returned_prompts_are_limited_for_all_samples_together(tiny_model):
    settings = Settings(model=str(tiny_model))
    processor = InputProcessor(ModelTokenizer.load(settings), None, settings, max_seq_len=2**16)
    row = {"input_ids": [5] * 2**15, "return_token_ids": [True], "num_return_sequences": [128]}
    processor.process([row])
    with pytest.raises(RequestError, match="return_token_ids asks for 8388608 prompt tokens"):
        processor.process([row, row])
