"""Every Triton launch takes its tile from the table. Real models run on meta tensors, and launches are only noted."""

import ast
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch

import steadylm
from perf.gpu.shapes import family_config, real_config
from perf.gpu.sweep.recording import ModelCase, Recording, StepShape
from steadylm.kernels.cuda import elementwise
from steadylm.kernels.cuda.tile_table import KERNELS, TileTable, fields_of, load_table, write_tile_file
from steadylm.kernels.platform import GpuInfo

NOTHING_TO_CHOOSE = {
    "mla_prefill._plan_decompression": "One program lists the work, once a step.",
    "rng._uniforms": "One thread hashes one row in registers, and a batch fills two programs.",
}
NOT_TUNED = {
    *("encoder_attention._attend_bidirectional", "pooling._pool_rows"),
    *("causal_conv._causal_conv", "norms._gated_rms_norm", "scan._prepare_scan", "scan._scan", "scan._store_pending"),
}
"""These have fixed tiles, because the sweep runs only models that generate, and none with recurrent layers."""
H100 = GpuInfo(132, 227 * 1024, 90, TileTable(), "H100")
STEPS = [StepShape(4, 1, 500), StepShape(1, 1024, 0)]
FEW_EXPERTS = {"n_routed_experts": 16, "num_experts": 8}
GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_layer": 2, "n_head": 12, "n_embd": 768, "n_positions": 2048}
MODELS = [
    ModelCase("llama in fp8", real_config("llama-3.1-8b"), "fp8"),
    ModelCase("gemma in nvfp4", real_config("gemma-3-27b"), "nvfp4", {"kv_cache_dtype": "fp8"}),
    ModelCase("qwen", real_config("qwen3-30b-a3b") | FEW_EXPERTS),
    ModelCase("deepseek", real_config("deepseek-v3") | FEW_EXPERTS, "fp8-block", {"tp_size": 8}),
    ModelCase("llama in int4", real_config("llama-3.1-8b"), "int4-act-order"),
    ModelCase("gpt2", GPT2),
]


@pytest.fixture(scope="module")
def launches():
    """Each launch's kernel, and its grid, scalar arguments and options."""
    noted = []

    def note(function, *arguments, grid, warmup, **options):
        scalars = [each for each in arguments if isinstance(each, int)]
        noted.append((f"{function.fn.__module__.rpartition('.')[2]}.{function.fn.__name__}", grid, scalars, options))

    with mock.patch.object(type(elementwise.program_rows), "run", note):
        yield noted


@pytest.fixture(scope="module")
def recordings(launches):
    cases = [case for model in MODELS for case in model.in_both_modes()]
    return [Recording(case, STEPS, torch.device("meta"), H100) for case in cases]


def launch_sites():
    """The kernels that the source launches, as `kernel[grid](...)`, whether or not these models reach them."""
    sites = set()
    for path in Path(steadylm.__file__).parent.rglob("*.py"):
        if "@triton.jit" in (source := path.read_text()):
            nodes = list(ast.walk(ast.parse(source)))
            functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
            callees = [node.func for node in nodes if isinstance(node, ast.Call)]
            names = {ast.unparse(callee.value) for callee in callees if isinstance(callee, ast.Subscript)}
            sites |= {f"{path.stem}.{name}" for name in names & functions}
    return sites


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2", "gemma4_text", "gpt_oss"])
def test_a_users_config_of_another_family_can_be_recorded(launches, family):
    start = len(launches)
    recording = Recording(ModelCase(family, family_config(family)), STEPS, torch.device("meta"), H100)
    del launches[start:]  # the other tests look at those of `MODELS`
    assert any("prefill" in key.kernel for key in recording.choices())


def test_the_files_list_of_kernels_is_what_the_models_ask_for(recordings):
    assert {key.kernel for recording in recordings for key in recording.choices()} == KERNELS


def test_a_shape_has_the_same_candidates_in_every_bucket_and_is_bucketed_always_or_never(recordings):
    """The check of a table at start-up relies on both."""
    offers = defaultdict(set)
    for recording in recordings:
        for key, choice in recording.choices().items():
            offers[key.kernel, key.shape].add((key.token_bucket > 0, frozenset(choice.candidates())))
    assert [shape for shape, offered in offers.items() if len(offered) > 1] == []


def test_in_deterministic_mode_only_matmuls_have_a_tile_for_each_bucket(recordings):
    """A matmul's tile changes no bit. Any other kernel's tile may set a reduction order."""
    keys = [key for each in recordings if each.kernels.options.deterministic for key in each.choices()]
    assert {key.kernel for key in keys if key.token_bucket} == {"matmul", "grouped_matmul"}


def test_an_entry_in_a_file_changes_the_launch_of_every_kernel(recordings, launches, tmp_path, monkeypatch):
    def launched_by(recording, call, entries):
        write_tile_file(tmp_path / "tiles.json", {H100.name: entries})
        with monkeypatch.context() as patch:
            patch.setattr(recording.kernels.gpu.tiles, "choose", load_table(f"{tmp_path}/tiles.json", H100.name).choose)
            start = len(launches)
            recording.replay(call.method, call.arguments, {})
        return launches[start:]

    in_steps, changed, effective = {name for name, *_ in launches}, set(), set()
    for recording in recordings:
        for key, choice in recording.choices().items():
            call = recording.calls_for(key)[-1]
            default = launched_by(recording, call, {})
            for tile in choice.alternatives()[:1] + choice.alternatives()[-1:]:
                tuned = launched_by(recording, call, {key: fields_of(tile)})
                changed |= {launch[0] for launch in tuned if launch not in default}
                effective |= {key.kernel} if tuned != default else set()
    assert effective == KERNELS
    assert launch_sites() - NOT_TUNED <= in_steps, "Add a model that launches these."
    assert in_steps - changed <= NOTHING_TO_CHOOSE.keys() <= in_steps
