"""What each reporter sent, through the `openai` package."""

import asyncio
import time
from typing import Any, Literal

import openai
from openai.types.chat import ChatCompletion
from pydantic import BaseModel

from tests.support.prompts import random_text
from tests.support.server import Server

_TIMEOUT_S, _IDLE_TIMEOUT_S = 600, 30
_HELD = (
    "steadylm_requests_live",
    "steadylm_sequences{queued}",
    "nv_trt_llm_request_metrics{active}",
    "nv_trt_llm_kv_cache_block_metrics{used}",
)
_QUESTIONS = ("Why is the sky blue?", "Why is the sea salty?", "Why do leaves fall in autumn?")
_ABORTERS, _ABORTS_EACH = 8, 8
_QUOTE = "The keeper climbed the ninety steps of the lighthouse every evening to trim the wick and wind the clock."
_CROWD = 18
"""More than the batch holds."""


class City(BaseModel):
    name: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]
    is_capital: bool


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


async def _chat(client: openai.AsyncOpenAI, content: str, model: str = "model", **options: Any) -> Any:
    return await client.chat.completions.create(model=model, messages=[{"role": "user", "content": content}], **options)


async def _idle_metrics(server: Server) -> dict[str, float]:
    deadline_s = time.monotonic() + _IDLE_TIMEOUT_S
    while True:
        await asyncio.sleep(1)  # the metrics trail the engine
        metrics = server.metrics()
        held = {name: metrics[name] for name in _HELD if metrics[name]}
        if not held:
            return metrics
        _expect(time.monotonic() < deadline_s, f"still held after {_IDLE_TIMEOUT_S} s: {held}")


async def _guided_and_drafted(client: openai.AsyncOpenAI, server: Server) -> None:
    answer = await client.chat.completions.parse(
        model="model",
        messages=[{"role": "user", "content": "Describe Paris in JSON."}],
        response_format=City,
        temperature=0,
        max_tokens=128,
    )
    _expect(answer.choices[0].message.parsed, f"nothing to parse in {answer}")
    print(f"Guided: {answer.choices[0].message.parsed!r}")

    async def quote() -> str:
        answer = await _chat(client, f"Repeat this exactly: {_QUOTE}", temperature=0, max_tokens=32)
        return str(answer.choices[0].message.content)

    alone, crowd = await quote(), await asyncio.gather(*(quote() for _ in range(_CROWD)))
    _expect(set(crowd) == {alone}, f"a full batch changed {alone!r} to {set(crowd)}")
    metrics = await _idle_metrics(server)
    drafted, accepted = metrics["steadylm_draft_tokens_total"], metrics["steadylm_draft_tokens_accepted_total"]
    _expect(accepted, f"none of {drafted:.0f} draft tokens was accepted")
    print(f"Quoted alike alone and {_CROWD} at once; {accepted:.0f} of {drafted:.0f} draft tokens were accepted")


async def _plain(client: openai.AsyncOpenAI, _: Server) -> None:
    (choice,) = (await _chat(client, "What is the capital of France?", temperature=0)).choices
    _expect(choice.finish_reason == "stop" and "Paris" in choice.message.content, f"a wrong answer: {choice}")
    print(f"Answered: {choice.message.content!r}")


async def _aborted_streams(client: openai.AsyncOpenAI, server: Server) -> None:
    shared = random_text(64)  # so that the aborted requests hold cached blocks in common with the canary
    endless = {"ignore_eos": True, "detect_loops": False}

    async def canary() -> str:
        answer = await _chat(client, f"{shared}\n{_QUESTIONS[0]}", temperature=0, max_tokens=32, extra_body=endless)
        return str(answer.choices[0].message.content)

    async def abort() -> None:
        for chunks in range(_ABORTS_EACH):
            content = f"{shared} {random_text(8)}"
            async with await _chat(client, content, stream=True, max_tokens=4096, extra_body=endless) as stream:
                for _ in range(chunks):
                    await anext(stream)

    alone, beside = await canary(), []
    aborting = asyncio.gather(*(abort() for _ in range(_ABORTERS)))
    while not aborting.done():
        beside.append(await canary())
    await aborting
    cancelled = (await _idle_metrics(server))["steadylm_requests_ended_total{cancelled}"]
    _expect(cancelled == _ABORTERS * _ABORTS_EACH, f"{cancelled:.0f} of {_ABORTERS * _ABORTS_EACH} were cancelled")
    changed = {*beside, await canary()} - {alone}
    _expect(not changed, f"the canary went from {alone!r} to {changed}")
    print(f"{cancelled:.0f} streams aborted; the canary was unchanged {len(beside)} times beside them and once after")


async def _three_at_once(client: openai.AsyncOpenAI, server: Server) -> None:
    async def timed(question: str, **limit: Any) -> tuple[float, ChatCompletion]:
        start_s = time.monotonic()
        answer = await _chat(client, question, "google/gemma-3-27b-it", temperature=0, stop=["<end_of_turn>"], **limit)
        return time.monotonic() - start_s, answer

    texts = []
    for limit in ({}, {"max_tokens": 512}):
        steps = -(await _idle_metrics(server))["steadylm_steps_total"]
        results = await asyncio.gather(*(timed(question, **limit) for question in _QUESTIONS))
        steps += (await _idle_metrics(server))["steadylm_steps_total"]
        lengths = [answer.usage.completion_tokens for _, answer in results if answer.usage]
        ends = (f"{length} tokens after {end_s:.1f} s" for length, (end_s, _) in zip(lengths, results, strict=True))
        print(f"max_tokens {limit.get('max_tokens')}: {', '.join(ends)}; {steps:.0f} steps in all")
        # Steps do not depend on the machine's load. Had any request waited for another, theirs would add up.
        _expect(steps < max(lengths) + min(lengths) / 2, "the three did not run together")
        texts.append([answer.choices[0].message.content or "" for _, answer in results])
    _expect(all(map(str.startswith, *texts)), f"max_tokens changed the answers: {texts}")


async def _no_tokens_twice(client: openai.AsyncOpenAI, server: Server) -> None:
    options: dict[str, Any] = {"temperature": 0.1, "extra_body": {"top_k": 1}}
    for _ in range(2):
        try:
            await _chat(client, "سلام", max_tokens=0, **options)
        except openai.BadRequestError as error:
            _expect(error.param == "max_tokens", f"the refusal does not name max_tokens: {error}")
            print(error.message)
        else:
            raise AssertionError("max_tokens 0 was accepted")
    answer = await _chat(client, "سلام", max_tokens=16, **options)
    _expect(answer.choices[0].message.content, f"no text in {answer}")
    print(f"Then answered: {answer.choices[0].message.content!r}")


_TRAFFIC = {
    "slots": _guided_and_drafted,
    "cancels": _aborted_streams,
    "serial": _three_at_once,
    "runaway": _plain,
    "deadly request": _no_tokens_twice,
}


async def play(name: str, server: Server) -> None:
    """A workaround gets the traffic of its set-up. Raises unless the answers are right and nothing is left held."""
    async with openai.AsyncOpenAI(base_url=server.openai_url, api_key="unused", max_retries=0) as client:
        await asyncio.wait_for(_TRAFFIC[name.partition(",")[0]](client, server), _TIMEOUT_S)
    _expect(not (await _idle_metrics(server))["steadylm_engine_restarts_total"], "the engine was restarted")
    print("Everything is free, and the engine was never restarted")
