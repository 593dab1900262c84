"""Tells which of Triton's models run one of steadylm's engines. Each of those is the *host* of one served model."""

from collections.abc import Collection, Mapping

UNNAMED_HOSTS = ("llm", "pooling")
"""The host of an unnamed model, for generation and for pooling."""
_CONTROL_INPUTS = {"describe", "stalled_readers"}


def sorted_hosts(inputs_by_model: Mapping[str, Collection[str]]) -> list[str]:
    """Any unnamed one comes first. An `llm` counts even if it needs an upgrade, so that the caller can say so."""
    hosts = (name for name, inputs in inputs_by_model.items() if name == "llm" or set(inputs) >= _CONTROL_INPUTS)
    return sorted(hosts, key=lambda name: (name not in UNNAMED_HOSTS, name))
