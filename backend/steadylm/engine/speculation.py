"""From the settings to the scheduler's rules for drafting."""

from steadylm.core.settings import Settings
from steadylm.models.model import Model
from steadylm.models.predicting import PredictingModel
from steadylm.runner.estimates import weights_read
from steadylm.runner.sizing import drafting_concurrency
from steadylm.scheduling.drafting import Drafter, ModelDrafter, NGramDrafter, PredictionDrafter, Speculation

_NGRAM_COST = 0.2
"""Its drafts grow long, to where each token's arithmetic shows in the step's time."""
_PREDICTION_COST = 0.25
"""An estimate. The layer is cheap, but checking a token reads experts that the step would not have."""
_MODEL_OVERHEAD = 0.05
"""Beside the draft model's own pass. Its drafts stay short, and a step's first few tokens are nearly free."""
_HIGHEST_COST = 0.6
"""A sequence with no history still tries a draft at this cost, so that a model that was asked for gets its chance."""


def speculation_notice(settings: Settings, model: Model) -> str | None:
    if settings.speculative_decoding_type != "MTP" or isinstance(model, PredictingModel):
        return None
    return "Ignoring speculative_config.decoding_type MTP: this architecture has no prediction layer, so NGram is used"


def plan_speculation(settings: Settings, device_type: str, model: Model, draft: Model | None) -> Speculation | None:
    if settings.speculative_decoding_type is None:
        return None
    drafter: Drafter
    if isinstance(model, PredictingModel):
        drafter, cost = PredictionDrafter(), _PREDICTION_COST
    elif draft is None:
        drafter = NGramDrafter(settings.speculative_max_matching_ngram_size, settings.speculative_is_use_oldest)
        cost = _NGRAM_COST
    else:
        drafter = ModelDrafter(draft.context_length)
        cost = min(_MODEL_OVERHEAD + weights_read(draft) / weights_read(model), _HIGHEST_COST)
    parallel = settings.enable_parallel_verification
    if parallel is None:
        parallel = device_type != "cpu" or settings.kernels == "triton"
    concurrency = drafting_concurrency(settings, device_type)
    return Speculation(drafter, settings.speculative_max_draft_len, concurrency, cost, parallel)
