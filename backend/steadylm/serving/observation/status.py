"""The status, as `/status` and `steadylm top --json` give it. Its field names are a public interface."""

from dataclasses import dataclass

from steadylm.serving.observation.findings import Finding

MAX_LISTED_REQUESTS = 512


@dataclass(frozen=True)
class Latency:
    p50_s: float
    p90_s: float
    p99_s: float


@dataclass(frozen=True)
class RequestStatus:
    id: str
    client_id: str
    state: str
    waiting_for: str | None
    age_s: float
    samples: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    tokens_per_s: float | None
    blocks: int
    preemptions: int
    prompt: str | None = None
    """Like `output`, only with `show_text`."""
    output: str | None = None


@dataclass(frozen=True)
class Status:
    """Rates are of the last ten seconds. Latencies and prefix hits are of the last minute."""

    model: str
    uptime_s: float
    trouble: str
    """Why requests would not be served now."""
    output_tokens_per_s: float
    prompt_tokens_per_s: float
    requests_per_s: float
    first_token: Latency | None
    between_tokens: Latency | None
    whole_request: Latency | None
    used_blocks: int
    num_blocks: int
    prefix_hit_rate: float | None
    running: int
    """Sequences, like the next two."""
    queued: int
    max_batch_size: int
    memory_bytes: int
    memory_span_s: float
    memory_growth_bytes_per_hour: float | None
    memory_risen_bytes: float
    """Where the growth is not steady."""
    findings: list[Finding]
    num_requests: int
    requests: list[RequestStatus]
    """The oldest of the live ones."""
