"""Has each quantization library quantize a tiny Llama, and compares steadylm's logits with transformers'.

transformers runs the weights as the library's own code unpacks them. The libraries also unpack the checkpoints that the
test suite writes without them. Their requirements conflict, so they are installed in three folders of .venv-clients.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint
from tests.support.architectures import write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_with_logits
from tests.support.quantized import write_quantized

ROOT = Path(__file__).parents[3]
TOLERANCE = 1e-4
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}


class Environment(NamedTuple):
    requirements: str
    exports: tuple[str, ...]
    """Keys of `libraries.EXPORTS`."""
    suite_schemes: dict[str, str]
    """Schemes of `tests/support/quantized_integers.py`, and the key in `libraries.UNPACKERS` that checks each."""


ENVIRONMENTS = {
    "quantizers-2025": Environment(
        "autoawq==0.2.9 auto-gptq==0.7.1 llmcompressor==0.5.1 transformers==4.51.3 peft==0.15.2 pyarrow==21.0.0",
        ("autoawq", "autogptq-ordered", "autogptq-channel", "llmcompressor-ordered"),
        {"awq": "autoawq", "w4a16-ordered": "compressed-tensors-0.9"},
    ),
    "gptqmodel": Environment(
        "gptqmodel==7.0.0 transformers==5.7.0 kernels<0.13",
        ("gptqmodel-asymmetric", "gptqmodel-v2-ordered"),
        dict.fromkeys(("gptq", "gptq-asymmetric", "gptq-channel", "gptq-ordered", "gptq-v2-ordered"), "gptqmodel"),
    ),
    "llmcompressor": Environment(
        "llmcompressor==0.15.0",
        tuple(f"llmcompressor-{name}" for name in ("w4a16", "asymmetric", "channel", "w8a16", "w8a8", "w8a8-static")),
        {},
    ),
}


def logit_error(folder: Path, source: Path) -> float:
    """Returns the largest difference between steadylm's logits and transformers', over eight tokens."""
    prompt = list(range(5, 40))
    tokens, logits = run_with_logits(EngineFactory(folder / "quantized").new(), make_request(prompt, max_tokens=8))
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    stored = load_file(Checkpoint.open(folder / "quantized").weight_files()[0])
    weights = stored | load_file(folder / "unpacked.safetensors")
    theirs.load_state_dict({name: weights[name] for name in theirs.state_dict()})
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    return float((logits - expected).abs().max())


def weight_error(folder: Path) -> float:
    """Returns the largest difference between the weights that the suite expects and those that the library unpacked."""
    expected, unpacked = load_file(folder / "dequantized/model.safetensors"), load_file(folder / "unpacked.safetensors")
    return max(float((weight - expected[name]).abs().max()) for name, weight in unpacked.items())


def check(name: str, work: Path) -> bool:
    environment = ENVIRONMENTS[name]
    source = write_checkpoint(work / "source", "llama", torch.float16, initializer_range=0.1, **SIZES)
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "</s>"}
    (source / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))  # which transformers 4 reads too
    for scheme in environment.suite_schemes:
        write_quantized(source, work / scheme, scheme)
    command = [str(ROOT / ".venv-clients" / name / "bin/python"), str(Path(__file__).with_name("libraries.py"))]
    jobs = json.dumps([environment.exports, environment.suite_schemes])
    result = subprocess.run([*command, jobs], cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(result.stdout[-4000:])
    logit_errors = {export: logit_error(work / export, source) for export in environment.exports}
    weight_errors = {scheme: weight_error(work / scheme) for scheme in environment.suite_schemes}
    for export, error in logit_errors.items():
        print(f"{export:32} logits differ by {error:.1e}")
    for scheme, error in weight_errors.items():
        print(f"the suite's {scheme:20} weights differ by {error:.1e}")
    return all(error <= TOLERANCE for error in logit_errors.values()) and not any(weight_errors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ENVIRONMENTS, help="check one environment")
    parser.add_argument("--no-install", action="store_true", help="use the environments as they are")
    arguments, results = parser.parse_args(), []
    for name in [arguments.only] if arguments.only else ENVIRONMENTS:
        if not arguments.no_install:
            requirements = f"torch=={torch.__version__.partition('+')[0]} {ENVIRONMENTS[name].requirements}"
            subprocess.run([ROOT / "perf/clients/install", name, requirements, "--on-ours"], check=True)
        with tempfile.TemporaryDirectory() as work:
            results.append(check(name, Path(work)))
    sys.exit(0 if all(results) else "Some checkpoints differ.")


if __name__ == "__main__":
    main()
