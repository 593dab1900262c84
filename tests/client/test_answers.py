import asyncio
import dataclasses
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer

from steadylm_client import AsyncClient, Client, Options

PROMPT = "The quick brown fox"
ODD_TEXT = 'a\u2028b\u2029c\x85d\re\r\n\ndata: f\x0b\x0c\x1c\x00"\\ 你好 🙂\x00'


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def byte_token(tokenizer, byte):
    return tokenizer.token_to_id(f"<0x{byte:02X}>")


def test_generate_gives_what_a_plain_http_request_gets(tiny_server, tiny_client, tokenizer):
    options = {"max_tokens": 6, "ignore_eos": True, "temperature": 0.9, "seed": 2**64 - 1, "return_log_probs": True}
    body = json.dumps({"text_input": PROMPT, "return_output_ids": True, **options}).encode()
    with urllib.request.urlopen(f"http://{tiny_server.http}/v2/models/ensemble/generate", body) as response:
        expected = json.load(response)

    result = tiny_client.generate(PROMPT, **options)
    (output,) = result.outputs
    assert (result.text, result.finish_reason) == (expected["text_output"], "length")
    assert (list(output.token_ids), list(output.log_probs)) == (expected["output_ids"], expected["output_log_probs"])
    assert (result.usage.input_tokens, result.usage.output_tokens) == (len(tokenizer.encode(PROMPT)), 6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        output.text = ""


def test_streamed_chunks_join_into_the_unary_samples(tiny_client, tokenizer):
    ends = range(3, tokenizer.get_vocab_size(), 6)  # so that the samples differ in length, and are padded
    options = Options(max_tokens=12, temperature=1, seed=7, num_return_sequences=4, stop_token_ids=ends)
    result = tiny_client.generate(PROMPT, return_log_probs=True, **options)
    chunks = list(tiny_client.stream(PROMPT, return_log_probs=True, **options))

    assert [output.index for output in result.outputs] == [0, 1, 2, 3]
    assert len({len(output.token_ids) for output in result.outputs}) > 1
    assert result.usage.output_tokens == sum(len(chunk.token_ids) for chunk in chunks)
    for whole in result.outputs:
        own = [chunk for chunk in chunks if chunk.index == whole.index]
        assert "".join(chunk.text for chunk in own) == whole.text
        assert sum((chunk.token_ids for chunk in own), ()) == whole.token_ids
        assert sum((chunk.log_probs for chunk in own), ()) == whole.log_probs
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + [whole.finish_reason]
        assert own[-1].usage.output_tokens == whole.usage.output_tokens


def test_text_messages_and_token_ids_are_one_prompt(tiny_client, tokenizer):
    text = "<turn>user\nthe dog</s><turn>assistant\n"
    ids = tokenizer.encode("<s>" + text, add_special_tokens=False).ids
    prompts = ["<s>" + text, [{"role": "user", "content": "the dog"}], ids, np.array(ids)]
    results = [tiny_client.generate(prompt, max_tokens=5, add_special_tokens=False) for prompt in prompts]
    assert len({(result.outputs[0].token_ids, result.usage.input_tokens) for result in results}) == 1


@pytest.mark.parametrize("length", [0, 1])
def test_answers_of_no_token_and_of_one_keep_their_types(tiny_client, tokenizer, length):
    token = byte_token(tokenizer, ord("x"))
    options = Options(max_tokens=1, logit_bias_ids=[token], logit_bias_values=[100], return_log_probs=True)
    options["stop_token_ids"] = [] if length else [token]
    for (output,) in (tiny_client.generate(PROMPT, **options).outputs, tiny_client.stream(PROMPT, **options)):
        assert (output.text, output.token_ids, len(output.log_probs)) == ("x" * length, (token,) * length, length)


def test_odd_characters_survive_the_round_trip(tiny_client, tokenizer):
    result = tiny_client.generate(ODD_TEXT, max_tokens=1, exclude_input_in_output=False)
    assert result.text.startswith(ODD_TEXT)
    assert result.outputs[0].log_probs is None


@pytest.mark.parametrize("character", ["\u2028", "\x85", "\r", "\n", "\x00"])
def test_no_character_splits_an_event(tiny_client, tokenizer, character):
    ids = [byte_token(tokenizer, byte) for byte in character.encode()]
    # Each byte outweighs the next until the penalty for using it applies.
    biases = [80 * (len(ids) - position) / 2 + 50 for position in range(len(ids))]
    stream = tiny_client.stream(
        PROMPT, max_tokens=len(ids), logit_bias_ids=ids, logit_bias_values=biases, repetition_penalty=100
    )
    assert "".join(chunk.text for chunk in stream) == character


def test_stop_sequences_and_a_lone_stop_string_end_the_answer(tiny_client, tokenizer):
    x = byte_token(tokenizer, ord("x"))
    options = Options(max_tokens=9, logit_bias_ids=[x], logit_bias_values=[100])
    assert tiny_client.generate(PROMPT, stop_words_list=[[5], [], [x, x, x]], **options).text == "xxx"
    assert tiny_client.generate(PROMPT, stop_words="xy", **options).text == "x" * 9
    assert tiny_client.generate(PROMPT, stop_words="xx", **options).finish_reason == "stop"


def test_the_server_takes_every_keyword(tiny_client):
    options = Options(
        images=[],
        add_special_tokens=False,
        add_generation_prompt=None,
        continue_final_message=None,
        tools=None,
        chat_template=None,
        chat_template_kwargs=None,
        truncate_prompt_tokens=2,
        cache_salt="salt",
        adapter=None,
        guided_decoding_guide_type="regex",
        guided_decoding_guide="[a-z]+",
        include_stop_str_in_output=True,
        input_lengths=2,
        pad_id=0,
        temperature=1,
        top_k=5,
        top_p=0.9,
        min_p=0.01,
        seed=0,
        num_return_sequences=1,
        repetition_penalty=1.1,
        presence_penalty=0.1,
        frequency_penalty=0.1,
        logit_bias_ids=[4],
        logit_bias_values=[1],
        embedding_bias_words=["dog"],
        embedding_bias_weights=[1],
        bad_words=["fox"],
        allowed_token_ids=range(2, 400),
        max_tokens=3,
        min_tokens=3,
        stop_words=["sun"],
        stop_token_ids=[5],
        stop_words_list=[[6, 7]],
        end_id=8,
        ignore_eos=False,
        detect_loops=False,
        time_limit_s=60,
        priority=7,
        return_log_probs=True,
        exclude_input_in_output=True,
        skip_special_tokens=False,
        beam_width=1,
        length_penalty=1,
        early_stopping=False,
        never_stop_early=False,
        template_time=None,
        replay_ids=None,
        replay_sample_index=None,
        return_seed=True,
        return_system_fingerprint=True,
    )
    assert options.keys() == Options.__annotations__.keys()
    usage = tiny_client.generate([9, 10, 0], **options).usage
    assert (usage.input_tokens, usage.output_tokens) == (2, 3)
    chat = [{"role": "user", "content": "the dog"}]
    lengths = [
        tiny_client.generate(chat, max_tokens=1, add_generation_prompt=on).usage.input_tokens for on in (False, True)
    ]
    assert lengths[0] < lengths[1]
    assert tiny_client.generate(PROMPT, **dict.fromkeys(options) | {"max_tokens": 1}).finish_reason


def test_threads_and_tasks_share_a_client_and_get_their_own_answers(tiny_client, tiny_url):
    options = [Options(max_tokens=4, temperature=1, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda own: tiny_client.generate(PROMPT, **own).text, options))

    async def both_ways(client, own):
        streamed = "".join([chunk.text async for chunk in client.stream(PROMPT, **own)])
        return streamed, (await client.generate(PROMPT, **own)).text

    async def all_at_once():
        async with AsyncClient(tiny_url) as client:
            return await asyncio.gather(*(both_ways(client, own) for own in options))

    assert len(set(texts)) > 1
    assert asyncio.run(all_at_once()) == [(text, text) for text in texts]


def test_a_bare_address_is_grpc_and_a_stream_keeps_its_client_alive(tiny_server):
    stream = Client(tiny_server.grpc).stream(PROMPT, max_tokens=3, ignore_eos=True)
    assert list(stream)[-1].finish_reason == "length"
    assert list(stream) == []
