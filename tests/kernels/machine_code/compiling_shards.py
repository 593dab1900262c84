"""Compiles deterministic attention for all of a model's heads and for a rank's, and reports the layouts of its sums.

    python -m tests.kernels.machine_code.compiling_shards --json FILE

A softmax's total is a `tl.sum`, whose order follows the layout that Triton gives its operand. The numbers of heads are
compiled into the kernel, so an equal tile does not yet prove an equal layout.
"""

import argparse
import json
import re
from pathlib import Path

import torch
import triton

from perf.gpu.stub import launcher
from steadylm.kernels.interface import AttentionMetadata, Heads, KVCache, MLAVectors

_ALIAS = re.compile(r"^(#\w+) = (#ttg\..*)$", re.MULTILINE)
_FLOAT_SUM = re.compile(r'"tt\.reduce"[^\n]*\n[^\n]*\n[^\n]*arith\.addf(?:[^\n]*\n){2}[^\n]*?\((tensor<[^>]*>)')
_DOT = re.compile(r"= (?:tt\.dot|ttng\.warp_group_dot) .*-> (tensor<[^>]*>)")


def layouts(kernel):
    """The types of the sums' operands and of the matmuls' results, with each layout written out."""
    text = kernel.asm["ttgir"]
    aliases = dict(_ALIAS.findall(text))

    def written_out(pattern):
        return [re.sub(r"#\w+", lambda name: aliases[name[0]], each) for each in pattern.findall(text)]

    return {"sums": written_out(_FLOAT_SUM), "dots": written_out(_DOT)}


def report():
    stub = launcher.install(90, compiles=True)
    kernels = stub.kernels(deterministic=True)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=launcher.META)

    one, two, tables = (empty(*shape, dtype=torch.int64) for shape in ((1,), (2,), (1, 4)))
    step = AttentionMetadata(one, one, two, one, tables, 64)
    for heads in (Heads(28, 4, 128), Heads(4, 4, 128)):  # Qwen2.5 7B, whole and on one of seven ranks
        cache = KVCache(*empty(2, 4, 16, heads.kv, heads.size))
        kernels.attend(empty(1, (heads.query + 2 * heads.kv) * heads.size), step, cache, heads, 1.0)
    for heads in (128, 16):  # DeepSeek-V3, whole and on one of eight ranks
        latent = empty(4, 16, 1, 576)
        kernels.attend_mla(MLAVectors(empty(heads, 512), empty(heads, 64)), step, KVCache(latent, latent), 1.0)
    found = {
        name: [layouts(variant.kernel) for variant in stub.variants if variant.name == name]
        for name in ("_attend", "_attend_mla")
    }
    return {"triton": triton.__version__, "layouts": found}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, required=True, help="write the report here")
    parser.parse_args().json.write_text(json.dumps(report()))
