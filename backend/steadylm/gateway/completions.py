"""The /v1/completions API."""

from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import AfterValidator, Discriminator, Field, StrictInt, Tag

from steadylm.gateway.choices import ChoicesBody, choice, full_response, stream_chunks, token_usage
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, Generation, OutputDelta
from steadylm.gateway.logprobs import LogprobOptions, TextLogprobs
from steadylm.gateway.request_body import INT32_MAX, FailFastList, JsonObject, Seed, bounded_like, unsupported
from steadylm.protocol.request import MAX_ROWS
from steadylm.protocol.response import ServerInfo

TokenIds = FailFastList[Annotated[StrictInt, Field(ge=0, le=INT32_MAX)]]


def _prompt_kind(prompt: Any) -> str | None:
    """A list's first item decides the type of the others."""
    if not isinstance(prompt, list):
        return "text" if isinstance(prompt, str) else None
    first = prompt[0] if prompt else None
    return "texts" if isinstance(first, str) else "rows" if isinstance(first, list) else "ids"


Prompt = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[FailFastList[str], Tag("texts")]
    | Annotated[TokenIds, Tag("ids")]
    | Annotated[FailFastList[TokenIds], Tag("rows")],
    Discriminator(
        _prompt_kind, custom_error_type="prompt", custom_error_message="be text, token ids or a list of either"
    ),
]


def _check_no_budget(budget: int | None) -> int | None:
    if budget != -1:
        raise ValueError("cannot be honoured, as a completion is not parsed for reasoning; use /v1/chat/completions")
    return budget


class CompletionRequest(ChoicesBody):
    prompt_embeds: Annotated[Any, unsupported("a prompt of embeddings", advice="send text or token ids")] = None
    prompt: Prompt
    seed: Seed | FailFastList[Seed] | None = Field(None, description="A list has one for each prompt.")  # type: ignore[assignment]
    max_tokens: int | None = Field(None, ge=0, le=INT32_MAX, description="0 only with `echo`, to score a prompt.")
    max_completion_tokens: int | None = bounded_like("max_tokens")
    echo: bool = False
    logprobs: int | None = bounded_like("num_top_tokens")
    suffix: Annotated[str, unsupported("filling in the middle")] = ""
    add_special_tokens: bool = True
    detokenize: bool = Field(True, description="False gives `token_ids` instead of text.")
    return_context_logits: Annotated[bool, unsupported("returning logits")] = False
    thinking_token_budget: Annotated[int | None, AfterValidator(_check_no_budget)] = None


class CompletionHandler:
    def __init__(self, body: CompletionRequest, server_info: ServerInfo) -> None:
        self._body, self._server_info, self._adapter = body, server_info, body.chosen_adapter(server_info)
        self._header = body.response_header("cmpl", "text_completion", self._adapter or server_info.model_name)
        self.id: str = self._header["id"]
        self.conversation, self.echoes = None, body.echo
        prompt: Any = body.prompt
        self._prompts: list[Any] = (
            [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
        )
        self._max_tokens = body.max_completion_tokens or body.max_tokens
        skips = server_info.skip_special_tokens if body.skip_special_tokens is None else body.skip_special_tokens
        options = LogprobOptions(body.logprobs, body.return_tokens_as_token_ids)
        self._logprobs: dict[int, TextLogprobs] = defaultdict(lambda: TextLogprobs(skips, options))
        self._echoed: set[int] = set()

    def generate_request(self) -> GenerateRequest:
        body = self._body
        if self._max_tokens == 0 and not body.echo:
            raise ApiError.invalid("max_tokens", "must be at least 1, not 0, unless echo is true")
        if len(self._prompts) > MAX_ROWS:
            raise ApiError.invalid("prompt", f"has {len(self._prompts)} prompts; the limit is {MAX_ROWS}")
        if not all(self._prompts):
            raise ApiError.invalid("prompt", "is empty; a prompt needs at least 1 token")
        seeds = body.seed if isinstance(body.seed, list) else [body.seed] * len(self._prompts)
        if len(seeds) != len(self._prompts):
            raise ApiError.invalid(
                "seed", f"has {len(seeds)} items; it needs one for each of {len(self._prompts)} prompts"
            )
        if body.echo:
            is_text = isinstance(self._prompts[0], str)
            if is_text and not body.detokenize:
                raise ApiError.invalid("echo", "needs the prompt as token ids when detokenize is false")
            body.check_echo(sum(map(len, self._prompts)), "characters" if is_text else "tokens")
        shared = body.choices_inputs(body.logprobs, self._server_info) | {
            "adapter": self._adapter,
            "max_tokens": None if self._max_tokens is None else max(self._max_tokens, 1),
            "prompt_text_tokens": INT32_MAX if body.echo else None,
        }
        if body.echo and body.logprobs is not None:
            shared["return_prompt_scores"] = True
        if not body.detokenize:
            shared["return_output_ids"] = True
        rows = [
            shared | {"text_input": prompt, "add_special_tokens": body.add_special_tokens}
            if isinstance(prompt, str)
            else shared | {"input_ids": prompt, "input_lengths": len(prompt)}
            for prompt in self._prompts
        ]
        rows = [row | {"seed": seed} for row, seed in zip(rows, seeds, strict=True)]
        names = {"text_input": "prompt", "input_ids": "prompt"}
        return GenerateRequest(rows, body.field_names() | names, prompt_logprobs_only=self._max_tokens == 0)

    async def full_response(self, generation: Generation) -> JsonObject:
        return await full_response(generation, self._body, self._header, self._choice, token_usage)

    def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject | str]:
        return stream_chunks(generation, self._body, self._header, lambda output: [self._choice(output)], token_usage)

    def _choice(self, output: OutputDelta) -> JsonObject:
        body, echo, echoed_ids = self._body, *self._echo(output)
        logprobs = None
        if body.logprobs is not None:
            # Evaluation clients ask for one token and drop the last entry. So with `echo`, a stop token gets an entry
            # too.
            generated = output.logprobs if body.echo else body.shown_logprobs(output)
            logprobs = self._logprobs[output.index].format(output.prompt_logprobs if body.echo else [], echo, generated)
        fields = choice(output, text=echo + output.text, logprobs=logprobs, **body.prompt_fields(output))
        if not body.detokenize:
            fields |= {"text": "", "token_ids": echoed_ids + output.sampled_ids}
        elif body.return_token_ids:
            fields["token_ids"] = output.sampled_ids
        return fields

    def _echo(self, output: OutputDelta) -> tuple[str, list[int]]:
        """The prompt, for a choice's first delta: as text and, if it was sent as token ids, as those too."""
        if not self._body.echo or output.index in self._echoed:
            return "", []
        self._echoed.add(output.index)
        prompt, kept = self._prompts[output.index // self._body.num_samples], self._body.truncate_prompt_tokens
        if isinstance(prompt, str):
            return output.prompt_text if kept else prompt, []
        return output.prompt_text, prompt[-(kept or 0) :]
