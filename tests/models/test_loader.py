import json
import re
import shutil
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint, read_headers
from steadylm.config.settings import Settings
from steadylm.engine import builder
from steadylm.engine.devices import gpu_dtype
from steadylm.engine.dry_run import check_checkpoint
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.architectures import load_model
from steadylm.models.loader import WeightLoader
from steadylm.system.errors import SetupError
from tests.support.quantized import write_quantized

SHARDED = "llama-float32-sharded"


def load(folder, **settings):
    """Loads a checkpoint and returns the progress lines."""
    lines = []
    builder.EngineBuilder.load(Checkpoint.open(folder), Settings(device="cpu", **settings), lines.append)
    return lines


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(WeightLoader, "_load", lambda *_: pytest.fail("a weight was read"))


@pytest.fixture(autouse=True)
def _threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def edit_bytes(folder, edit):
    path = folder / "model.safetensors"
    path.write_bytes(edit(path.read_bytes()))


def as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


NORM, LFS = "model.norm.weight", b"version 1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_tensors(folder, {NORM: None}), "lacks the tensor model.norm.weight"),
        (lambda folder: edit_tensors(folder, {NORM: torch.ones(66).long()}), "norm.weight is 'I64', but must be BF16"),
        (lambda folder: edit_tensors(folder, {"lm_head.bias": torch.ones(2)}), "holds 'lm_head.bias', for which"),
        (lambda folder: edit_bytes(folder, lambda data: data[:-100]), "model.safetensors is damaged or cut short"),
        (lambda folder: edit_bytes(folder, lambda data: data[:50]), "no whole header"),
        (lambda folder: edit_bytes(folder, lambda data: b""), "no whole header"),
        (lambda folder: edit_bytes(folder, lambda data: data.replace(b"[66]", b"[67]", 1)), "its header is not"),
        (lambda folder: edit_bytes(folder, lambda data: LFS), "model.safetensors is a Git LFS pointer"),
        (as_pickle, "has no model.safetensors.*Pickles.*save_pretrained"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").rename(folder / "params.json"), "transformers' layout"),
        (lambda folder: edit_config(folder, intermediate_size=100), r"gate_proj.weight is \[101, 66\]"),
        (lambda folder: edit_config(folder, num_hidden_layers=1), "holds 'model.layers.1.input_layernorm.* and 6 more"),
        (lambda folder: edit_config(folder, model_type="mamba"), "type is 'mamba'"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_type": "longrope"}), "scaling is 'longrope'"),
    ],
)
def test_a_broken_checkpoint_is_refused_with_the_cause_before_any_reading(
    tiny_model, tmp_path, no_reading, damage, message
):
    damage(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    with pytest.raises(SetupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "rms_norm_eps", None),
        ("llama", "rope_scaling", "linear"),
        ("mistral", "sliding_window", -1),
        ("gemma3", "query_pre_attn_scalar", -1),
        ("gemma3", "layer_types", ["full_attention"]),
        ("qwen2", "max_window_layers", None),
        ("qwen3-moe", "mlp_only_layers", 1),
        ("deepseek-v3", "first_k_dense_replace", "three"),
    ],
)
def test_a_bad_value_in_the_config_is_refused_by_its_key(checkpoint_of, tmp_path, no_reading, name, key, value):
    edit_config(folder := shutil.copytree(checkpoint_of(name), tmp_path / "model"), **{key: value})
    with pytest.raises(SetupError, match=key):
        load(folder)


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_head_that_is_stored_though_tied_counts_only_if_it_differs(tiny_model, tmp_path, is_copy):
    edit_config(folder := shutil.copytree(tiny_model, tmp_path / "model"), tie_word_embeddings=True)
    if is_copy:
        edit_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    kernels, states = ReferenceKernels(torch.device("cpu")), torch.randn(2, 66)
    with mock.patch.object(kernels, "pack", wraps=kernels.pack) as pack:
        model = load_model(Checkpoint.open(folder), kernels)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model.compute_logits(states), theirs.lm_head(states).detach())
    assert sum(len(call.args[0]) == model.vocab_size for call in pack.call_args_list) == (1 if is_copy else 2)


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"model_type": "llama", "torch_dtype": "float16"}, torch.float16),
        ({"model_type": "gemma3", "torch_dtype": "float16"}, torch.bfloat16),
        ({"model_type": "gemma3_text", "dtype": "float16"}, torch.bfloat16),
        ({"model_type": "gemma4", "dtype": "float16"}, torch.bfloat16),
        ({"model_type": "gemma3_text", "dtype": "float32"}, torch.float32),
    ],
)
def test_a_gpu_takes_the_checkpoints_type_unless_the_family_is_unstable_in_it(tmp_path, config, dtype):
    assert gpu_dtype(Checkpoint(tmp_path, config), Settings()) is dtype
    assert gpu_dtype(Checkpoint(tmp_path, config), Settings(dtype="bfloat16")) is torch.bfloat16


