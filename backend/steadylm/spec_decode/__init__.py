"""Speculative decoding methods: n-gram lookup, a draft model, and multi-token prediction (MTP).

Each is a `Proposer` (runner/proposer.py) with a `DraftPlanner` (scheduler/speculation.py). To add a method, implement
both and select it in `create_proposer`.
"""

from steadylm.config.settings import Settings
from steadylm.kernels.platform import Platform
from steadylm.models.interface import Model
from steadylm.models.mtp import MTPModel
from steadylm.runner.memory_plan import drafting_concurrency
from steadylm.runner.proposer import Proposer
from steadylm.scheduler.kv_cache.spec import RecurrentStateSpec
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from steadylm.spec_decode.draft_model import DraftModelProposer
from steadylm.spec_decode.mtp import MTPProposer

_NGRAM_TOKEN_COST = 0.2
"""N-gram drafts cost nothing to make, but they grow so long that each token's arithmetic shows in the step time."""


def create_proposer(settings: Settings, model: Model, draft_model: Model | None) -> Proposer | None:
    if settings.speculative_decoding_type is None:
        return None
    for spec in (*model.kv_cache_specs, *(draft_model.kv_cache_specs if draft_model else ())):
        if isinstance(spec, RecurrentStateSpec) and spec.max_rewind < max_rewind(settings):
            raise ValueError(f"Drafts need a model that was loaded with max_rewind={max_rewind(settings)}.")
    if isinstance(model, MTPModel):
        return MTPProposer(model)
    if draft_model:
        return DraftModelProposer(draft_model, model)
    planner = NGramPlanner(settings.speculative_max_matching_ngram_size, settings.speculative_is_use_oldest)
    return Proposer(planner, _NGRAM_TOKEN_COST)


def max_rewind(settings: Settings) -> int:
    """The most tokens by which a rejected draft can set a sequence back. Recurrent layers must be built for it."""
    return settings.speculative_max_draft_len if settings.speculative_decoding_type else 0


def spec_decode_config(settings: Settings, platform: Platform, proposer: Proposer) -> SpecDecodeConfig:
    parallel = settings.enable_parallel_verification
    if parallel is None:
        parallel = platform.is_gpu or settings.kernels == "triton"
    max_draft_len, concurrency = settings.speculative_max_draft_len, drafting_concurrency(settings, platform)
    return SpecDecodeConfig(proposer.planner, max_draft_len, concurrency, proposer.token_cost, parallel)


def mtp_fallback_notice(settings: Settings, model: Model) -> str | None:
    if settings.speculative_decoding_type != "MTP" or isinstance(model, MTPModel):
        return None
    return "Ignoring speculative_config.decoding_type MTP: this architecture has no prediction layer, so NGram is used"
