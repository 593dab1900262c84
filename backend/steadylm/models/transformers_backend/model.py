"""`TransformersModel`, and the self-test that it must pass at start-up.

The transformers model sees each step as one long sequence, in which every token has its own position. Only attention
knows where one request ends and the next begins. That fails for a model that mixes tokens outside attention, or that
takes positions from the tokens' order. So the self-test runs a few tokens, in chunks and beside another sequence, and
compares their logits with those of the model's own eager attention.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from steadylm.checkpoint.model_types import unsupported_model_error
from steadylm.kernels.interface import AttentionMetadata, ForwardBatch, ForwardPass, Heads, kv_plane_elements
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache, MLPShape
from steadylm.models.transformers_backend import UnsupportedModel
from steadylm.models.transformers_backend.attention import (
    ATTENTION_NAME,
    OWN_MASK,
    AttentionProbe,
    LazyMask,
    PagedAttention,
)
from steadylm.models.transformers_backend.batch_invariant import BATCH_INVARIANT_OPS
from steadylm.models.transformers_backend.loading import build_empty_model, load_weights, served_context_length
from steadylm.models.transformers_backend.operations import KernelMode
from steadylm.scheduler.kv_cache.spec import KVCacheSpec
from steadylm.system.errors import SetupError

_TEST_TOKENS, _TEST_BLOCK_SIZE = 12, 16
_TEST_STEPS = ({0: range(5)}, {1: range(3), 0: range(5, _TEST_TOKENS)})
"""Each step maps sequences to the positions that they run. A sequence's number is also its batch slot and its block."""


