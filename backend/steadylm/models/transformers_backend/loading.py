"""Builds a transformers model without weights, and then loads them one parameter at a time.

We use transformers' conversion rules, which map each family's checkpoint names and layouts to its parameters. We do not
use its loader, which holds every weight before the first can be packed, and only warns about a missing one.
"""

import math
import re
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from steadylm.checkpoint.model_types import layer_types_problem
from steadylm.models.context import BuildContext
from steadylm.models.rope import context_length
from steadylm.models.transformers_backend import UnsupportedModel
from steadylm.models.transformers_backend.operations import GroupedExperts, is_experts_module, pack_parameter
from steadylm.system.errors import SetupError

_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")
"""transformers changes these RoPEs for a whole batch once its longest sequence passes some length."""
_RECURRENT_TYPES = ("rwkv", "xlstm")
"""Other recurrent models say so in their configs."""
_OBSOLETE_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


def build_empty_model(ctx: BuildContext) -> PreTrainedModel:
    """The parameters are on the meta device. The buffers are on the kernels' device, with their initial values."""
    if ctx.config["model_type"] not in transformers.CONFIG_MAPPING:
        raise UnsupportedModel(f"transformers {transformers.__version__} does not know it")
    config = transformers.AutoConfig.from_pretrained(ctx.checkpoint.folder, trust_remote_code=False)
    model_class = _model_class(config)
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=ctx.kernels.dtype, attn_implementation="eager")
    for name, _ in model.named_parameters():
        if name.endswith(".sinks"):
            raise UnsupportedModel(f"its attention has sinks ({name})")
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=ctx.kernels.device))
    model.initialize_weights()
    for module in model.modules():
        _freeze_rope(module)
    return cast(PreTrainedModel, model.eval().requires_grad_(False))


def served_context_length(config: PreTrainedConfig) -> int:
    """LongRoPE is served only up to its original context. Past that, it would have to rotate all cached keys again."""
    text_config = config.get_text_config()
    stated = getattr(text_config, "max_position_embeddings", None)
    if not isinstance(stated, int) or stated < 1:
        raise UnsupportedModel("its config.json states no context length (max_position_embeddings)")
    ropes: dict[str, Any] = getattr(text_config, "rope_parameters", None) or {}
    limits = [
        rope["original_max_position_embeddings"]
        for rope in (ropes, *ropes.values())
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
    ]
    return min(limits, default=context_length({"rope_parameters": ropes, "max_position_embeddings": stated}, stated))


def _model_class(config: PreTrainedConfig) -> Any:
    """Returns the class that wrote the checkpoint.

    A multimodal class runs only its text model when given only tokens.
    """
    text_config = config.get_text_config()
    if config.is_encoder_decoder:
        raise UnsupportedModel("it is an encoder-decoder")
    if config.model_type in _RECURRENT_TYPES:
        raise UnsupportedModel("it is recurrent, with layers of a kind that steadylm lacks")
    if problem := layer_types_problem(getattr(text_config, "layer_types", None)):
        raise UnsupportedModel(problem)
    causal, multimodal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model_class = _first_class(config, *((causal, multimodal) if text_config is config else (multimodal, causal)))
    if model_class is None:
        if "audio" in getattr(
            _first_class(config, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING), "input_modalities", ()
        ):
            raise UnsupportedModel("it is a model for speech, and steadylm takes no audio")
        raise UnsupportedModel("transformers has no causal language model for it")
    if not model_class._can_set_attn_implementation():
        raise UnsupportedModel(f"{model_class.__name__} does not use transformers' attention interface")
    return model_class


def _first_class(config: PreTrainedConfig, *mappings: Any) -> Any:
    return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)


def _freeze_rope(module: nn.Module) -> None:
    """Keeps a RoPE module's initial frequencies, which are right for every length that we serve."""

    def frozen(rope_type: object) -> object:
        if isinstance(rope_type, dict):
            return {layer_type: frozen(each) for layer_type, each in rope_type.items()}
        return "default" if rope_type in _LENGTH_DEPENDENT_ROPES else rope_type

    if hasattr(module, "rope_type"):
        vars(module)["rope_type"] = frozen(module.rope_type)


def load_weights(model: PreTrainedModel, ctx: BuildContext) -> None:
    encoders = tuple(_encoder_prefixes(model))
    parameters = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(encoders)}
    conversions = _plan_conversions(model, ctx, encoders)
    ties = _resolve_ties(model, conversions)
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = parameters.keys() - ties.keys() - {name for name, _ in model.named_buffers() if _matches(name, optional)}
    if all(len(each.target_patterns) <= 1 for each in conversions.values()):  # otherwise, only converting will tell
        _refuse_missing(missing - conversions.keys())

    # A parameter is held twice while it is packed. The largest go first, when little else is in memory.
    for first in sorted(conversions, key=lambda name: -math.prod(parameters[name].shape)):
        for name, tensor in _convert(model, first, conversions.pop(first)):
            if tensor.shape != (shape := parameters[name].shape):
                raise SetupError(f"The tensor {name} is {list(tensor.shape)}, but config.json makes it {list(shape)}.")
            _set_parameter(model, ctx, name, tensor)
            missing.discard(name)
            del tensor
    _refuse_missing(missing)
    for tied, original in ties.items():
        path, _, name = tied.rpartition(".")
        setattr(model.get_submodule(path), name, model.get_parameter_or_buffer(original))
    for module in filter(is_experts_module, model.modules()):
        module.forward = GroupedExperts(ctx.kernels, module)
    _fill_unloaded(model, ctx)


