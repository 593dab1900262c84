"""How many replicas there are, and what each takes of a machine."""

from dataclasses import dataclass, replace

from steadylm.config.settings import Settings
from steadylm.system.errors import SetupError, short_repr

REQUESTS_PER_REPLICA = 32
_OTHER_CALLS = 4096
"""Room for requests that wait for the tokenizer or a grammar, and for the gateways' health checks."""


@dataclass(frozen=True)
class ScalingConfig:
    replicas: int
    max_replicas: int
    requests_per_replica: int = REQUESTS_PER_REPLICA
    """Ray adds and removes replicas to keep the requests in progress near this."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_count(name, value)
        if self.max_replicas < self.replicas:
            raise SetupError(f"max_replicas must be at least replicas, which is {self.replicas}.")


def check_count(name: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise SetupError(f"{name} must be a whole number from 1 up, not {short_repr(value)}.")
    return value


def resolve_placement(settings: Settings, has_gpus: bool, default_cores: int) -> Settings:
    """Fixes `device` and `threads`, so that a replica uses what Ray has reserved for it and no more."""
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and has_gpus and settings.quantization != "int8")
    if on_gpu:
        return replace(settings, device="cuda")
    return replace(settings, device="cpu", threads=settings.threads or max(default_cores // settings.dp_size, 1))


def replica_resources(settings: Settings) -> dict[str, int]:
    """Returns Ray's actor options for one replica. `settings` must come from `resolve_placement`."""
    ranks = settings.tp_size * settings.dp_size
    if settings.device == "cuda":
        return {"num_cpus": ranks, "num_gpus": ranks}
    return {"num_cpus": max((settings.threads or 1) * settings.dp_size, ranks), "num_gpus": 0}


def max_ongoing_requests(settings: Settings) -> int:
    """Ray's limit for one replica.

    It exceeds what Triton accepts, so a full queue refuses at once instead of waiting.
    """
    return 2 * settings.max_live_sequences + _OTHER_CALLS
