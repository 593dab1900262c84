import pytest

from tests.support.server import running_server
from tests.support.triton import WITH_LOGPROBS, Stream, text_of, tokens_and_logprobs
from tests.support.waiting import is_idle, wait_until

DRAFTED, ACCEPTED = "steadylm_draft_tokens_total", "steadylm_draft_tokens_accepted_total"
PLAIN = {"text_input": "The quick brown fox", "max_tokens": 60, "ignore_eos": True, "stream": True, **WITH_LOGPROBS}


@pytest.mark.long
def test_a_server_that_drafts_answers_alike_across_a_cancel_and_a_restart(tiny_server, tiny_model):
    def answers(server, requests):
        return [
            (tokens_and_logprobs(each), text_of(*each))
            for each in map(list, [Stream(server, **each) for each in requests])
        ]

    ((_, text),) = answers(tiny_server, [PLAIN])
    stop = next(text[at : at + 2] for at in range(20, len(text)) if text[at : at + 2].isascii())
    requests = [
        PLAIN,
        PLAIN | {"stop_words": [stop]},
        PLAIN | {"temperature": 1.0, "seed": 3, "frequency_penalty": 2.0},
    ]
    long = PLAIN | {"max_tokens": 1000, "detect_loops": False}

    flags = ["--set=speculative_config.decoding_type=DraftTarget", f"--speculative_model={tiny_model}"]
    with running_server(tiny_model, *flags, "--max_batch_size=8", "--disable_overlap_scheduler=false") as server:
        assert answers(server, requests) == answers(tiny_server, requests)
        wait_until(lambda: is_idle(server))
        before = server.metrics()
        assert before[DRAFTED] > before[ACCEPTED] > 40

        cancelled, survivor = Stream(server, **long), Stream(server, **long)
        first, _ = next(survivor), next(cancelled)
        server.find_process("steadylm.engine.process").kill()
        cancelled.cancel()
        assert tokens_and_logprobs([first, *survivor]) == tokens_and_logprobs(Stream(tiny_server, **long))
        wait_until(lambda: server.metrics()["steadylm_engine_restarts_total"] == 1 and is_idle(server))
        assert server.metrics()[ACCEPTED] > before[ACCEPTED] + 400
