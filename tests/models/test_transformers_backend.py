"""`TransformersModel`: each model equals transformers and says truly whether it is batch-invariant, or is refused."""

import json
import random
import shutil
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder, load_engine
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.integer_formats import INT4, INT8
from steadylm.kernels.platform import KernelOptions
from steadylm.models.architectures import load_model
from steadylm.models.loader import NAME_ONLY
from steadylm.models.lora import LoRAManager
from steadylm.models.tensor_parallel import TPGroup
from steadylm.models.transformers_backend.batch_invariant import BATCH_INVARIANT_OPS
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from steadylm.system.errors import SetupError
from tests.support.engines import EngineFactory, make_request, run_requests, run_with_logits
from tests.support.model_types import VOCAB_SIZE, WINDOW, write_model_type

LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.5] * 6, "long_factor": [9.0] * 6}
MODELS = {
    "phi3": {"sliding_window": WINDOW, "rope_parameters": LONGROPE, "original_max_position_embeddings": 128},
    "gpt_neox": {"hidden_size": 66},  # heads of an odd size, a part of which is turned
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "tie_word_embeddings": True},
    "olmo2": {},
    "opt": {"word_embed_proj_dim": 40},
    "qwen2_moe": {},
    "mistral3": {},  # multimodal
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model's folder, which no test may change, and transformers' own reading of it."""

    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, write_model_type(folder, name, **{"num_hidden_layers": 2} | MODELS[name])

    return write


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Limits torch to one thread, as the engine process does."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_equals(theirs, engine, prompt_length, max_tokens):
    prompt = list(range(5, 5 + prompt_length))
    tokens, logits = run_with_logits(engine, make_request(prompt, max_tokens=max_tokens))
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    assert tokens == expected.argmax(1).tolist()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_transformers_and_keeps_its_bits_under_any_load(tiny, name):
    (folder, theirs), rng = tiny(name), random.Random(0)
    engines = EngineFactory(folder)
    assert_equals(theirs, engines.new(token_budget=32, block_size=8), 3 * WINDOW, 8)

    shared = rng.choices(range(3, VOCAB_SIZE), k=30)
    prompts = [shared[:length] + rng.choices(range(3, 9), k=own) for length in (0, 30) for own in (1, 25)]

    def requests():
        return [make_request(each, seed=seed, temperature=seed % 2) for seed, each in enumerate(prompts)]

    alone = [run_requests(engines.new(block_size=4), each)[0][0] for each in requests()]
    speculation = SpecDecodeConfig(NGramPlanner(1, True), 3, 16, 0.01)
    crowded = engines.new(
        batch_slots=4, token_budget=13, blocks=22, block_size=4, cpu_blocks=99, speculation=speculation
    )
    outputs, stats = run_requests(crowded, *requests())
    assert outputs == alone
    assert stats.total_reused_blocks
    assert engines.model.notice(batch_invariant_kernels=True).endswith("answers are the same under any load")


@pytest.mark.parametrize("name", ["granite", "qwen2_moe"])
def test_int4_quantizes_its_matrices_and_leaves_its_embedding_and_head_more_bits(tiny, name):
    builder = EngineBuilder.load(Checkpoint.open(tiny(name)[0]), Settings(device="cpu", quantization="int4"), print)
    model = builder.model._model
    assert model.model.layers[0].self_attn.q_proj.weight.matrix.format is INT4
    assert [each.weight.matrix.format for each in (model.model.embed_tokens, model.lm_head)] == [INT8] * 2


def test_experts_and_attention_run_on_the_gpu_kernels(tmp_path):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 12, "intermediate_size": 10}
    theirs = write_model_type(tmp_path, "olmoe", num_hidden_layers=1, num_experts=3, vocab_size=20, **sizes)
    kernels = CudaKernels(
        torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float32, KernelOptions(deterministic=True)
    )
    assert_equals(theirs, EngineFactory(tmp_path, kernels).new(), 5, 1)


def test_a_window_is_declared_and_longrope_is_served_only_up_to_its_switch(tiny):
    model = EngineFactory(tiny("phi3")[0]).model
    assert ([layer.group.window for layer in model.kv_cache_specs], model.context_length) == ([WINDOW] * 2, 128)


@pytest.mark.parametrize(("kernels", "answers"), [("auto", "are the same"), ("reference", "may differ")])
def test_the_start_says_that_it_is_slower_and_whether_answers_keep_their_bits(tiny, kernels, answers):
    log, settings = [], Settings(device="cpu", kernels=kernels, kv_cache_max_tokens=512)
    load_engine(Checkpoint.open(tiny("olmo2")[0]), settings, log.append)
    (line,) = (line for line in log if "olmo2" in line)
    assert "slower" in line
    assert f"answers {answers}" in line


def changing_the_mlp(monkeypatch, change):
    forward = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda mlp, x: change(forward(mlp, x)))


def test_an_operation_that_has_no_batch_invariant_form_withdraws_the_promise(tiny, monkeypatch):
    folder, _ = tiny("olmo2")
    changing_the_mlp(monkeypatch, torch.atan)
    assert EngineFactory(folder).model.notice(True).endswith("may differ with the load, as it uses torch's atan")


def test_a_model_whose_tokens_meet_outside_attention_fails_the_check_at_start(tiny, monkeypatch):
    folder, _ = tiny("olmo2")
    changing_the_mlp(monkeypatch, lambda x: x.cumsum(1))
    with pytest.raises(SetupError, match="its logits differ from its own by"):
        EngineFactory(folder)


@pytest.mark.parametrize("name", ["silu", "gelu", "sigmoid", "softplus", "tanh", "softmax", "mean", "layer_norm"])
def test_a_batch_invariant_op_equals_torch_and_gives_a_row_the_same_bits_anywhere(name):
    function = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    arguments = {"softmax": (-1,), "mean": (-1,), "layer_norm": ((37,),)}.get(name, ())
    x = 3 * torch.randn(200, 37, generator=torch.Generator().manual_seed(0))
    whole = BATCH_INVARIANT_OPS[name](function, x, *arguments)
    torch.testing.assert_close(whole, function(x, *arguments))
    assert torch.equal(whole, torch.cat([BATCH_INVARIANT_OPS[name](function, row, *arguments) for row in x.split(1)]))


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("mamba", {}, "state-space|linear_attention"),
        ("kimi_linear", {}, "layers of the type 'linear_attention'"),
        ("t5", {}, "encoder-decoder"),
        ("electra", {"architectures": ["ElectraModel"]}, "'ElectraModel' is not a causal language model"),
        ("vaultgemma", {}, "soft cap"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("llama4_text", {}, "chunked"),
        ("olmo2", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ("olmo2", {"model_type": "homespun", "auto_map": {"AutoModel": "own.Model"}}, "code that comes with"),
    ],
)
def test_what_a_config_rules_out_is_refused_with_no_weights_there(tmp_path, model_type, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(AutoConfig.for_model(model_type).to_dict() | changes))
    with pytest.raises(SetupError, match=f"type is '{changes.get('model_type', model_type)}'.*({cause})"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "overrides", "cause"),
    [
        ("granite_swa", {}, "has sinks"),
        ("rwkv", {}, "it is recurrent"),
        ("git", {}, "makes or changes its attention mask"),
        ("doge", {}, "makes or changes its attention mask"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("bert", {"is_decoder": False}, "not causal"),
    ],
)
def test_what_only_its_modules_show_is_refused_at_start(tmp_path, model_type, overrides, cause):
    write_model_type(tmp_path, model_type, **overrides)
    with pytest.raises(SetupError, match=f"type is '{model_type}'.*{cause}"):
        EngineFactory(tmp_path)


def test_a_model_whose_encoder_is_not_loaded_still_knows_its_device(tiny):
    """Some models, such as Granite-Docling, move their inputs to the device of their first parameter."""
    assert EngineFactory(tiny("mistral3")[0]).model._model.device.type == "cpu"


def test_a_speech_model_is_refused_as_one(tmp_path):
    AutoConfig.for_model("qwen2_audio").save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="a model for speech"):
        EngineBuilder.dry_run(Checkpoint.open(tmp_path), Settings(), None)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ImportError("It requires timm. Run pip."), r"a package that is not installed \(It requires timm\)\.$"),
        (ValueError("The sizes\nare odd. Try again."), r"cannot build it .* \(ValueError: The sizes are odd\)\.$"),
    ],
)
def test_any_error_of_transformers_becomes_one_sentence(tiny, monkeypatch, error, cause):
    folder, _ = tiny("olmo2")
    monkeypatch.setattr(Olmo2MLP, "__init__", mock.Mock(side_effect=error))
    with pytest.raises(SetupError, match=cause):
        EngineFactory(folder)


def test_lora_and_ranks_are_refused(tiny):
    kernels = CpuKernels(threads=2)
    with pytest.raises(SetupError, match=r"'olmo2'.*own architectures take tp_size"):
        load_model(Checkpoint.open(tiny("olmo2")[0]), kernels, tp_group=TPGroup(0, 2))
    with pytest.raises(SetupError, match=r"'olmo2'.*own architectures take lora"):
        load_model(Checkpoint.open(tiny("olmo2")[0]), kernels, lora_manager=LoRAManager(kernels, [], 1))


@pytest.mark.parametrize("names_known", [True, False])
def test_a_dry_run_counts_the_weights_with_no_header_at_hand(tiny, names_known):
    folder, _ = tiny("qwen2_moe")
    tensors = load_file(folder / "model.safetensors")
    known = dict.fromkeys(tensors, NAME_ONLY) if names_known else None
    packed = [each for name, each in tensors.items() if each.dim() == 2 and not name.endswith("mlp.gate.weight")]
    assert EngineBuilder.dry_run(Checkpoint.open(folder), Settings(), known).weight_counts.total() == sum(
        map(torch.numel, packed)
    )


EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.norm.weight": torch.ones(5)}, r"model.norm.weight is \[5\], but config.json makes it \[72\]"),
        ({"model.norm.bias": torch.ones(72)}, "model.norm.bias"),
        ({EXPERT: None}, "model.layers.1.mlp.experts.gate_up_proj"),
        ({EXPERT: torch.ones(5, 72)}, "model.layers.1.mlp.experts.gate_up_proj"),
    ],
)
def test_a_missing_misshapen_or_unused_tensor_is_named(tiny, tmp_path, changes, message):
    shutil.copytree(tiny("qwen2_moe")[0], tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny("qwen2_moe")[0] / "model.safetensors") | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        EngineFactory(tmp_path)
