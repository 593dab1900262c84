"""OpenVINO GenAI in process, on a model exported by optimum-intel."""

import subprocess
from contextlib import AbstractContextManager
from pathlib import Path
from xml.etree import ElementTree

from perf.benchmark.contenders.environment import Environment
from perf.benchmark.contenders.interface import Contender, Running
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
_COMPRESSION_CHOICES = ("mode", "group_size", "ratio", "backup_mode")


def openvino(name: str, weight_format: str, inference_precision: str = "default") -> Contender:
    def prepare(checkpoint: Checkpoint) -> Path:
        _ENVIRONMENT.install()
        export = ["-m", "optimum.commands.optimum_cli", "export", "openvino", f"--model={checkpoint.folder}"]
        export += ["--task=text-generation-with-past", f"--weight-format={weight_format}"]
        return _ENVIRONMENT.convert(
            checkpoint.weight_files(), weight_format, lambda target: [_ENVIRONMENT.python, *export, target]
        )

    def start(checkpoint: Checkpoint) -> AbstractContextManager[Running]:
        folder = prepare(checkpoint)
        weights = f"{weight_format} weights{_compression(folder)}"
        return running_worker(_ENVIRONMENT.python, "openvino_worker", folder, weights, inference_precision)

    return Contender(name, start, prepare)


def multiplies_in_float32() -> bool:
    """Whether OpenVINO does so by default on this CPU."""
    _ENVIRONMENT.install()
    program = "import openvino as ov; print(ov.Core().get_property('CPU', 'INFERENCE_PRECISION_HINT') == ov.Type.f32)"
    return subprocess.check_output([_ENVIRONMENT.python, "-I", "-c", program], text=True).strip() == "True"


def _compression(folder: Path) -> str:
    """The configuration that optimum-intel has chosen for integer weights, as the exported model records it."""
    recorded = ElementTree.parse(folder / "openvino_model.xml").findall("rt_info/nncf/weight_compression/*")
    choices = [f"{each.tag} {each.get('value')}" for each in recorded if each.tag in _COMPRESSION_CHOICES]
    return f" ({', '.join(choices)})" if choices else ""
