import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import write_tiny_model
from tests.support.named_models import NUM_TOKENS, PROMPT


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Two tiny models with different weights. Their folders have the same name."""
    return {
        name: write_tiny_model(tmp_path_factory.mktemp(name) / "model", num_hidden_layers=num_layers)
        for name, num_layers in (("ant", 1), ("bee", 3))
    }


@pytest.fixture(scope="session")
def expected_ids(checkpoints):
    """What transformers generates greedily from `PROMPT`, by the model's name."""
    outputs = {}
    for name, folder in checkpoints.items():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        token_ids = AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
        for _ in range(NUM_TOKENS):
            token_ids.append(int(model(torch.tensor([token_ids])).logits[0, -1].argmax()))
        outputs[name] = token_ids[-NUM_TOKENS:]
    assert outputs["ant"] != outputs["bee"]
    return outputs
