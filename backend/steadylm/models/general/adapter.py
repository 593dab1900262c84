"""A model of transformers, as the runner knows models."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from steadylm.kernels.interface import ForwardPass, Inputs
from steadylm.models.general import trial
from steadylm.models.general.attention import PAGED, Paged, Probe
from steadylm.models.general.building import Unservable, build, refusing, served_context
from steadylm.models.general.filling import fill
from steadylm.models.general.operations import Operations
from steadylm.models.general.steady import FORMS
from steadylm.models.model import CacheLayer, MLPs, Place
from steadylm.models.source import Source


class General:
    cache_layers: tuple[CacheLayer, ...] = ()
    width = 0

    def __init__(self, source: Source) -> None:
        self._kernels, self._model_type = source.kernels, source.config["model_type"]
        self._forms = FORMS if source.kernels.device.type == "cpu" else {}
        self._unsteady: set[str] = set()
        with refusing(source, "transformers cannot build it"):
            self._model = build(source)
            self.vocab_size, self.context_length = source.size("vocab_size"), served_context(self._model.config)
            fill(self._model, source)
            text = self._model.config.get_text_config()
            self.mlps = MLPs.of(source.config, text.hidden_size)
        if source.kernels.device.type != "meta":  # a dry run of loading has nothing to compute with
            self._adapt(source)

    def _adapt(self, source: Source) -> None:
        with refusing(source, "its modules fail beside our kernels"):
            token_ids = trial.token_ids(self.vocab_size, self.context_length, source.kernels.device)
            with Operations(self._kernels, {}):
                expected = self._model(input_ids=token_ids[None], use_cache=False).logits[0]
            self._model.set_attn_implementation(PAGED)
            self._split(token_ids, Probe(min(self.context_length, source.max_seq_len or self.context_length)))
            trial.compare(self, self._kernels, token_ids, expected)

    def bound_to(self, places: Sequence[Place]) -> ForwardPass:
        return partial(self._forward, places)

    def head(self, states: Tensor) -> Tensor:
        with Operations(self._kernels, self._forms) as operations:
            logits: Tensor = self._model(inputs_embeds=states[None].float(), use_cache=False).logits
        self._unsteady |= operations.unsteady
        return logits[0].float().contiguous()

    def notice(self, steady_kernels: bool) -> str:
        if not self._forms or not steady_kernels or torch.get_num_threads() > 1:
            answers = "may differ with the load: only the CPU's own kernels keep them the same for such a model"
        elif self._unsteady:
            answers = f"may differ with the load, as it uses torch's {', '.join(sorted(self._unsteady))}"
        else:
            answers = "are the same under any load"
        return (
            f"{self._model_type} runs on transformers' own modules, which is slower than an architecture of"
            f" steadylm's, with a context of {self.context_length:,} tokens; answers {answers}"
        )

    def _forward(self, places: Sequence[Place], inputs: Inputs) -> Tensor:
        arguments = _arguments(inputs.token_ids, inputs.batches[0].positions)
        attention = Paged(self._kernels, self.cache_layers, places, inputs.batches)
        with self._kernels.sharing_attention_plans(), Operations(self._kernels, self._forms, attention) as operations:
            states: Tensor = self._stack(**arguments)[0]
        self._unsteady |= operations.unsteady
        return states[0, inputs.wanted]

    def _split(self, token_ids: Tensor, probe: Probe) -> None:
        """Take the stack of layers out of the model. What is left is the head, with any scale or cap on the logits."""
        outputs: list[tuple[PreTrainedModel, Any]] = []
        inner = [each for each in self._model.modules() if isinstance(each, PreTrainedModel)][1:]
        hooks = [each.register_forward_hook(lambda stack, _, output: outputs.append((stack, output))) for each in inner]
        arguments = _arguments(token_ids, torch.arange(len(token_ids), device=token_ids.device))
        with Operations(self._kernels, {}, probe):
            self._model(**arguments)
        for hook in hooks:
            hook.remove()
        if not probe.layers or not outputs:
            raise Unservable("it has no stack of layers that use transformers' attention interface")
        stack, output = outputs[-1]  # the outermost ends last
        self.cache_layers, self.width = tuple(probe.layers), output[0].shape[-1]
        self._stack, kind = stack.forward, type(output)
        vars(stack)["forward"] = lambda *_, inputs_embeds, **__: kind(last_hidden_state=inputs_embeds)


def _arguments(token_ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """Without a mask, transformers would search the positions for where sequences start."""
    ids = token_ids[None]
    return {"input_ids": ids, "position_ids": positions[None], "attention_mask": ids >= 0, "use_cache": False}
