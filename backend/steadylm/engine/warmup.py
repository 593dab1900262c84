"""Dummy steps that run every kernel, and that need as much memory as any real step can."""

from dataclasses import replace

import numpy as np

from steadylm.engine.engine import Engine
from steadylm.protocol.pooling import PoolingParams
from steadylm.protocol.request import MAX_TOP_LOGPROBS, SamplingParams, SequenceRequest
from steadylm.runner.sampler import LOGPROBS_CHUNK_SIZE
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import Admission, SchedulerOutput, SchedulerOutputBuilder
from steadylm.scheduler.speculation import SpecDecodeConfig


def warm_up(
    engine: Engine, vocab_size: int, lora_name: str = "", long_contexts: bool = True, attention_dp_size: int = 1
) -> None:
    """Runs the steps directly on the runner. No slot is given a block, so all use block 0, and the pool may be tiny.

    The engine can serve afterwards, because it assumes nothing about a free slot or block. Without `long_contexts`, the
    steps still run every kernel, in much less time, but may need less memory than some real steps.
    """
    capacity = engine.scheduler.capacity
    if not long_contexts:
        capacity = replace(capacity, max_seq_len=min(capacity.max_seq_len, capacity.max_num_tokens + 1))
    sampling = SamplingParams(
        seed=0,
        temperature=1,
        top_k=2,
        top_p=0.5,
        repetition_penalty=1.1,
        return_token_scores=True,
        return_prompt_scores=True,
        num_top_tokens=min(MAX_TOP_LOGPROBS, vocab_size),
    )
    max_batch_size = min(capacity.max_batch_size, capacity.max_num_tokens)
    sizes = {min(2**power, capacity.max_num_tokens) for power in range(capacity.max_num_tokens.bit_length() + 1)}
    plans = []
    for tokens in sorted(sizes, reverse=True):  # kernels vary by size
        if (batch_size := min(tokens, max_batch_size)) > 1:
            plans.append(_step(capacity, sampling, tokens, range(batch_size)))
        # Under data-parallel attention only a slot's own rank attends to it, so each rank gets a long prompt.
        plans += [_step(capacity, sampling, tokens, range(rank, rank + 1)) for rank in range(attention_dp_size)]
    plans.append(_replay_step(capacity, sampling))
    if speculation := engine.scheduler.speculation:
        plans += [_drafting_step(capacity, speculation, sampling, tokens) for tokens in sorted(sizes, reverse=True)]
    for plan in [_with_lora(plan, lora_name) for plan in plans] if lora_name else plans:
        engine.runner.sample(plan, engine.runner.forward(plan))()


def warm_up_pooling(engine: Engine, every_size: bool) -> None:
    """Does the same for a pooling model, with whole sequences. Without `every_size`, it runs only tiny steps."""
    capacity = engine.scheduler.capacity
    most = capacity.max_num_tokens if every_size else min(capacity.max_num_tokens, 2)
    for tokens in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}, reverse=True):
        fewest = min(-(-tokens // capacity.max_seq_len), capacity.max_batch_size)
        for batch_size in {fewest, min(tokens, capacity.max_batch_size)}:
            builder, count = SchedulerOutputBuilder(), min(tokens // batch_size, capacity.max_seq_len)
            for slot in range(batch_size):
                request = SequenceRequest(slot, slot, 0, (0,) * count, SamplingParams(), pooling=PoolingParams())
                builder.admissions.append(Admission(slot, request, np.zeros(count, np.int32), 0, None))
                builder.entries.append((slot, slot, 0, count, True))
            plan = builder.build()
            engine.runner.sample(plan, engine.runner.forward(plan))()


def _with_lora(plan: SchedulerOutput, lora_name: str) -> SchedulerOutput:
    admissions = (
        each._replace(request=replace(each.request, lora_name=lora_name), lora_slot=0) for each in plan.admissions
    )
    return replace(plan, admissions=tuple(admissions))


def _step(capacity: Capacity, sampling: SamplingParams, tokens: int, batch_slots: range) -> SchedulerOutput:
    """Divides `tokens` among the slots. The last slot's tokens are at the very end of the longest possible prompt."""
    plan, longest = SchedulerOutputBuilder(), capacity.max_seq_len - 1
    share, rest = divmod(tokens, len(batch_slots))
    for batch_slot in batch_slots:
        count = min(share + (rest if batch_slot == batch_slots[-1] else 0), longest)
        length = longest if batch_slot == batch_slots[-1] else count
        request = SequenceRequest(batch_slot, batch_slot, 0, (0,) * length, sampling)
        plan.admissions.append(Admission(batch_slot, request, np.zeros(length, np.int32), length - count, None))
        plan.entries.append((batch_slot, batch_slot, length - count, count, True))
    return plan.build()


def _replay_step(capacity: Capacity, sampling: SamplingParams) -> SchedulerOutput:
    """A replay samples a whole chunk of positions at once, however few batch slots there are."""
    plan, length = SchedulerOutputBuilder(), min(LOGPROBS_CHUNK_SIZE + 1, capacity.max_seq_len - 1)
    request, count = SequenceRequest(0, 0, 0, (0,), sampling), min(length, capacity.max_num_tokens)
    plan.admissions.append(Admission(0, request, np.zeros(length, np.int32), 0, None, num_claimed=length - 1))
    plan.entries.append((0, 0, 0, count, count == length))
    return plan.build()


def _drafting_step(
    capacity: Capacity, speculation: SpecDecodeConfig, sampling: SamplingParams, tokens: int
) -> SchedulerOutput:
    """Plans as many drafts as there can be, all of the greatest length. A draft model first prefills about `tokens`."""
    plan = SchedulerOutputBuilder(verifies_in_parallel=speculation.parallel_verification)
    longest = speculation.planner.max_length(capacity.max_seq_len - 1)
    size = min(speculation.max_draft_len, tokens - 1, longest - 1)
    batch_size = min(speculation.max_concurrency, capacity.max_batch_size, tokens // (1 + size))
    length = min(tokens // batch_size, longest - size)
    for batch_slot in range(batch_size):
        request = SequenceRequest(batch_slot, batch_slot, 0, (0,) * length, sampling)
        plan.admissions.append(Admission(batch_slot, request, np.zeros(length, np.int32), length - 1, None))
        plan.entries.append((batch_slot, batch_slot, length - 1, 1, True))
        plan.drafts[batch_slot] = speculation.planner.warmup_draft(size, length)
    return plan.build()
