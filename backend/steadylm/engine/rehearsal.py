"""Made-up steps that reach every kernel, and need as much memory as any step can."""

from dataclasses import replace

import numpy as np

from steadylm.core.request import MAX_TOP_TOKENS, Sampling, SequenceRequest
from steadylm.engine.engine import Engine
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.drafting import ModelDrafter, Speculation
from steadylm.scheduling.plan import Admission, Draft, PlanBuilder, StepPlan


def rehearse(
    engine: Engine, vocab_size: int, adapter: str = "", long_contexts: bool = True, attention_dp_size: int = 1
) -> None:
    """The scheduler is passed by. No row is given a block, so all use the first, and the pool may be tiny.

    The engine can serve afterwards, as it assumes nothing of a free row or block. Without `long_contexts` the steps
    still reach every kernel, in much less time, but may need less memory than some real ones.
    """
    capacity = engine.scheduler.capacity
    if not long_contexts:
        capacity = replace(capacity, max_seq_len=min(capacity.max_seq_len, capacity.max_num_tokens + 1))
    sampling = Sampling(
        seed=0,
        temperature=1,
        top_k=2,
        top_p=0.5,
        repetition_penalty=1.1,
        return_token_scores=True,
        return_prompt_scores=True,
        num_top_tokens=min(MAX_TOP_TOKENS, vocab_size),
    )
    most_rows = min(capacity.max_batch_size, capacity.max_num_tokens)
    sizes = {min(2**power, capacity.max_num_tokens) for power in range(capacity.max_num_tokens.bit_length() + 1)}
    plans = []
    for tokens in sorted(sizes, reverse=True):  # kernels vary by size
        if (rows := min(tokens, most_rows)) > 1:
            plans.append(_step(capacity, sampling, tokens, range(rows)))
        # Under attention data parallelism only a row's own rank attends to it, so each rank gets the one long prompt.
        plans += [_step(capacity, sampling, tokens, range(rank, rank + 1)) for rank in range(attention_dp_size)]
    if speculation := engine.scheduler.speculation:
        plans += [_drafting_step(capacity, speculation, sampling, tokens) for tokens in sorted(sizes, reverse=True)]
    for plan in [_adapted(plan, adapter) for plan in plans] if adapter else plans:
        engine.runner.sample(plan, engine.runner.forward(plan))()


def _adapted(plan: StepPlan, adapter: str) -> StepPlan:
    admissions = (
        each._replace(request=replace(each.request, adapter=adapter), adapter_slot=0) for each in plan.admissions
    )
    return replace(plan, admissions=tuple(admissions))


def _step(capacity: Capacity, sampling: Sampling, tokens: int, rows: range) -> StepPlan:
    """The rows share the tokens, and those of the last are at the very end of the longest prompt."""
    plan, longest = PlanBuilder(), capacity.max_seq_len - 1
    share, rest = divmod(tokens, len(rows))
    for row in rows:
        count = min(share + (rest if row == rows[-1] else 0), longest)
        length = longest if row == rows[-1] else count
        request = SequenceRequest(row, row, 0, (0,) * length, sampling)
        plan.admissions.append(Admission(row, request, np.zeros(length, np.int32), length - count, None))
        plan.entries.append((row, row, length - count, count, True))
    return plan.build()


def _drafting_step(capacity: Capacity, speculation: Speculation, sampling: Sampling, tokens: int) -> StepPlan:
    """As many drafts as there can be, all at their longest. A draft model first reads about `tokens`."""
    plan, model = PlanBuilder(), speculation.drafter if isinstance(speculation.drafter, ModelDrafter) else None
    plan.verifies_in_parallel = speculation.parallel_verification
    longest = min(capacity.max_seq_len - 1, model.context_length if model else capacity.max_seq_len)
    size = min(speculation.max_draft_len, tokens - 1, longest - 1)
    rows = min(speculation.max_concurrency, capacity.max_batch_size, tokens // (1 + size))
    length = min(tokens // rows, longest - size)
    for row in range(rows):
        request = SequenceRequest(row, row, 0, (0,) * length, sampling)
        plan.admissions.append(Admission(row, request, np.zeros(length, np.int32), length - 1, None))
        plan.entries.append((row, row, length - 1, 1, True))
        plan.drafts[row] = Draft(size, unread=range(length)) if model else Draft(size, (0,) * size)
    return plan.build()
