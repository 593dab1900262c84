"""What a fingerprint depends on, and what it does not. The parts are collected as a server does, but without one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.lora import LoRAAdapter
from steadylm.checkpoint.pooling import read_pooling_config
from steadylm.config.settings import DEFAULT_MODEL, SETTINGS, Effect, Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.fingerprint_parts import engine_parts, why_not_reproducible
from steadylm.frontend.fingerprint_parts import (
    adapter_digest,
    generation_parts,
    image_parts,
    pinned_checkpoint_parts,
    pooling_parts,
    pooling_tokenizer_parts,
)
from steadylm.frontend.sampling_defaults import SamplingDefaults
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.protocol.fingerprint import Fingerprint, settings_of
from steadylm.text.pooling_tokenizer import PoolingTokenizer
from steadylm.text.tokenizer import ModelTokenizer, load_tokenizer
from tests.support.engines import EngineFactory, make_request, run_requests
from tests.support.lora import write_lora_adapter
from tests.support.model_types import write_model_type
from tests.support.models import CHAT_TEMPLATE, flip_last_bit, sentencepiece_tokenizer, write_tiny_model
from tests.support.pooling_checkpoints import write_modules, write_pooling_checkpoint
from tests.support.vision import VISION_MODELS, write_vision_checkpoint


def load_builder(folder, **changes):
    settings = Settings(**{"model": str(folder), "device": "cpu", "threads": 2} | changes)
    return EngineBuilder.load(Checkpoint.open(folder), settings)


def fingerprint(folder, **changes):
    builder = load_builder(folder, **changes)
    settings = builder.settings
    defaults = SamplingDefaults.read(folder).values if settings.generation_config == "auto" else {}
    parts = generation_parts(ModelTokenizer.load(settings), defaults) | pinned_checkpoint_parts(settings)
    return Fingerprint(parts | engine_parts(builder))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def base(tiny_model):
    return fingerprint(tiny_model)


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def test_a_native_model_on_a_cpu_has_no_part_about_its_machine(base):
    assert base.parts.keys() == {
        *("weights", "config", "tokenizer", "template", "tool_parser", "reasoning_parser", "llguidance"),
        *("arithmetic", "device", "kernels", "dtype", "quantization", "kv_cache_dtype"),
    }


def test_the_digests_of_a_published_model_never_change(real_model):
    """Stored receipts have them. The hub name and the folder must both give these."""
    for model in (DEFAULT_MODEL, str(real_model)):
        tokenizer = ModelTokenizer.load(Settings(model=model))
        parts = generation_parts(tokenizer, {}) | pinned_checkpoint_parts(tokenizer.settings)
        assert [parts[name] for name in ("weights", "config", "tokenizer", "template")] == [
            "540f80dff612065b008597cfe3fd47de",
            "2b1732a43f1cfb542f660f16bc3b4d89",
            "f90dd3d16eb0f08ac52705357b55368d",
            "dc126cf0155881b6f71b8e9a239956ae",
        ]
    assert Fingerprint({"b": "1", "a": "\u00e9"}).digest == "fp_5f2b52581d822ed630eb73fdadf24e3a"


def test_shards_formatting_and_stray_files_do_not_count(base, tmp_path):
    folder = write_tiny_model(tmp_path, max_shard_size="100KB")
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(dict(reversed(json.loads(path.read_text()).items())), indent=7))
    rope = {"rope_type": "default", "rope_theta": 10000}
    edit_json(folder / "config.json", _name_or_path="/elsewhere", transformers_version="9.9", rope_parameters=rope)
    edit_json(folder / "generation_config.json", temperature=0.3)
    edit_json(folder / "tokenizer_config.json", chat_template=CHAT_TEMPLATE, model_max_length=7)
    (folder / "chat_template.jinja").unlink()
    for name in ("README.md", "ort_config.json", "notes.txt", "consolidated.safetensors"):
        (folder / name).write_text("{}")
    assert fingerprint(folder).digest == base.digest


def edit_tokenizer(folder):
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFKC"})


def rename_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    first, second = (f"model.layers.{index}.input_layernorm.weight" for index in (0, 1))
    save_file(tensors | {first: tensors[second], second: tensors[first]}, folder / "swapped")
    (folder / "swapped").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("edit", "part"),
    [
        (lambda folder: flip_last_bit(folder / "model.safetensors"), "weights"),
        (rename_tensors, "weights"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-3), "config"),
        (lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[2, 7]), "tokenizer"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", bos_token="<unk>"), "tokenizer"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", split_special_tokens=True), "tokenizer"),
        (edit_tokenizer, "tokenizer"),
        (lambda folder: (folder / "chat_template.jinja").write_text(f" {CHAT_TEMPLATE}"), "template"),
    ],
)
def test_a_change_to_a_file_is_named(base, copy, edit, part):
    edit(copy)
    changed = fingerprint(copy)
    assert (changed.differences(base), changed.digest != base.digest) == ([part], True)


CHANGES = {
    "chat_template": ("{{ messages[0].content }}", ["template"]),
    "tool_parser": ("mistral", ["tool_parser"]),
    "reasoning_parser": ("think", ["reasoning_parser"]),
    "generation_config": ("auto", ["generation_config"]),
    "add_special_tokens": (False, ["add_special_tokens"]),
    "skip_special_tokens": (False, ["skip_special_tokens"]),
    "exclude_input_in_output": (False, ["exclude_input_in_output"]),
    "kv_cache_dtype": ("fp8", ["kv_cache_dtype"]),
    "dtype": ("bfloat16", ["dtype", "kv_cache_dtype"]),
    "quantization": ("int8", ["quantization", "kv_cache_dtype"]),
    "kernels": ("reference", ["kernels", "torch", "cpu"]),
}


@pytest.fixture
def _torch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_torch_threads")
@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_that_changes_answers_is_named_and_can_be_repeated_from_the_parts(base, copy, name):
    value, parts = CHANGES[name]
    edit_json(copy / "generation_config.json", temperature=0.3)
    changed = fingerprint(copy, **{name: value})
    assert changed.differences(base) == parts
    repeated = {name: SETTINGS[name].value_type.parse(text) for name, text in settings_of(changed.parts).items()}
    assert fingerprint(copy, **repeated) == (base if name == "chat_template" else changed)


def test_every_setting_that_changes_answers_is_checked_here():
    by_other_tests = {"model", "revision", "tokenizer", "lora", "task", "pooling_type", "device", "tile_table"}
    declared = {name for name, setting in SETTINGS.items() if setting.effect in (Effect.ALWAYS, Effect.RESOLVED)}
    assert {name for name in declared if not name.startswith("mm_")} == CHANGES.keys() | by_other_tests


def test_parts_from_a_stranger_name_no_file_and_size_nothing():
    parts = dict.fromkeys(("model", "tokenizer", "chat_template", "tile_table", "tp_size", "max_seq_len", "x"), "2")
    assert settings_of(parts | {"lora": "a=/b", "dtype": "?", "device": "cuda", "kernels": "triton"}) == {}


def test_other_spellings_and_settings_without_an_effect_do_not_count(base, tiny_model, copy, tmp_path):
    spelled = {"tool_parser": "hermes", "reasoning_parser": "none", "chat_template": CHAT_TEMPLATE, "task": "generate"}
    spelled |= {"generation_config": "auto", "tokenizer": str(copy), "mm_max_pixels": 99}
    sizes = {"max_batch_size": 3, "max_seq_len": 64, "kv_cache_tokens_per_block": 5, "threads": 1, "dp_size": 2}
    for_gpus = {"deterministic": True, "enable_split_k": False, "enable_fp8_matmul": False, "tile_table": "none"}
    others = {"served_model_name": "x", "speculative_decoding_type": "NGram", "max_prompt_bytes": 9}
    others |= {"lora": f"a={write_lora_adapter(tmp_path / 'adapter', tiny_model)}"}
    assert fingerprint(tiny_model, **spelled, **sizes, **for_gpus, **others) == base
    assert fingerprint(tiny_model, quantization="int8", dtype="bfloat16") == fingerprint(copy, quantization="int8")


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_the_kv_block_size_moves_no_bit(tiny_model, precision):
    factory, prompt = EngineFactory(tiny_model, CpuKernels(2, precision)), [5 + index % 97 for index in range(300)]
    answers = [run_requests(factory.new(block_size=size, blocks=400), make_request(prompt))[0] for size in (1, 7, 32)]
    assert answers[0] == answers[1] == answers[2]


def test_the_gpu_kernels_add_their_device_and_their_settings(tiny_model):
    def parts_and_caveat(**changes):
        builder = load_builder(tiny_model, kernels="triton", device="auto", **changes)
        return engine_parts(builder), why_not_reproducible(builder)

    (fast, caveat), (steady, none) = parts_and_caveat(), parts_and_caveat(deterministic=True)
    assert ("set deterministic" in caveat, none) == (True, "")
    assert {"gpu", "triton", "torch"} <= fast.keys() & steady.keys()
    assert fast != steady == parts_and_caveat(deterministic=True, enable_fp8_matmul=False, use_cuda_graph=False)[0]
    assert steady != parts_and_caveat(deterministic=True, enable_split_k=False)[0]
    assert fast != parts_and_caveat(enable_fp8_matmul=False)[0]


def test_the_transformers_fallback_adds_what_torchs_bits_depend_on(base, tmp_path):
    write_model_type(tmp_path, "olmo")
    builder = load_builder(tmp_path)
    assert engine_parts(builder).keys() - base.parts.keys() == {"torch", "transformers", "cpu"}
    assert not why_not_reproducible(builder)


def test_an_adapter_counts_by_its_weights_and_scales_alone(tiny_model, tmp_path):
    first, other = (write_lora_adapter(tmp_path / str(seed), tiny_model, seed) for seed in (0, 1))
    annotated, scaled = (shutil.copytree(first, tmp_path / name) for name in ("annotated", "scaled"))
    edit_json(annotated / "adapter_config.json", base_model_name_or_path="/elsewhere", lora_dropout=0.5)
    edit_json(scaled / "adapter_config.json", lora_alpha=8)
    digests = [adapter_digest(LoRAAdapter.open(each.name, str(each))) for each in (first, annotated, scaled, other)]
    assert (digests[0] == digests[1], len(set(digests))) == (True, 3)


def test_a_vision_model_adds_the_options_that_its_processor_really_gets(tmp_path):
    checkpoint = Checkpoint.open(write_vision_checkpoint(tmp_path, **VISION_MODELS["idefics3"]))
    settings = Settings(model=str(tmp_path))
    plain, splits = image_parts(checkpoint, settings), json.loads((tmp_path / "preprocessor_config.json").read_text())
    splits = splits["do_image_splitting"]
    assert plain.keys() == {"image_processor", "image_libraries"}
    same = replace(settings, enable_images=False, max_image_pixels=9, mm_max_pixels=99, mm_do_image_splitting=splits)
    assert image_parts(checkpoint, same) == plain
    changed = image_parts(checkpoint, replace(settings, mm_do_image_splitting=not splits))
    assert changed["image_processor"] != plain["image_processor"]
    assert settings_of(changed) == {"mm_do_image_splitting": json.dumps(not splits)}


def test_a_pooling_model_adds_its_modules(tmp_path):
    def pooling_fingerprint(**changes):
        settings = Settings(model=str(tmp_path), **changes)
        config, hf_tokenizer = read_pooling_config(tmp_path, settings), load_tokenizer(tmp_path)
        parts = pooling_tokenizer_parts(hf_tokenizer, PoolingTokenizer(hf_tokenizer, False, False))
        return Fingerprint(parts | pooling_parts(config, settings) | pinned_checkpoint_parts(settings, config))

    size = write_pooling_checkpoint(tmp_path, "bert").config.hidden_size
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    modules = [("Pooling", {"pooling_mode_mean_tokens": True}), ("Dense", {"in_features": size, "out_features": 3})]
    write_modules(tmp_path, *modules)
    dense = Path(tmp_path, "2_Dense/model.safetensors")
    save_file({"linear.weight": torch.ones(3, size), "linear.bias": torch.ones(3)}, dense)
    first = pooling_fingerprint()
    assert pooling_fingerprint(task="embed", pooling_type="mean", max_seq_len=10**6) == first
    assert list(pooling_fingerprint(max_seq_len=9).differences(first)) == ["max_seq_len"]
    assert list(pooling_fingerprint(pooling_type="cls").differences(first)) == ["pooling_type"]
    flip_last_bit(dense)
    write_modules(tmp_path, *modules, ("Normalize", None))
    assert list(pooling_fingerprint().differences(first)) == ["pooling", "weights"]
