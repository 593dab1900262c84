"""The tensors of a pooling model, by its task. This module can be imported outside Triton."""

from steadylm.protocol.fields import input_fields
from steadylm.protocol.pooling_request import MAX_INPUTS, EmbedInputs, PoolingOptions, SchedulingOptions, ScoreInputs
from steadylm.protocol.request import ControlInputs
from steadylm.serving.model_config import BATCH, DESCRIPTION, ModelConfigSpec, ModelSignature, TensorSpec

EMBEDDING = TensorSpec("embedding", "FP32", (-1,))
SCORE = TensorSpec("score", "FP32", (-1,))
"""One for each of the row's documents."""
NUM_INPUT_TOKENS = TensorSpec("num_input_tokens", "INT32", (-1,))
"""For the row's text, or for each of its pairs. It counts the prompt and the special tokens, after truncation."""
SYSTEM_FINGERPRINT = TensorSpec("system_fingerprint", "STRING", (1,))


def _config(task_inputs: type, result: TensorSpec) -> ModelConfigSpec:
    sections = (task_inputs, PoolingOptions, SchedulingOptions, ControlInputs)
    fields = (each for section in sections for each in input_fields(section).values())
    inputs = [TensorSpec(each.name, each.dtype, each.shape.value) for each in fields]
    # Not decoupled, so that it answers /infer, and leaves an ensemble that it is a step of free to answer /infer too.
    outputs = [result, NUM_INPUT_TOKENS, SYSTEM_FINGERPRINT, DESCRIPTION, BATCH]
    signature = ModelSignature([*inputs, BATCH], outputs, decoupled=False)
    return ModelConfigSpec(signature, module="steadylm.serving.pooling", max_batch_size=MAX_INPUTS)


POOLING_CONFIGS: dict[str, ModelConfigSpec] = {
    "embed": _config(EmbedInputs, EMBEDDING),
    "score": _config(ScoreInputs, SCORE),
}
