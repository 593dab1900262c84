"""Reading a checkpoint's tensors, one at a time."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from steadylm.core.errors import SetupError

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Weights:
    def __init__(self, files: list[Path]) -> None:
        self._file_of: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    self._file_of |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{path} is damaged or cut short; fetch it again ({error}).") from None

    def read(self, name: str, *shape: int) -> Tensor:
        """The file is mapped only while the tensor lives, so loading never holds the weights twice."""
        if name not in self._file_of:
            raise SetupError(f"The checkpoint lacks the tensor {name}.")
        with safe_open(self._file_of[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise SetupError(f"The tensor {name} is {list(tensor.shape)}, but config.json makes it {list(shape)}.")
        if tensor.dtype not in _DTYPES:
            raise SetupError(f"The tensor {name} is {tensor.dtype}, and steadylm serves bfloat16, float16 and float32.")
        return tensor
