"""The settings that choose among the GPU kernels' paths. `core/settings.py` describes each."""

import dataclasses
from dataclasses import dataclass

from steadylm.core.settings import Settings


@dataclass(frozen=True)
class KernelOptions:
    deterministic: bool = Settings.deterministic
    enable_fp8_matmul: bool = Settings.enable_fp8_matmul
    enable_split_k: bool = Settings.enable_split_k
    enable_split_kv_spans: bool = Settings.enable_split_kv_spans
    enable_mla_decompression: bool = Settings.enable_mla_decompression
    enable_attention_plan_reuse: bool = Settings.enable_attention_plan_reuse
    tile_table: str = Settings.tile_table

    @classmethod
    def of(cls, settings: Settings) -> "KernelOptions":
        return cls(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(cls)})
