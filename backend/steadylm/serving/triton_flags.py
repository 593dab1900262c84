"""What a model needs to know of tritonserver's flags. Triton has no API for them, so its command line is read."""

import os
import re
from pathlib import Path

_NAMESPACING = re.compile(rb"\0--model-namespacing[=\0](true|on|1)\0", re.IGNORECASE)


def has_model_namespaces() -> bool:
    """Whether each repository is a namespace, so that two models can have one name."""
    return bool(_NAMESPACING.search(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()))
