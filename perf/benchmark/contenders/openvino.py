"""OpenVINO GenAI in process, on a model exported by optimum-intel."""

from pathlib import Path

from perf.benchmark.contenders.environment import Environment
from perf.benchmark.contenders.interface import Contender
from perf.benchmark.contenders.process import running_worker
from steadylm.checkpoint.checkpoint import Checkpoint

_ENVIRONMENT = Environment(
    "openvino",
    (
        "install openvino-genai==2026.4.1.0 openvino==2026.4.1 nncf==3.4.0 optimum==2.3.0 torch==2.13.0"
        " transformers==5.5.4 huggingface-hub<1.22 requests<3",
        "install --no-deps optimum-intel==2.2.0",  # its torchvision is not needed, and breaks beside a CPU torch
        "uninstall --yes openvino-telemetry",  # an opt-out that writes nothing to the user's home
    ),
)


def openvino(name: str, weight_format: str, inference_precision: str = "default") -> Contender:
    def prepare(checkpoint: Checkpoint) -> Path:
        _ENVIRONMENT.install()
        export = ["-m", "optimum.commands.optimum_cli", "export", "openvino", f"--model={checkpoint.folder}"]
        export += ["--task=text-generation-with-past", f"--weight-format={weight_format}"]
        return _ENVIRONMENT.convert(checkpoint.weight_files(), weight_format, lambda target: [*export, target])

    return Contender(
        name,
        lambda checkpoint: running_worker(
            _ENVIRONMENT.python, "openvino_worker", prepare(checkpoint), weight_format, inference_precision
        ),
        prepare,
    )
