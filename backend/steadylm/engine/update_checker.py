"""Checks a new adapter or checkpoint against the model that an engine has loaded, without changing that model."""

from pathlib import Path

from steadylm.checkpoint.checkpoint import Checkpoint, read_headers
from steadylm.checkpoint.hub import open_draft
from steadylm.checkpoint.lora import LoRAAdapter
from steadylm.checkpoint.tensor_parallel import check_tp_size
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.devices import gpu_dtype
from steadylm.engine.messages import CheckUpdate, UpdateChecked
from steadylm.engine.vision import dry_run_tower
from steadylm.models.pooling import PoolingModel
from steadylm.system.errors import SetupError, short_repr

_SAME_ARCHITECTURE = "an update must keep the architecture, so start a new server for this checkpoint"
_SAME_PRECISION = "save the checkpoint in the served model's dtype, and with its quantization"


class UpdateChecker:
    def __init__(self, builder: EngineBuilder, checkpoint: Checkpoint) -> None:
        self._builder = builder
        self._traits = self._read_traits(checkpoint) if builder.settings.weights_update_dir else {}

    def check(self, update: CheckUpdate) -> UpdateChecked:
        try:
            if update.lora_key:
                assert self._builder.lora_manager
                self._builder.lora_manager.check_fits(LoRAAdapter.from_engine_key(update.lora_key))
            if update.folder:
                self._check_checkpoint(Checkpoint.open(Path(update.folder)))
        except SetupError as error:
            return UpdateChecked(str(error))
        except Exception as error:  # a malformed config must not end an engine that has requests
            return UpdateChecked(f"Checking the files failed with {short_repr(repr(error), 300)}.")
        return UpdateChecked("")

    def _check_checkpoint(self, checkpoint: Checkpoint) -> None:
        for name, (value, advice) in self._read_traits(checkpoint).items():
            if value != (served := self._traits[name][0]):
                ours, theirs = short_repr(served, 120), short_repr(value, 120)
                raise SetupError(f"Its {name} is {theirs}, and the served model's is {ours}; {advice}.")
        check_tp_size(checkpoint, self._builder.settings)
        open_draft(checkpoint, self._builder.settings, weights=False)

    def _read_traits(self, checkpoint: Checkpoint) -> dict[str, tuple[object, str]]:
        """What the capacity, the adapters and the frontend rely on, each with the advice for a mismatch.

        These come from a dry run, because two releases of transformers save one model with different config keys, and
        even with different tensors.
        """
        settings, platform = self._builder.settings, self._builder.kernels.platform
        tensors = read_headers(checkpoint.weight_files())
        dry_run = EngineBuilder.dry_run(checkpoint, settings, tensors, self._builder.tp_group)
        model = dry_run.built.model
        shape = {
            "model_type": checkpoint.config["model_type"],
            "task": model.pooling.task if isinstance(model, PoolingModel) else "generate",
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "context length": model.context_length,
            "number of layers": len(model.kv_cache_specs),
            "KV cache": model.kv_cache_specs,
            "MLP": model.mlp_shape,
            "number of weights": dry_run.weight_counts.total(),
        }
        held_bytes = dry_run.held_bytes(platform)
        if self._builder.vision:
            tower = dry_run_tower(checkpoint, settings, tensors)
            shape["number of weights in the vision tower"] = tower.weight_counts.total()
            shape["bidirectional attention in images"] = tower.built.bidirectional
            held_bytes += tower.held_bytes(platform)
        precision = {
            "size in bytes, once loaded,": held_bytes,
            "dtype": gpu_dtype(checkpoint, settings) if platform.is_gpu else None,
        }
        traits: dict[str, tuple[object, str]] = {name: (value, _SAME_ARCHITECTURE) for name, value in shape.items()}
        return traits | {name: (value, _SAME_PRECISION) for name, value in precision.items()}
