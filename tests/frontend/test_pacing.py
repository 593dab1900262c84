import pytest

from steadylm.frontend.pacer import SESSION_BUDGET, TRITON_BUDGET, Pacer


def pacer_for(stream_interval, budget=TRITON_BUDGET):
    return Pacer(stream_interval, budget, is_congested=lambda now_s: False)


def responses_each(stream_interval, streams, steps_per_s, seconds=10, budget=TRITON_BUDGET):
    pacer = pacer_for(stream_interval, budget)
    sent_at_s, unsent, counts = [0.0] * streams, [0] * streams, [0] * streams
    for step in range(1, steps_per_s * seconds + 1):
        now_s = step / steps_per_s
        for stream in range(streams):
            unsent[stream] += 1
            if unsent[stream] >= pacer.min_tokens and now_s - sent_at_s[stream] >= pacer.gap_s(now_s, streams):
                pacer.record_response(now_s)
                sent_at_s[stream], unsent[stream] = now_s, 0
                counts[stream] += 1
    return counts


@pytest.mark.parametrize(("stream_interval", "expected"), [("auto", 500), (1, 500), (8, 62)])
def test_a_light_load_gets_the_interval_asked_for(stream_interval, expected):
    assert responses_each(stream_interval, streams=1, steps_per_s=50) == [expected]


def test_auto_merges_tokens_as_streams_multiply():
    assert responses_each("auto", streams=16, steps_per_s=32) == [40] * 16


def test_a_session_sends_every_token_of_a_few_streams_and_merges_those_of_many():
    assert responses_each("auto", streams=16, steps_per_s=400, budget=SESSION_BUDGET) == [4000] * 16
    assert set(responses_each("auto", streams=1024, steps_per_s=40, budget=SESSION_BUDGET)) == {28}


def test_a_step_just_short_of_the_gap_does_not_double_it():
    assert pacer_for("auto").gap_s(0.15, num_streams=10, step_s=0.15) <= 0.15
    assert pacer_for("auto").gap_s(0.12, num_streams=10, step_s=0.03) > 0.12


@pytest.mark.parametrize(("stream_interval", "streams"), [(1, 8), (1, 100), ("auto", 1000)])
def test_no_setting_outruns_the_detokenizer_or_starves_a_stream(stream_interval, streams):
    counts = responses_each(stream_interval, streams, steps_per_s=200)
    assert sum(counts) <= 1.1 * 7680
    assert min(counts) >= 0.7 * 7680 / streams
