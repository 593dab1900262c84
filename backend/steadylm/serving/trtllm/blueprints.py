"""The tensors and steps of the models with TensorRT-LLM's names."""

from dataclasses import replace

from steadylm.serving.blueprint import Blueprint, Step, generating_ensemble, public
from steadylm.serving.contract import MODELS, REPLY, ModelSpec, TensorSpec
from steadylm.serving.trtllm.lacking import OF_BLS, OF_PREPROCESSING, OF_TENSORRT_LLM, specs

SPELLINGS = {
    "text_input": "QUERY",
    "max_tokens": "REQUEST_OUTPUT_LEN",
    "bad_words": "BAD_WORDS_DICT",
    "stop_words": "STOP_WORDS_DICT",
    "embedding_bias_words": "EMBEDDING_BIAS_WORDS",
    "embedding_bias_weights": "EMBEDDING_BIAS_WEIGHTS",
    "end_id": "END_ID",
    "pad_id": "PAD_ID",
}
"""What `preprocessing` calls the ensemble's inputs."""

APART = REPLY._replace(name="apart")
"""Its presence asks `detokenizer` for a response for each sample: TensorRT-LLM's clients read only the first of each.
An ensemble has no constants, so it is given the reply a second time."""

MORE_INPUTS = {"llm": specs(OF_TENSORRT_LLM + OF_BLS), "detokenizer": [APART]}
"""What steadylm's own models declare for these. `llm` refuses its share, but an ensemble's inputs must go to a step."""

_PREPROCESSING_INPUTS = [
    *(spec._replace(name=SPELLINGS[spec.name]) for spec in MODELS["ensemble"].inputs if spec.name in SPELLINGS),
    *specs(OF_PREPROCESSING),
]
_PREPROCESSING_OUTPUTS = [
    TensorSpec("INPUT_ID", "INT32", (-1,)),
    TensorSpec("REQUEST_INPUT_LEN", "INT32", (1,)),
    TensorSpec("DECODER_INPUT_ID", "INT32", (-1,)),
    TensorSpec("REQUEST_DECODER_INPUT_LEN", "INT32", (1,)),
    TensorSpec("BAD_WORDS_IDS", "INT32", (2, -1)),
    TensorSpec("STOP_WORDS_IDS", "INT32", (2, -1)),
    TensorSpec("EMBEDDING_BIAS", "FP32", (-1,)),
    TensorSpec("REQUEST_OUTPUT_LEN", "INT32", (-1,)),
    TensorSpec("OUT_END_ID", "INT32", (1,)),
    TensorSpec("OUT_PAD_ID", "INT32", (1,)),
    TensorSpec("OUT_PROMPT_TABLE_EXTRA_IDS", "UINT64", (-1,)),
]
_POSTPROCESSING = ModelSpec(
    [TensorSpec("TOKENS_BATCH", "INT32", (-1, -1)), TensorSpec("SEQUENCE_LENGTH", "INT32", (-1,))],
    [TensorSpec("OUTPUT", "STRING", (-1,))],
    decoupled=False,
)
_PREPROCESSING = ModelSpec(
    _PREPROCESSING_INPUTS + _POSTPROCESSING.inputs, _PREPROCESSING_OUTPUTS + _POSTPROCESSING.outputs, decoupled=False
)
_LLMS_OWN_INPUTS = ("prompt_source", "describe", "inspect", "cancel", "stalled_readers")
_TENSORRT_LLM = ModelSpec(
    [spec for spec in MODELS["llm"].inputs if spec.name not in _LLMS_OWN_INPUTS] + specs(OF_TENSORRT_LLM),
    [spec for spec in MODELS["llm"].outputs if spec in MODELS["detokenizer"].outputs],
    decoupled=True,
)
_BLS = MODELS["ensemble"]._replace(inputs=MODELS["ensemble"].inputs + specs(OF_BLS))


def _answering_apart(ensemble: Blueprint) -> Blueprint:
    *steps, last = ensemble.steps
    last = replace(last, input_map={**last.input_map, APART.name: last.input_map[REPLY.name]})
    return replace(ensemble, steps=[*steps, last])


BLUEPRINTS = {
    "preprocessing": Blueprint(_PREPROCESSING, module="steadylm.serving.trtllm.preprocessing"),
    # A step of `preprocessing`, which has the tokenizer already. A process of its own would cost 100 MB.
    "postprocessing": Blueprint(
        _POSTPROCESSING,
        [Step("preprocessing", public(_POSTPROCESSING.inputs), public(_POSTPROCESSING.outputs))],
        required=public(_POSTPROCESSING.inputs),
    ),
    # It needs no text, but it does need `detokenizer` to relay cancels and to raise errors in mid-stream.
    "tensorrt_llm": _answering_apart(generating_ensemble(_TENSORRT_LLM, tokenizes=False)),
    "tensorrt_llm_bls": _answering_apart(generating_ensemble(_BLS, tokenizes=True)),
}
