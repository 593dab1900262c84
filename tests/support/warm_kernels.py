"""Importing this loads the kernels that a model needs, and starts no thread, so that forks have them at once."""

import os
from pathlib import Path

import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from tests.support.tensor_parallel import WARMING_MODEL

torch.set_grad_enabled(False)
load_engine(Checkpoint.open(Path(os.environ[WARMING_MODEL])), Settings(device="cpu", threads=1), lambda text: None)
