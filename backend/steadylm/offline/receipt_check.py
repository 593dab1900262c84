"""Has a server verify each receipt of a file, and says what came of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from steadylm.gateway.errors import from_validation
from steadylm.gateway.receipts.format import Receipt
from steadylm.gateway.receipts.verdict import Difference, Verdict
from steadylm.offline.response_check import response_differences
from steadylm.offline.saved_responses import SavedResponse

_MAX_IN_FLIGHT = 8

AskServer = Callable[[Receipt], str]
"""Returns the verdict as JSON, or raises `CannotCheck`."""


class CannotCheck(Exception):
    """One receipt is missing or malformed, or the server has refused it."""


@dataclass(frozen=True)
class CheckResult:
    label: str
    status: Literal["verified", "differs", "not checked"]
    details: list[str]
    """They quote the file and the server, so escape them for a terminal."""


def read_receipt(saved: SavedResponse) -> Receipt:
    if saved.receipt is None:
        raise CannotCheck(saved.why_no_receipt)
    try:
        return Receipt.model_validate(saved.receipt)
    except ValidationError as error:
        errors = [{**each, "loc": ("receipt", *each["loc"])} for each in error.errors(include_url=False)]
        raise CannotCheck(str(from_validation(errors, {"receipt": saved.receipt}))) from None


def check_all(responses: Iterable[SavedResponse], ask_server: AskServer) -> Iterator[CheckResult]:
    """Several are checked at once, so that the server can batch them. The results keep the file's order."""
    running: deque[Future[CheckResult]] = deque()
    pool = ThreadPoolExecutor(_MAX_IN_FLIGHT)
    try:
        for saved in responses:
            running.append(pool.submit(_check, saved, ask_server))
            if len(running) == _MAX_IN_FLIGHT:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False)


def _check(saved: SavedResponse, ask_server: AskServer) -> CheckResult:
    try:
        receipt = read_receipt(saved)
        verdict = Verdict.model_validate_json(ask_server(receipt))
    except CannotCheck as error:
        return CheckResult(saved.label, "not checked", [str(error)])
    except ValidationError:
        return CheckResult(saved.label, "not checked", ["the server's answer is not a verdict"])
    samples = [sample for prompt in receipt.prompts for sample in prompt.samples]
    details = [_describe(difference, len(samples)) for difference in verdict.differences]
    if verdict.differences and all(difference.kind == "fingerprint" for difference in verdict.differences):
        details.append("every token and logprob is equal all the same")
    if verdict.verified and saved.documents:
        details += response_differences(saved.documents, receipt, verdict.answers)
    if details or not verdict.verified:
        return CheckResult(saved.label, "differs", details + verdict.notes)
    num_tokens = sum(len(sample.token_ids) for sample in samples)
    tokens = "1 token with its logprob" if num_tokens == 1 else f"{num_tokens:,} tokens with their logprobs"
    checked = f"{tokens}, text and prompt, under {verdict.system_fingerprint}"
    return CheckResult(saved.label, "verified", [checked, *verdict.notes])


def _describe(difference: Difference, num_samples: int) -> str:
    if difference.prompt is None or num_samples == 1:
        return difference.message
    return f"prompt {difference.prompt}, sample {difference.sample}: {difference.message}"
