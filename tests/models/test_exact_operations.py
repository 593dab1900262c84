"""On a CPU, torch only moves floats and does what IEEE 754 defines exactly, from the checkpoint to the answer.

Anything else, such as a sum, `exp`, `lerp` or `sqrt`, may give other bits on another processor, with another number of
threads, or in another version of torch. It belongs in a kernel or in `portable_math`. See docs/arithmetic.md.
"""

import traceback
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from perf.same_bits import checkpoints
from perf.same_bits.digest import digest_of, settings_for
from perf.same_bits.rows import all_rows
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.engine.builder import load_engine
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.speculation import MTPPlanner, SpecDecodeConfig
from tests.support.architectures import VARIANTS, write_checkpoint
from tests.support.beams import make_beams, run_beams
from tests.support.deepseek import write_deepseek
from tests.support.engines import EngineFactory, make_request, run_requests
from tests.support.lora import load_with_lora, make_lora_request, write_lora_adapter
from tests.support.quantized import write_quantized
from tests.support.quantized_integers import INT4_SIZES

CREATING = (
    "empty empty_like empty_strided new_empty zeros zeros_like new_zeros ones ones_like new_ones full full_like"
    " new_full zero fill"
)
MOVING = (
    "_to_copy copy clone lift_fresh set _local_scalar_dense _unsafe_view cat stack repeat roll flip constant_pad_nd"
    " index index_select gather index_copy index_fill index_put masked_fill where nan_to_num scalar_tensor"
)
COMPARING = "eq ne lt le gt ge equal isnan max amax amin clamp hardshrink"
ROUNDING_ONCE = "add sub rsub mul div reciprocal neg abs round floor"
EXACT = {*CREATING.split(), *MOVING.split(), *COMPARING.split(), *ROUNDING_ONCE.split()}
PROMPT = range(5, 25)
ROWS = [row for row in all_rows() if row.precision == "float32" or row.model in ("llama", "deepseek-v3")]


class InexactOperations(TorchDispatchMode):
    """Notes where each operation outside `EXACT` is applied to floats."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # in inference mode, an operation such as `reshape` or `square` arrives whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        if any(each.is_floating_point() and not each.is_meta for each in tensors) and not is_exact(func, args, kwargs):
            caller = next(each for each in traceback.extract_stack()[-2::-1] if is_outside_torch(each))
            self.found.add(f"{func} at {caller.filename}:{caller.lineno}")
        return result


def is_outside_torch(frame):
    return not frame.filename.startswith(torch.__path__[0]) and frame.name != "__torch_dispatch__"


def is_exact(func, args, kwargs):
    """With `alpha`, some processors fuse the product and the sum. Adding at a repeated index is a sum."""
    name = func.overloadpacket.__name__.removesuffix("_")
    alpha = args[2] if name in ("add", "sub", "rsub") and len(args) > 2 else kwargs.get("alpha", 1)
    if alpha != 1 or (name == "index_put" and any(args[3:])):
        return False
    if name == "index_add":
        return len(set(args[2].tolist())) == len(args[2])
    return func.is_view or torch.Tag.inplace_view in func.tags or name in EXACT


@contextmanager
def only_exact_operations():
    with InexactOperations() as mode:
        yield
    assert not mode.found


def generate(engine):
    """Runs a few steps, with every option that does arithmetic on the logits."""
    sampling = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.01}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    bias = {"logit_bias_ids": (7,), "logit_bias_values": (1.5,)}
    scores = {"return_token_scores": True, "return_prompt_scores": True, "num_top_tokens": 3}
    requests = [make_request(PROMPT, max_tokens=3, **each) for each in ({}, sampling | penalties | bias | scores)]
    outputs, _ = run_requests(engine, *requests)
    assert list(map(len, outputs)) == [3, 3]


@pytest.mark.parametrize(
    "operation",
    [torch.sum, torch.cos, torch.sqrt, torch.square, lambda x: 2.0**x, lambda x: x @ x, lambda x: x.add(x, alpha=3)],
)
@pytest.mark.parametrize("inference_mode", [False, True])
def test_the_check_finds_an_inexact_operation_and_its_caller(operation, inference_mode):
    with torch.inference_mode(inference_mode), InexactOperations() as mode:
        operation(torch.ones(3) / 3)
    (found,) = mode.found
    assert __file__ in found


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_every_architecture_and_precision(tmp_path, row):
    """These are the rows of the same-bits table, which include vision towers, embedding models and a reranker."""
    folder = checkpoints.write_checkpoint(row.model, tmp_path / "model")
    with only_exact_operations():
        digest_of(row, *load_engine(Checkpoint.open(folder), settings_for(row, folder, threads=2), lambda notice: None))


@pytest.mark.long
@pytest.mark.parametrize("name", VARIANTS)
def test_other_ways_to_store_a_model(checkpoint_of, name):
    folder = checkpoint_of(name)
    with only_exact_operations():
        generate(EngineFactory(folder, CpuKernels(2)).new())


@pytest.mark.parametrize("scheme", ["compressed-nvfp4", "gptq-own-orders", "w8a8-static"])
def test_other_quantized_checkpoints(tmp_path, scheme):
    source = write_checkpoint(tmp_path / "float", "llama", **INT4_SIZES | {"num_attention_heads": 4})
    folder = write_quantized(source, tmp_path, scheme, exclude=["*.1.*.v_proj"]).folder  # a mixed QKV is dequantized
    with only_exact_operations():
        generate(EngineFactory(folder, CpuKernels(2)).new())


def test_beam_search(checkpoint_of):
    engines = EngineFactory(checkpoint_of("llama"), CpuKernels(2))
    with only_exact_operations():
        run_beams(engines.new(), make_beams(PROMPT, max_tokens=3, repetition_penalty=1.2))


def test_speculation(tmp_path):
    folder = write_deepseek(tmp_path, heads=2)
    with only_exact_operations():
        engines = EngineFactory(folder, CpuKernels(2), load_mtp=True)
        generate(engines.new(speculation=SpecDecodeConfig(MTPPlanner(), 3, 16, 1e-9)))


def test_a_lora_adapter(checkpoint_of, tmp_path):
    base = checkpoint_of("llama")
    adapter = write_lora_adapter(tmp_path, base, use_rslora=True)
    with only_exact_operations():
        engine = load_with_lora(base, {"x": adapter}).build(Capacity(8, 32, 256, 256, 4))
        run_requests(engine, make_lora_request("x", PROMPT, max_tokens=2))
