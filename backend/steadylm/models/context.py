"""`BuildContext`: the config, weights, kernels and rank that every layer is built from."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.pooling import PoolingConfig
from steadylm.kernels.interface import Heads, Kernels
from steadylm.models.loader import WeightLoader
from steadylm.models.lora import LoRAManager
from steadylm.models.rope import context_length
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.system.errors import SetupError, short_repr


@dataclass(frozen=True)
class BuildContext:
    checkpoint: Checkpoint
    kernels: Kernels
    weights: WeightLoader
    max_seq_len: int | None = None
    lora_manager: LoRAManager | None = None
    load_mtp: bool = False
    """Whether to load the multi-token prediction (MTP) layer, if the architecture has one."""
    tp_group: TPGroup = SINGLE_RANK
    pooling: PoolingConfig | None = None
    """Set for an embedding model or a reranker, which needs no LM head."""
    max_rewind: int = 0
    """The most tokens that a sequence may take back after a step: the longest draft, or 0 without speculation."""

    @property
    def config(self) -> dict[str, Any]:
        return self.checkpoint.config

    def with_config(self, /, **values: Any) -> "BuildContext":
        """Returns a context whose config also has these values, for a family that names a common key differently."""
        return replace(self, checkpoint=replace(self.checkpoint, config=self.config | values))

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a config value that must be a positive integer."""
        return self.checkpoint.size(key, default)

    def number(self, key: str) -> float:
        """Returns a config value that may also be 0 or a fraction."""
        given: Any = self.config.get(key)
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            if 0 <= (value := float(given)) < math.inf:
                return value
        raise SetupError(f"The model's {key} must be a number from 0 up, not {short_repr(given)}.")

    def optional_list(self, key: str) -> list[Any]:
        if not isinstance(values := self.config.get(key) or [], list):
            raise SetupError(f"The model's {key} must be a list, not {short_repr(values)}.")
        return values

    def refuse_options(self, *keys: str) -> None:
        """Refuses config options that we do not implement, and that would change the answers."""
        for key in keys:
            if self.config.get(key):
                raise SetupError(f"The model's config.json sets {key}, which steadylm lacks for this architecture.")

    @property
    def hidden_size(self) -> int:
        return self.size("hidden_size")

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers")

    @property
    def heads(self) -> Heads:
        """The whole model's attention heads, before sharding."""
        query = self.size("num_attention_heads")
        heads = Heads(query, self.size("num_key_value_heads", query), self.size("head_dim", self.hidden_size // query))
        if heads.query % heads.kv:
            raise SetupError(f"The model's {heads.query} attention heads cannot share {heads.kv} key and value heads.")
        return heads

    @property
    def context_length(self) -> int:
        return context_length(self.config, self.size("max_position_embeddings"))

    @property
    def max_positions(self) -> int:
        """The length of the longest sequence that will ever run."""
        return min(self.context_length, self.max_seq_len or self.context_length)

    def layer_kinds(self, kinds: Mapping[str, bool], default: list[bool]) -> list[bool]:
        """Looks up each of the config's `layer_types` in `kinds`. Without that list, returns `default`."""
        types = [str(each) for each in self.optional_list("layer_types")]
        if 0 < len(types) < len(default):
            raise SetupError(f"The model has {len(default)} layers, and its layer_types lists {len(types)}.")
        if unknown := set(types) - kinds.keys():
            raise SetupError(f"The model has layers of the type {short_repr(min(unknown))}, which steadylm lacks.")
        return [kinds[each] for each in types[: len(default)]] if types else default

    def sliding_layers(self, default: list[bool]) -> list[bool]:
        """Returns whether each layer uses sliding-window attention. The config's `layer_types` overrides `default`."""
        return self.layer_kinds({"full_attention": False, "sliding_attention": True}, default)

    def sliding_windows(self, default: list[bool]) -> list[int]:
        """Returns each layer's window, or 0 for full attention. A window that no sequence can exceed counts as none."""
        window = self.size("sliding_window") if self.config.get("sliding_window") else 0
        return [window if slides and window < self.max_positions else 0 for slides in self.sliding_layers(default)]
