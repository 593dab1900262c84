"""The dry run's count of the weights' memory, which `steadylm check` reports and the start-up check uses."""

import pytest
from safetensors.torch import load_file

from steadylm.checkpoint.checkpoint import Checkpoint, read_headers
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder, held_bytes
from steadylm.engine.devices import choose_kernels


@pytest.mark.parametrize(
    ("kernels", "matrix_bytes", "embedding_bytes", "router_bytes"),
    [("auto", 0.5390625, 1, 2), ("triton", 0.546875, 4, 4), ("reference", 4, 2, 2)],
)
def test_int4_counts_embeddings_and_routers_apart(checkpoint_of, kernels, matrix_bytes, embedding_bytes, router_bytes):
    """The checkpoint is in bfloat16. The interpreter and the reference hold float32 where they convert."""
    checkpoint, expected = Checkpoint.open(checkpoint_of("mixtral")), 0
    for path in checkpoint.weight_files():
        for name, tensor in load_file(path).items():
            if name.endswith(".gate.weight"):
                expected += tensor.numel() * router_bytes
            elif tensor.dim() == 2:
                is_like_embedding = "embed_tokens" in name or "lm_head" in name or tensor.shape[1] % 2
                expected += tensor.numel() * (embedding_bytes if is_like_embedding else matrix_bytes)
    settings = Settings(device="cpu", kernels=kernels, quantization="int4")
    dry_run = EngineBuilder.dry_run(checkpoint, settings, read_headers(checkpoint.weight_files()))
    assert held_bytes([dry_run], choose_kernels(checkpoint, settings)) == round(expected)
