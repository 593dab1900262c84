"""An LLM server packaged as a Triton Inference Server model repository.

Its interfaces are the `steadylm` command, the tensors, `steadylm_client` and the two names here, which docs/offline.md
describes. The modules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadylm.offline.llm import LLM
    from steadylm.system.errors import SetupError

__all__ = ["LLM", "SetupError"]
_MODULES = {"LLM": "steadylm.offline.llm", "SetupError": "steadylm.system.errors"}


def __getattr__(name: str) -> Any:
    """The names are imported on first use, because every process of a server imports this package."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
