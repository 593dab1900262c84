"""What /v1/verify answers."""

from typing import Literal

from pydantic import BaseModel


class ToolCall(BaseModel):
    name: str
    arguments: str = ""


class Answer(BaseModel):
    """A sample's text as a response shows it."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class ScoredToken(BaseModel):
    id: int
    text: str
    logprob: float | None


class Difference(BaseModel):
    kind: Literal["fingerprint", "prompt", "token", "logprob", "text", "ending"]
    message: str
    part: str | None = None
    """The part of the fingerprint that differs."""
    prompt: int | None = None
    sample: int | None = None
    token_index: int | None = None
    """`prompt`, `sample` and `token_index` count from 0."""
    in_receipt: ScoredToken | None = None
    computed: ScoredToken | None = None


class Verdict(BaseModel):
    object: Literal["steadylm.verdict"] = "steadylm.verdict"
    verified: bool
    system_fingerprint: str
    """The fingerprint of the server that has checked the receipt."""
    differences: list[Difference]
    notes: list[str]
    """What a reader should know before drawing conclusions from a receipt that verifies."""
    answers: list[list[Answer]]
    """For each sample of each prompt, what a response with this receipt must show. Empty unless it is `verified`."""
