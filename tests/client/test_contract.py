"""The client imports nothing from the server, so these tests hold the two together."""

import subprocess
import sys

from steadylm.protocol import pooling_request, request
from steadylm.protocol.errors import Status as ServerStatus
from steadylm.protocol.fields import Shape, input_fields
from steadylm_client import Status
from steadylm_client._tensors import FIELDS, POOLING_FIELDS

DEPTHS = {Shape.SCALAR: 0, Shape.LIST: 1, Shape.WORDS: 2}
GATEWAYS = (  # these ask for outputs that the client does not read
    "cancel",
    "describe",
    "inspect",
    "refused",
    "kept_special_tokens",
    "num_top_tokens",
    "prompt_text_tokens",
    "resumed_ids",
    "resumed_lengths",
    "return_kv_cache_reuse_stats",
    "return_perf_metrics",
    "return_prompt_scores",
    "return_stop_reason",
    "return_token_ids",
    "return_token_scores",
    "stalled_readers",
    "stream_gap_s",
    "update",
)


def test_field_table_equals_the_servers():
    sections = (
        request.PromptInputs,
        request.SamplingParams,
        request.GenerationOptions,
        request.ResponseOptions,
        request.ControlInputs,
    )
    served = {name: (f.dtype, DEPTHS[f.shape]) for section in sections for name, f in input_fields(section).items()}
    del served["acknowledge"]  # for models that call the ensemble
    for name in GATEWAYS:
        del served[name]
    assert served == FIELDS


def test_pooling_field_table_equals_the_servers():
    sections = (
        pooling_request.EmbedInputs,
        pooling_request.ScoreInputs,
        pooling_request.PoolingOptions,
        pooling_request.SchedulingOptions,
    )
    served = {name: (f.dtype, DEPTHS[f.shape]) for section in sections for name, f in input_fields(section).items()}
    assert served | {"stop": ("BOOL", 0)} == POOLING_FIELDS


def test_every_status_of_the_server_has_a_name():
    assert set(ServerStatus) <= set(Status)


def test_importing_loads_no_server_code_and_no_transport():
    code = "import sys, steadylm_client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"steadylm", "torch", "grpc", "aiohttp", "gevent"} & set(loaded)