class TransformersModel:
    kv_cache_specs: tuple[KVCacheSpec, ...] = ()
    hidden_size = 0

    def __init__(self, ctx: BuildContext) -> None:
        self._kernels, self._model_type = ctx.kernels, ctx.config["model_type"]
        self._invariant_ops = {} if ctx.kernels.platform.is_gpu else BATCH_INVARIANT_OPS
        self._batch_variant_ops: set[str] = set()
        with self._refusing_on_error("transformers cannot build it from its config.json"):
            self._model = build_empty_model(ctx)
            self.vocab_size, self.context_length = ctx.size("vocab_size"), served_context_length(self._model.config)
            load_weights(self._model, ctx)
            self.mlp_shape = MLPShape.from_config(ctx.config, self._model.config.get_text_config().hidden_size)
        if ctx.kernels.device.type != "meta":  # a dry run has no values to compute with
            with self._refusing_on_error("its modules fail beside our kernels"):
                self._switch_to_paged_attention(min(self.context_length, ctx.max_seq_len or self.context_length))

    def bind_kv_cache(self, layer_caches: Sequence[LayerKVCache]) -> ForwardPass:
        return partial(self._forward, layer_caches)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with KernelMode(self._kernels, self._invariant_ops) as mode:
            logits: Tensor = self._model(inputs_embeds=hidden_states[None].float(), use_cache=False).logits
        self._batch_variant_ops |= mode.batch_variant_ops
        return logits[0].float().contiguous()

    def is_batch_invariant(self) -> bool:
        return bool(self._invariant_ops) and torch.get_num_threads() == 1 and not self._batch_variant_ops

    def notice(self, batch_invariant_kernels: bool) -> str:
        if not self._invariant_ops or not batch_invariant_kernels or torch.get_num_threads() > 1:
            answers = "may differ with the load: only the CPU's own kernels keep them the same for such a model"
        elif self._batch_variant_ops:
            answers = f"may differ with the load, as it uses torch's {', '.join(sorted(self._batch_variant_ops))}"
        else:
            answers = "are the same under any load"
        return (
            f"{self._model_type} runs on transformers' own modules, which is slower than a native architecture,"
            f" with a context of {self.context_length:,} tokens; answers {answers}"
        )

    def _forward(self, layer_caches: Sequence[LayerKVCache], inputs: ForwardBatch) -> Tensor:
        arguments = _model_arguments(inputs.token_ids, inputs.attention_metadata[0].positions)
        attention = PagedAttention(self._kernels, self.kv_cache_specs, layer_caches, inputs.attention_metadata)
        with self._kernels.share_attention_plans(), KernelMode(self._kernels, self._invariant_ops, attention) as mode:
            hidden_states: Tensor = self._decoder_forward(**arguments)[0]
        self._batch_variant_ops |= mode.batch_variant_ops
        return hidden_states[0, inputs.logits_indices]

    @contextlib.contextmanager
    def _refusing_on_error(self, failure: str) -> Iterator[None]:
        """transformers raises errors of every type. This turns each into a `SetupError` that names the model type."""
        try:
            yield
        except (SetupError, torch.OutOfMemoryError, MemoryError):
            raise
        except UnsupportedModel as error:
            raise unsupported_model_error(self._model_type, str(error)) from None
        except Exception as error:
            raise unsupported_model_error(self._model_type, _describe_error(error, failure)) from error

    def _switch_to_paged_attention(self, max_positions: int) -> None:
        if self.context_length < _TEST_TOKENS:
            raise UnsupportedModel(f"its context is only {self.context_length} tokens")
        # These ids are low enough to be common tokens, and high enough not to be special tokens.
        token_ids = (1000 + 37 * torch.arange(_TEST_TOKENS, device=self._kernels.device)) % self.vocab_size
        with KernelMode(self._kernels, {}):
            eager_logits = self._model(input_ids=token_ids[None], use_cache=False).logits[0]
        self._model.set_attn_implementation(ATTENTION_NAME)
        self._detach_decoder(token_ids, AttentionProbe(max_positions))
        self._self_test(token_ids, eager_logits)

    def _detach_decoder(self, token_ids: Tensor, probe: AttentionProbe) -> None:
        """Finds the decoder by running the model once, keeps its `forward`, and replaces that with the identity.

        Calling the model then runs only the LM head, with whatever scale or soft cap the model applies to its logits.
        """
        calls: list[tuple[PreTrainedModel, Any]] = []
        inner = [module for module in self._model.modules() if isinstance(module, PreTrainedModel)][1:]
        hooks = [each.register_forward_hook(lambda module, _, output: calls.append((module, output))) for each in inner]
        with KernelMode(self._kernels, {}, probe):
            self._model(**_model_arguments(token_ids, torch.arange(len(token_ids), device=token_ids.device)))
        for hook in hooks:
            hook.remove()
        if not probe.specs or not calls:
            raise UnsupportedModel("it has no stack of layers that use transformers' attention interface")
        decoder, output = calls[-1]  # the outermost module returns last
        self.kv_cache_specs, self.hidden_size = tuple(probe.specs), output[0].shape[-1]
        self._decoder_forward, output_class = decoder.forward, type(output)
        vars(decoder)["forward"] = lambda *_, inputs_embeds, **__: output_class(last_hidden_state=inputs_embeds)

    def _self_test(self, token_ids: Tensor, eager_logits: Tensor) -> None:
        if not eager_logits.isfinite().all():
            raise UnsupportedModel("its logits are not finite: its weights hold NaN, or it bypasses our kernels")
        kernels, layer_caches = self._kernels, []
        for spec in self.kv_cache_specs:
            elements = kv_plane_elements(spec.token_shape, _TEST_BLOCK_SIZE, kernels.kv_dtype)
            storage = kernels.allocate((2, 2, elements), kernels.kv_dtype)
            layer_caches.append(LayerKVCache(kernels.kv_cache(storage, _TEST_BLOCK_SIZE, Heads(*spec.heads))))
        batches = [_test_batch(step, token_ids) for step in _TEST_STEPS]
        logits = torch.cat([self.compute_logits(self._forward(layer_caches, batch)) for batch in batches])
        expected = torch.cat([eager_logits[batch.attention_metadata[0].positions] for batch in batches]).float()
        if logits.shape[1] != self.vocab_size:
            raise UnsupportedModel(f"it has {logits.shape[1]:,} logits for a vocab_size of {self.vocab_size:,}")
        error = float((logits - expected).std(1).mean() / expected.std(1).mean())
        if not error <= (0.002 if kernels.kv_dtype is torch.float32 else 0.2):
            raise UnsupportedModel(
                f"with paged attention, its logits differ from its own by {error:.1%} of their spread, as when a model"
                " numbers its own positions or mixes tokens outside attention"
            )


def _describe_error(error: Exception, failure: str) -> str:
    """Returns a clause for the refusal. `failure` says what went wrong, for an error of no known kind."""
    first_sentence = " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:200]
    if isinstance(error, ImportError):
        return f"it needs a package that is not installed ({first_sentence})"
    if isinstance(error, AttributeError) and isinstance(error.obj, LazyMask):
        return OWN_MASK
    return f"{failure} ({type(error).__name__}: {first_sentence})"


def _model_arguments(token_ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """The all-true mask stops transformers from searching the positions for the starts of packed sequences."""
    ids = token_ids[None]
    return {"input_ids": ids, "position_ids": positions[None], "attention_mask": ids >= 0, "use_cache": False}


def _test_batch(step: dict[int, range], token_ids: Tensor) -> ForwardBatch:
    tensor = partial(torch.tensor, device=token_ids.device)
    positions = tensor([position for span in step.values() for position in span])
    slot_mapping = tensor([block * _TEST_BLOCK_SIZE + position for block, span in step.items() for position in span])
    starts, block_tables = tensor([0, *map(len, step.values())]).cumsum(0), tensor([[0], [1]])
    metadata = AttentionMetadata(positions, slot_mapping, starts, tensor(list(step)), block_tables, _TEST_TOKENS)
    return ForwardBatch(token_ids[positions], (metadata,), tensor(range(len(positions))))
