from hypothesis import example, given
from hypothesis import strategies as st

from steadylm.text.detokenizer import IncrementalDetokenizer, StopStrings

TEXTS = st.text() | st.text("ab \n\t𠮷é🙂你", max_size=30)


def stream(vocabulary, token_ids, stops=(), every=1, echoed=()):
    """The chunks shown when a span is taken after each `every` tokens, and how many tokens were used."""
    text, chunks, used = IncrementalDetokenizer(vocabulary, StopStrings(stops), skip_special_tokens=True), [], 0
    text.echo(echoed)
    for used, token_id in enumerate(token_ids, 1):
        if text.add(token_id):
            break
        if used % every == 0:
            chunks.append(vocabulary.decode_span(text.take(final=False)))
    return [*chunks, vocabulary.decode_span(text.take(final=True))], used


@given(text=TEXTS, every=st.integers(1, 4), split=st.integers(2, 9))
@example(text="  👨‍👩‍👧 𠮷野家\r\n\t x  ", every=1, split=2)
def test_prompt_and_chunks_join_to_what_the_tokenizer_decodes(tokenizer, vocabulary, text, every, split):
    token_ids = tokenizer.encode("Say " + text)
    chunks, _ = stream(vocabulary, token_ids[split:], every=every, echoed=token_ids[:split])
    assert "".join(chunks) == tokenizer.decode(token_ids, skip_special_tokens=True)


def test_an_output_keeps_the_space_that_parts_it_from_the_prompt(tokenizer, vocabulary):
    output = tokenizer.encode("The quick brown")[len(tokenizer.encode("The")) :]
    assert "".join(stream(vocabulary, output)[0]) == " quick brown"


@given(token_ids=st.lists(st.integers(0, 400), max_size=40), every=st.integers(1, 4))
def test_any_tokens_stream_as_they_read_unstreamed(vocabulary, token_ids, every):
    whole = b"".join(vocabulary.token_bytes(token_id, True) for token_id in token_ids).decode(errors="replace")
    assert "".join(stream(vocabulary, token_ids, every=every)[0]) == whole


@given(
    text=st.text("ab é🙂", max_size=25),
    stops=st.lists(st.text("ab é🙂", max_size=4), max_size=4),
    every=st.integers(1, 3),
)
@example(text="aaab", stops=["aab"], every=1)
@example(text="b 🙂a", stops=["🙂ab"], every=1)
def test_output_ends_before_the_first_stop_string_and_none_of_it_leaks(tokenizer, vocabulary, text, stops, every):
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    data, count = b"", 0
    for count, token_id in enumerate(token_ids, 1):  # noqa: B007
        data += vocabulary.token_bytes(token_id)
        if found := [data.index(stop.encode()) for stop in stops if stop and stop.encode() in data]:
            data = data[: min(found)]
            break
    chunks, used = stream(vocabulary, token_ids, stops, every)
    assert ("".join(chunks), used) == (data.decode(), count)


def test_only_what_may_begin_a_stop_string_is_held_back(tokenizer, vocabulary):
    text = IncrementalDetokenizer(vocabulary, StopStrings(["fox jumps"]), skip_special_tokens=True)
    for token_id in tokenizer.encode(" The quick fox ju"):
        text.add(token_id)
    assert vocabulary.decode_span(text.take(final=False)) == " The quick "
    assert vocabulary.decode_span(text.take(final=True)) == "fox ju"


def test_a_stop_string_completed_too_early_to_count_never_counts(tokenizer, vocabulary):
    text = IncrementalDetokenizer(vocabulary, StopStrings(["fox", "fox jumped"]), skip_special_tokens=True)
    early = tokenizer.encode("The fox")
    token_ids = tokenizer.encode("The fox jumps")
    assert not any(text.add(token_id, may_stop=index >= len(early)) for index, token_id in enumerate(token_ids))


def test_only_the_special_tokens_that_are_kept_show(vocabulary):
    text = IncrementalDetokenizer(vocabulary, StopStrings([]), skip_special_tokens=True, kept_ids={2})
    for token in (1, 2, 0):
        text.add(token)
    assert vocabulary.decode_span(text.take(final=True)).encode() == vocabulary.token_bytes(2)
