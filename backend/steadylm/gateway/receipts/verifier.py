"""Checks a receipt: replays each of its samples in one prefill, and compares all that the receipt says of it.

The prompt is rendered and tokenized again, and the text is decoded again. So a receipt whose messages or text have been
edited fails, just as one whose tokens have.
"""

import asyncio
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from steadylm.gateway.backend import Backend
from steadylm.gateway.conversation import MAX_TOOLS, AssistantTurn, Conversation, Function
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, OutputDelta
from steadylm.gateway.receipts.format import Prompt, Receipt, Sample
from steadylm.gateway.receipts.recorder import RECORDED_OUTPUTS, RecordedSample
from steadylm.gateway.receipts.verdict import Answer, Difference, ScoredToken, ToolCall, Verdict
from steadylm.gateway.request_body import INT32_MAX, FailFastList
from steadylm.gateway.triton_client import InputValues, RequestOrigin
from steadylm.protocol.fingerprint import GRAMMAR_LIBRARY_PART, IMAGE_LIBRARY_PART, Fingerprint
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import SequenceDelta
from steadylm.system.errors import short_repr
from steadylm.system.sequences import common_prefix_length
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart, merge_events

_MAX_CONCURRENT_REPLAYS = 8
_FUNCTIONS: TypeAdapter[list[Function]] = TypeAdapter(Annotated[FailFastList[Function], Field(max_length=MAX_TOOLS)])
_STEERING_INPUTS = {
    "logit_bias_ids": "a logit bias",
    "allowed_token_ids": "a list of allowed tokens",
    "bad_words": "bad words",
    "guided_decoding_guide_type": "a grammar",
    "chat_template": "a chat template of its own",
    "truncate_prompt_tokens": "a limit that may have cut off the prompt's start",
}


@dataclass
class _Replay:
    """What this server has computed for one sample of the receipt."""

    prompt_index: int
    sample_index: int
    recorded: RecordedSample
    output: OutputDelta


