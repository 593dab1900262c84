"""Every native architecture gives its stored digest in every precision, on whichever processor runs the tests.

A failure means that answers have changed. If that was meant, raise `ARITHMETIC_VERSION`, and record the digests again:
`python -m perf same_bits --record`.
"""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from perf.same_bits import __main__ as table
from perf.same_bits.checkpoints import write_checkpoint
from perf.same_bits.columns import Column
from perf.same_bits.rows import PRECISIONS, REPOSITORY, Row, all_rows, stored_digests
from perf.same_bits.worker import CellRunner
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.models.architectures import ARCHITECTURES, ENCODERS
from steadylm.models.vision.towers import TOWERS

ROWS = all_rows()


def digest(row, folder):
    return CellRunner(Column(threads=2), contextlib.ExitStack()).digest(row, folder)


def test_every_architecture_and_tower_has_rows_and_every_row_a_stored_digest():
    model_types = {row.config["model_type"] for row in ROWS}
    for builders in (ARCHITECTURES, ENCODERS, TOWERS):
        assert {builders[each] for each in model_types & builders.keys()} == set(builders.values())
    assert stored_digests().keys() == set(map(str, ROWS))
    assert len({stored_digests()[f"llama/{each}"] for each in PRECISIONS}) == len(PRECISIONS)  # each takes effect


@pytest.mark.parametrize("model", sorted({row.model for row in ROWS}))
def test_a_model_gives_its_stored_digests(tmp_path, model):
    folder, rows = write_checkpoint(model, tmp_path / model), [row for row in ROWS if row.model == model]
    assert {row: digest(row, folder) for row in rows} == {row: stored_digests()[str(row)] for row in rows}


def test_a_digest_shows_a_last_bit_in_the_first_layer(tmp_path):
    folder = write_checkpoint("gpt2", tmp_path / "gpt2")
    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.h.0.ln_1.weight"].view(torch.int32)[0] ^= 1
    save_file(tensors, folder / "model.safetensors")
    assert digest(Row("gpt2", "float32"), folder) != stored_digests()["gpt2/float32"]


def test_the_kernels_keep_subnormal_numbers_after_a_library_has_turned_flushing_on():
    x = torch.ones(1, 1, dtype=torch.int32)  # the bits of the smallest float32
    torch.set_flush_denormal(True)
    try:
        CpuKernels(threads=1).scale(x.view(torch.float32), 2)
    finally:
        torch.set_flush_denormal(False)
    assert x.item() == 2


@pytest.mark.parametrize(
    "cells", [("stored", "other"), ("other", "other"), ("failed", "failed")], ids=["a cell", "the row", "a failure"]
)
def test_the_script_fails_if_a_digest_differs(monkeypatch, capsys, cells):
    row, columns = Row("llama", "int4"), ("tp2", "tp3")
    digests = [stored_digests()[str(row)] if cell == "stored" else cell for cell in cells]
    monkeypatch.setattr(table, "fill_table", lambda *_: {row: dict(zip(columns, digests, strict=True))})
    monkeypatch.setattr(sys, "argv", ["same_bits", "--rows", str(row), "--columns", *columns])
    with pytest.raises(SystemExit, match="1 of 1 rows differ: llama/int4"):
        table.main()
    assert "**NO**" in capsys.readouterr().out


def run_table(rows, columns):
    command = [sys.executable, "-m", "perf.same_bits", "--fresh", "--rows", *rows, "--columns", *columns]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Each of the {len(rows)} rows has one digest" in result.stdout


@pytest.mark.long
def test_several_ranks_give_the_stored_digests():
    run_table(["deepseek-v3/int4", "granite4/float32", "gpt-oss/int8", "qwen2/bfloat16"], ["tp3", "dp2-ep2"])


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_neon_gives_the_stored_digests():
    """On x86, this runs under qemu. The rows reach the float32 and the integer kernels, and each kind of layer."""
    subprocess.run([REPOSITORY / "scripts/setup-arm"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    run_table(["qwen2/float32", "qwen3-next/int4"], ["neon"])
