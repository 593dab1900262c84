"""The Dockerfile's effect on Python's search path, replayed here. No Docker engine has built it."""

import os
import re
import subprocess
import venv
from pathlib import Path

DALI = "/opt/tritonserver/backends/dali/wheel/dali"
TEXT = (Path(__file__).parents[2] / "Dockerfile").read_text().replace("\\\n", " ")
INSTRUCTIONS = re.findall(r"^(?:ENV|RUN) .*", TEXT, re.MULTILINE)


def positions(text):
    return [index for index, instruction in enumerate(INSTRUCTIONS) if text in instruction]


def test_dali_is_importable_but_its_dependencies_never_outrank_ours(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (ours,), dali = tmp_path.glob("venv/lib/*/site-packages"), tmp_path / "dali"
    dali.mkdir()
    for file in (ours / "packaging.py", dali / "packaging.py", dali / "only_dali.py"):
        file.touch()
    steps = [INSTRUCTIONS[index] for index in positions("PYTHONPATH") + positions(".pth")]
    script = [step.replace("ENV ", "export ").removeprefix("RUN ").replace(DALI, str(dali)) for step in steps]
    script.append("python3 -P -c 'import only_dali, packaging; print(packaging.__file__)'")
    image = os.environ | {"PYTHONPATH": f"{dali}:", "PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
    found = subprocess.check_output(["sh", "-ec", "\n".join(script)], env=image, text=True)
    assert found.strip() == str(ours / "packaging.py")


def test_pip_never_sees_dalis_packages():
    installs = positions("pip install")
    assert max(positions("PYTHONPATH")) < min(installs) <= max(installs) < min(positions(".pth"))


def test_the_build_checks_for_the_wget_of_kuberays_probe_and_does_not_install_it():
    assert positions("command -v wget")
    assert not positions("apt-get")