class ReceiptVerifier:
    def __init__(self, receipt: Receipt, backend: Backend, server_info: ServerInfo, overrides: InputValues) -> None:
        """`overrides` are the inputs that the caller chooses, such as `priority`."""
        self._receipt, self._backend, self._server_info = receipt, backend, server_info
        self._conversation = _conversation(receipt, server_info)
        self._inputs: dict[str, Any] = (
            receipt.inputs.model_dump() | dict(overrides) | dict.fromkeys(RECORDED_OUTPUTS, True)
        )
        if self._conversation:
            self._inputs |= self._conversation.output_inputs()
        elif receipt.echo:
            self._inputs["prompt_text_tokens"] = INT32_MAX

    async def verify(self, origin: RequestOrigin) -> Verdict:
        """A receipt with another fingerprint is replayed too, which shows whether the difference has mattered."""
        replays = await self._replay_all(origin)
        digests = dict.fromkeys(replay.recorded.system_fingerprint for replay in replays)  # an update may change it
        differences: list[Difference] = []
        for digest in digests:
            served = await self._backend.find_fingerprint(digest, self._inputs["adapter"] or "")
            differences += self._fingerprint_differences(digest, served)
        for replay in replays:
            differences += await self._sample_differences(replay)
        answers: list[list[Answer]] = []
        if not differences:
            answers = [[] for _ in self._receipt.prompts]
            for replay in replays:
                answers[replay.prompt_index].append(self._answer(replay))
        return Verdict(
            verified=not differences,
            system_fingerprint=next(iter(digests)),
            differences=differences,
            notes=list(self._notes()),
            answers=answers,
        )

    async def _replay_all(self, origin: RequestOrigin) -> list[_Replay]:
        slots = asyncio.Semaphore(min(_MAX_CONCURRENT_REPLAYS, self._server_info.max_sequences or 1))

        async def replay(prompt_index: int, sample_index: int) -> _Replay:
            async with slots:
                return await self._replay(prompt_index, sample_index, origin)

        try:
            async with asyncio.TaskGroup() as group:  # the first error cancels the other replays
                tasks = [
                    group.create_task(replay(prompt_index, sample_index))
                    for prompt_index, prompt in enumerate(self._receipt.prompts)
                    for sample_index in range(len(prompt.samples))
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _replay(self, prompt_index: int, sample_index: int, origin: RequestOrigin) -> _Replay:
        inputs, recorded = self._replay_inputs(self._receipt.prompts[prompt_index], sample_index), RecordedSample()

        def record(delta: SequenceDelta) -> SequenceDelta:
            recorded.add(delta)
            return delta

        place = f"receipt.prompts[{prompt_index}]"
        fields = {name: f"receipt.inputs.{name}" for name in type(self._receipt.inputs).model_fields}
        fields |= {name: f"{place}.{name}" for name in Prompt.model_fields}
        fields["replay_ids"] = f"{place}.samples[{sample_index}].token_ids"
        generation = self._backend.start(GenerateRequest([inputs], fields, on_delta=record), origin)
        try:
            output = OutputDelta.joined([output async for output in generation])
        finally:
            generation.abort()
        if output.stop_reason == "timeout" and output.finish_reason == "length":
            raise ApiError(408, "the server's time limit passed before the receipt was checked", code="timeout")
        return _Replay(prompt_index, sample_index, recorded, output)

    def _replay_inputs(self, prompt: Prompt, sample_index: int) -> dict[str, Any]:
        inputs = self._inputs | prompt.model_dump(include={"text_input", "messages", "input_ids"})
        inputs |= {"images": [image.encode() for image in prompt.images], "seed": int(prompt.seed)}
        if self._conversation and prompt.messages is not None:
            inputs["tools"] = self._conversation.prompt_inputs()["tools"]
        if not (token_ids := prompt.samples[sample_index].token_ids):  # only the prompt is left to check
            return inputs | {"max_tokens": 1, "min_tokens": None}
        max_tokens = prompt.max_tokens
        if max_tokens is not None and inputs["min_tokens"]:
            # A full context can lower the recorded limit below `min_tokens`, and such a request would be refused.
            max_tokens = max(max_tokens, inputs["min_tokens"])
        return inputs | {"replay_ids": token_ids, "replay_sample_index": sample_index, "max_tokens": max_tokens}

    def _fingerprint_differences(self, digest: str, served: Fingerprint | None) -> Iterator[Difference]:
        receipt = self._receipt
        claimed = Fingerprint(receipt.fingerprint_parts)
        if claimed.parts and claimed.digest != receipt.system_fingerprint:
            message = "the receipt's system_fingerprint is not the digest of its fingerprint_parts"
            yield Difference(kind="fingerprint", message=message)
        if claimed.parts and served:
            for part in claimed.differences(served, self._unused_parts()):
                theirs, ours = (short_repr(each.parts.get(part), 160) for each in (claimed, served))
                message = f"the fingerprint differs in {short_repr(part)}: the receipt has {theirs}, the server {ours}"
                yield Difference(kind="fingerprint", part=part, message=message)
        elif receipt.system_fingerprint != digest:
            values = f"{short_repr(receipt.system_fingerprint)} in the receipt, and {digest!r} here"
            yield Difference(kind="fingerprint", message=f"the fingerprint is {values}; its parts are not known")

    def _unused_parts(self) -> set[str]:
        """An upgrade of a library does not fail the receipts that never needed it."""
        is_used = {
            GRAMMAR_LIBRARY_PART: bool(self._inputs["guided_decoding_guide_type"]),
            IMAGE_LIBRARY_PART: any(prompt.images for prompt in self._receipt.prompts),
        }
        return {part for part, used in is_used.items() if not used}

    async def _sample_differences(self, replay: _Replay) -> list[Difference]:
        prompt, recorded = self._receipt.prompts[replay.prompt_index], replay.recorded
        claimed, computed = prompt.samples[replay.sample_index], recorded.finish()
        differences = []
        is_same_prompt = (prompt.num_tokens, prompt.sha256) == (recorded.num_prompt_tokens, recorded.prompt_sha256)
        if not is_same_prompt and replay.sample_index == 0:
            message = (
                f"the prompt comes to other tokens: the receipt has {prompt.num_tokens} with the digest"
                f" {prompt.sha256[:12]}, and here it has {recorded.num_prompt_tokens}"
                f" with {recorded.prompt_sha256[:12]}"
            )
            differences.append(Difference(kind="prompt", message=message))
        if claimed.token_ids:
            indices = _first_differing_indices(claimed, computed)
            in_tokens = [await self._token_difference(claimed, computed, index) for index in indices]
            differences += in_tokens or _ending_differences(claimed, computed, prompt.max_tokens)
        place = {"prompt": replay.prompt_index, "sample": replay.sample_index}
        return [difference.model_copy(update=place) for difference in differences]

    async def _token_difference(self, claimed: Sample, computed: Sample, index: int) -> Difference:
        theirs, ours = await self._scored_token(claimed, index), await self._scored_token(computed, index)
        is_same_token = theirs.id == ours.id
        message = (
            f"token {index} {'has another logprob' if is_same_token else 'differs'}:"
            f" the receipt has {_describe(theirs)}, and the server computes {_describe(ours)}"
        )
        return Difference(
            kind="logprob" if is_same_token else "token",
            message=message,
            token_index=index,
            in_receipt=theirs,
            computed=ours,
        )

    async def _scored_token(self, sample: Sample, index: int) -> ScoredToken:
        token, logprob = sample.token_ids[index], float(sample.logprob_values[index])
        decoded = await self._backend.tokenize(GenerateRequest([{"input_ids": [token]}], {}), "decoded")
        return ScoredToken(id=token, text=decoded["decoded"][0], logprob=logprob if math.isfinite(logprob) else None)

    def _answer(self, replay: _Replay) -> Answer:
        """Parses the replayed output as the handlers of the APIs do."""
        prompt = self._receipt.prompts[replay.prompt_index]
        answer = Answer(content=self._echo(prompt, replay.output) if self._receipt.echo else "")
        if not prompt.samples[replay.sample_index].token_ids:
            return answer
        if self._conversation is None:
            return Answer(content=answer.content + replay.output.text)
        for event in merge_events(AssistantTurn(self._conversation, replay.output).read(replay.output)):
            match event:
                case ContentDelta(text):
                    answer.content += text
                case ReasoningDelta(text):
                    answer.reasoning += text
                case ToolCallStart(name):
                    answer.tool_calls.append(ToolCall(name=name))
                case ArgumentsDelta(text):
                    answer.tool_calls[-1].arguments += text
        return answer

    def _echo(self, prompt: Prompt, output: OutputDelta) -> str:
        if prompt.messages is not None:  # the tokenizer has accepted them
            last = json.loads(prompt.messages)[-1]
            return last["content"] if last["role"] == "assistant" and isinstance(last.get("content"), str) else ""
        if prompt.text_input is None or self._receipt.inputs.truncate_prompt_tokens:
            return output.prompt_text
        return prompt.text_input

    def _notes(self) -> Iterator[str]:
        if steering := [what for name, what in _STEERING_INPUTS.items() if self._inputs[name]]:
            yield f"the request shaped the answer with {', and '.join(steering)}"
        samples = (sample for prompt in self._receipt.prompts for sample in prompt.samples)
        if any(sample.finish_reason == "timeout" for sample in samples):
            yield "the receipt says that a time limit cut the answer short, which cannot be checked"
        if why := self._server_info.why_not_reproducible:
            yield f"this server's own answers are not reproducible: {why}"


def _conversation(receipt: Receipt, server_info: ServerInfo) -> Conversation | None:
    """Rebuilds a chat's tools and options. Its messages stay empty: each `Prompt` has them, ready for the tokenizer."""
    if (chat := receipt.chat) is None:
        return None
    try:
        functions = _FUNCTIONS.validate_json(chat.functions or "[]")
    except ValidationError:
        raise ApiError.invalid(
            "receipt.chat.functions", f"must be a JSON list of up to {MAX_TOOLS} functions"
        ) from None
    kind, guide = receipt.inputs.guided_decoding_guide_type, receipt.inputs.guided_decoding_guide
    try:
        return Conversation(
            messages=[],
            functions=functions,
            mode=chat.tool_choice,
            name=chat.required_function,
            parallel=chat.parallel_tool_calls,
            output_spec=(kind, guide or "") if kind else None,
            server_info=server_info,
            thinking_budget=chat.thinking_token_budget,
        )
    except ApiError as error:  # it names a field of a chat request, which the receipt's sender has not written
        raise ApiError.invalid("receipt.chat", f"is not that of a valid request, because {error}") from None


def _first_differing_indices(claimed: Sample, computed: Sample) -> list[int]:
    """Returns up to two indices: the first where a token or a logprob differs, and the first where a token does."""
    count = min(len(claimed.token_ids), len(computed.token_ids))
    in_tokens = np.not_equal(claimed.token_ids[:count], computed.token_ids[:count])
    in_bits = claimed.logprob_values[:count].view(np.uint32) != computed.logprob_values[:count].view(np.uint32)
    return sorted({int(differs.argmax()) for differs in (in_tokens | in_bits, in_tokens) if differs.any()})


def _ending_differences(claimed: Sample, computed: Sample, max_tokens: int | None) -> list[Difference]:
    """Compares the lengths, finish reasons and texts of two samples whose common tokens and logprobs are equal."""
    count, reason = len(claimed.token_ids), claimed.finish_reason
    if len(computed.token_ids) < count:
        problem = f"has {count} tokens, but here the output ends after {len(computed.token_ids)}, {_ending(computed)}"
    elif max_tokens and count > max_tokens:
        problem = f"has {count} tokens, and a max_tokens of {max_tokens}"
    elif reason == "length" and count != max_tokens:  # a replay that runs out of tokens ends with `length` too
        problem = f"ends with 'length' after {count} tokens, but its max_tokens is {max_tokens or 'not set'}"
    elif reason != "timeout" and (reason, claimed.stop_reason) != (computed.finish_reason, computed.stop_reason):
        problem = f"ends {_ending(claimed)}, but here the output "
        goes_on = computed.finish_reason == "length" and count != max_tokens
        problem += "goes on" if goes_on else f"ends {_ending(computed)}"
    elif claimed.text != computed.text:
        return [Difference(kind="text", message=text_difference("the receipt's text", claimed.text, computed.text))]
    else:
        return []
    return [Difference(kind="ending", message=f"the sample {problem}")]


def text_difference(subject: str, shown: str, computed: str) -> str:
    index = common_prefix_length(shown, computed)
    theirs, ours = (repr(text[index : index + 40]) for text in (shown, computed))
    return f"{subject} is not that of the tokens: from character {index}, it has {theirs} where they have {ours}"


def _ending(sample: Sample) -> str:
    stop = "" if sample.stop_reason is None else f" at {short_repr(sample.stop_reason)}"
    return f"with {sample.finish_reason!r}{stop}"


def _describe(token: ScoredToken) -> str:
    """Nine digits tell any two float32 values apart."""
    logprob = "not finite" if token.logprob is None else f"{token.logprob:.9g}"
    return f"{short_repr(token.text)} (id {token.id}, logprob {logprob})"