def _fill_unloaded(model: PreTrainedModel, ctx: BuildContext) -> None:
    """Moves the encoders' parameters off the meta device, as NaN that takes no memory.

    A model takes its own `device` from its first parameter, which is often an encoder's.
    """
    nan = torch.full((), torch.nan, dtype=ctx.kernels.dtype, device=ctx.kernels.device)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta and not nan.is_meta:
                setattr(module, name, nn.Parameter(nan.expand(parameter.shape), requires_grad=False))


def _encoder_prefixes(model: PreTrainedModel) -> Iterator[str]:
    """Yields the names of a multimodal model's image and audio encoders, which text never reaches."""
    sub_configs = [getattr(model.config, key, None) for key in model.config.sub_configs]
    encoder_configs = {type(each) for each in sub_configs if each is not model.config.get_text_config()}
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and type(module.config) in encoder_configs:
            yield f"{name}."


def _plan_conversions(model: PreTrainedModel, ctx: BuildContext, encoders: tuple[str, ...]) -> dict[str, Any]:
    """Returns transformers' conversions, keyed by the first parameter that each makes. No tensor is read yet."""
    rules, parameters, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    ignored = (*_OBSOLETE_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ()))
    conversions: dict[str, Any] = {}
    shapes = _stored_shapes(model, ctx)
    for stored in sorted(shapes, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(stored, renamings, converters, prefix, parameters)
        if name not in parameters and stored in parameters:
            name, pattern = stored, None
        if name in parameters and not name.startswith(encoders):
            if name not in conversions:
                conversions[name] = deepcopy(by_pattern[pattern]) if pattern else WeightRenaming(stored, name)
            read = partial(ctx.weights.read, stored, *(shapes[stored] if pattern else parameters[name].shape))
            conversions[name].add_tensor(name, stored, pattern or stored, read)
        elif name.startswith(encoders) or _matches(name, ignored):
            ctx.weights.skip(stored)
        else:
            raise SetupError(f"The checkpoint has the tensor {stored}, for which its config.json leaves no use.")
    return conversions


def _stored_shapes(model: PreTrainedModel, ctx: BuildContext) -> dict[str, tuple[int, ...]]:
    """A dry run may know only the tensors' names, or nothing. It then assumes what `save_pretrained` would write."""
    shapes = {name: ctx.weights.shape(name) for name in ctx.weights}
    if any(shapes.values()):
        return shapes
    saved = revert_weight_conversion(model, model.state_dict())
    return {name: tuple(saved[name].shape) if name in saved else () for name in shapes or saved}


def _resolve_ties(model: PreTrainedModel, conversions: dict[str, Any]) -> dict[str, str]:
    """Maps each tied parameter to its original, and drops its conversion.

    As in transformers, two stored tensors that differ stay untied, whatever the config says.
    """
    ties = dict(model.all_tied_weights_keys)
    for tied, original in list(ties.items()):
        if tied in conversions:
            del ties[tied]
            if original not in conversions:
                ties[original] = tied
            elif _read_equal_tensors(conversions[tied], conversions[original]):
                ties[tied] = original
                del conversions[tied]
    return ties


def _read_equal_tensors(*conversions: Any) -> bool:
    first, second = (next(iter(each.collected_tensors.values()))[0]() for each in conversions)
    return first.is_meta or (first.dtype == second.dtype and torch.equal(first, second))


def _matches(name: str, patterns: Any) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _refuse_missing(names: set[str]) -> None:
    if names:
        raise SetupError(f"The checkpoint lacks the tensor {min(names, key=dot_natural_key)}.")


def _convert(model: PreTrainedModel, first: str, conversion: Any) -> Iterator[tuple[str, Tensor]]:
    try:
        tensors = conversion.convert(first, model=model, config=model.config)
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"The tensors that make up {first} do not fit together ({error}).") from None
    for name, tensor in tensors.items():
        yield name, tensor[0] if isinstance(tensor, list) else tensor


def _set_parameter(model: PreTrainedModel, ctx: BuildContext, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_lm_head = module is model.get_output_embeddings()  # type: ignore[no-untyped-call]
    value: Tensor | None = pack_parameter(ctx.kernels, module, attribute, tensor, is_lm_head)
    if value is None:
        empty = getattr(module, attribute)
        dtype = torch.float32 if _matches(name, model._keep_in_fp32_modules_strict or ()) else empty.dtype
        value = tensor.to(ctx.kernels.device, dtype, copy=True)
        value = nn.Parameter(value, requires_grad=False) if isinstance(empty, nn.Parameter) else value
    setattr(module, attribute, value)
