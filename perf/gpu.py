"""`python -m perf.gpu`: the engine on a GPU at Llama-3.1-8B's shape, on random weights, beside transformers."""

import gc
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.request import Sampling, SequenceRequest
from steadylm.core.settings import Settings
from steadylm.engine.engine import Engine, load_engine

_SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_PROMPT_TOKENS, _OUTPUT_TOKENS, _RUNS = 128, 64, 3


def _generate(engine: Engine, prompts: torch.Tensor, max_tokens: int) -> list[tuple[int, float]]:
    sampling, outputs = Sampling(max_tokens=max_tokens, seed=0, return_log_probs=True), []
    for index, prompt in enumerate(prompts.tolist()):
        engine.scheduler.add(SequenceRequest(index, index, 0, tuple(prompt), sampling))
    while engine.scheduler.sequences:
        outputs += [(output.token, output.log_prob) for output in engine.step().outputs]
    assert len(outputs) == len(prompts) * max_tokens
    return outputs


def _prompts(count: int, length: int = _PROMPT_TOKENS) -> torch.Tensor:
    return torch.randint(_SHAPE["vocab_size"], (count, length), device="cuda")


def _compare_speed(engine: Engine, theirs: Any, count: int) -> None:
    def their_generate(prompts: torch.Tensor) -> None:
        output = theirs.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=_OUTPUT_TOKENS)
        assert output.cpu().shape[1] == _PROMPT_TOKENS + _OUTPUT_TOKENS

    contenders: dict[str, Any] = {
        "steadylm": lambda prompts: _generate(engine, prompts, _OUTPUT_TOKENS),
        "transformers in bfloat16": their_generate,
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + _RUNS):
        for name, generate in contenders.items():
            began_at_s = time.perf_counter()
            generate(_prompts(count))
            rates[name].append(count * _OUTPUT_TOKENS / (time.perf_counter() - began_at_s))
    for name, (_warm_up, *runs) in rates.items():
        print(f"{count} at a time, {name}: {statistics.median(runs):.1f} tokens/s ({min(runs):.1f} to {max(runs):.1f})")


def main() -> None:
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    library: Any = transformers
    with torch.device("cuda"):
        theirs = library.AutoModelForCausalLM.from_config(library.LlamaConfig(**_SHAPE), dtype=torch.bfloat16)
    theirs.generation_config = library.GenerationConfig(do_sample=False)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder, max_shard_size="5GB")
        engine = load_engine(Checkpoint.open(Path(folder)), Settings(device="cuda"), print)
    print(engine.scheduler.capacity)
    for count in (1, 16):
        _compare_speed(engine, theirs, count)

    prompt = _prompts(1, 16384)  # long, to show that the default pool leaves room to compute
    _generate(engine, prompt, 1)
    tokens, log_probs = zip(*_generate(engine, prompt[:, :700], 16), strict=True)
    del engine
    gc.collect()
    logits = theirs.float()(torch.tensor([[*prompt[0, :700].tolist(), *tokens]], device="cuda")).logits
    expected = logits[0, 699:-1].log_softmax(1).max(1)
    error = (expected.values.cpu() - torch.tensor(log_probs)).abs().max().item()
    print(f"Against transformers in float32, log-probabilities differ by at most {error:.1e}")
    assert expected.indices.tolist() == list(tokens), "the greedy tokens differ"
    assert error < 1e-3


if __name__ == "__main__":
    main()