def test_inspection_refuses_the_draft_model_that_serving_would(tiny_model, tmp_path, no_reading):
    edit_tensors(draft := shutil.copytree(tiny_model, tmp_path / "draft"), {NORM: None})
    settings = Settings(model=str(tiny_model), speculative_decoding_type="DraftTarget", speculative_model=str(draft))
    with pytest.raises(SetupError, match=r"speculative_model cannot be used\. The checkpoint lacks the tensor"):
        list(check_checkpoint(settings))


def test_a_missing_shard_is_named_and_an_index_cannot_leave_its_folder(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of(SHARDED), tmp_path / "model")
    (shard := sorted(folder.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(SetupError, match=f"The shard {shard} is missing"):
        load(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(SetupError, match="must name a safetensors file beside it"):
        load(folder)


def test_a_model_too_large_is_refused_by_what_it_would_hold(checkpoint_of, monkeypatch, no_reading):
    """The vision tower takes no room, and 8-bit weights take half."""
    folder, asked = checkpoint_of("gemma3-multimodal"), []
    tensors = load_file(folder / "model.safetensors")
    count = sum(each.numel() for name, each in tensors.items() if "language_model" in name and each.dim() == 2)
    check = builder.check_weights_fit
    monkeypatch.setattr(builder, "check_weights_fit", lambda needed, free: asked.append(needed) or check(needed, 10**6))
    for settings in ({}, {"quantization": "int8"}):
        with pytest.raises(SetupError, match="needs 269 MB of memory and 1 MB is available"):
            load(folder, **settings)
    assert asked == [2 * count, count]


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2", "mixtral"])
def test_the_dry_run_needs_none_of_the_python_for_which_torch_imports_its_compiler(checkpoint_of, name):
    checkpoint, files = Checkpoint.open(checkpoint_of(name)), set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        builder.EngineBuilder.dry_run(checkpoint, Settings(), read_headers(checkpoint.weight_files()))
    finally:
        sys.setprofile(None)
    assert not [file for file in files if re.search("torch/_(refs|prims|decomp|meta_reg|dynamo)", file)]


def test_progress_runs_to_the_end_and_a_consolidated_file_is_left_alone(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of(SHARDED), tmp_path / "model")
    (folder / "consolidated.safetensors").write_text("not read")
    percents = [int(re.fullmatch(r"Loading the weights \[.{20}\] +(\d+)% of 1 MB", line)[1]) for line in load(folder)]
    assert percents == sorted(set(percents))
    assert (percents[0], percents[-1], 5 < len(percents) <= 21) == (0, 100, True)


@pytest.mark.parametrize("padding", [0, 1])
def test_a_large_tensor_is_mapped_only_while_it_lives_and_at_any_alignment(tmp_path, padding):
    path, tensors = tmp_path / "model.safetensors", {"first": torch.randn(3), "large": torch.randn(300, 301)}
    save_file(tensors, path)
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    path.write_bytes((length + padding).to_bytes(8, "little") + b" " * padding + data[8:])

    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    weights = WeightLoader(read_headers([path]))
    large = weights.read("large", 300, 301)
    assert torch.equal(large, tensors["large"])
    assert is_mapped() == (not padding)
    del large
    assert not is_mapped()


def test_a_checkpoint_is_inspected_from_its_headers_its_index_or_its_config(checkpoint_of, tmp_path, no_reading):
    folder = write_quantized(checkpoint_of("llama"), tmp_path, "modelopt-fp8", exclude=["*self_attn*"]).folder
    tensors = load_file(folder / "model.safetensors")
    coded = sum(each.numel() for each in tensors.values() if each.dtype is torch.float8_e4m3fn)
    plain = sum(each.numel() for each in tensors.values() if each.dtype is torch.bfloat16 and each.dim() == 2)

    def facts():
        return dict(check_checkpoint(Settings(model=str(folder), device="cpu")))

    def index(names):
        shard_of = dict.fromkeys(names, "model-1.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    whole = facts()
    assert whole["Weights"] == f"{plain:,} in bfloat16, {coded:,} in fp8"
    assert whole["Passed over"] == "*.input_scale (6)"
    (folder / "model.safetensors").unlink()
    assert facts()["Weights"].startswith(f"{plain + coded:,} in matrices")
    index(tensors)
    assert facts() == whole | {"Checked": "names only, from model.safetensors.index.json, as no shard is at hand"}
    index(tensors.keys() - {NORM})
    with pytest.raises(SetupError, match="lacks the tensor"):
        facts()
