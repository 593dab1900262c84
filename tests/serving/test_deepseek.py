"""The set-up of F1, on a model of its reporter's kind."""

import json

from steadylm.config.settings import Settings
from steadylm.kernels.interface import FP8
from steadylm.text.structured_output.grammar import build_grammar
from steadylm.text.structured_output.matcher import GrammarCompiler
from steadylm.text.tokenizer import ModelTokenizer
from tests.support.deepseek import write_deepseek
from tests.support.engines import EngineFactory, make_request, run_requests
from tests.support.quantized import write_quantized
from tests.support.reported_setups import SLOTS, Setup
from tests.support.server import running_server
from tests.support.triton import WITH_LOGPROBS, Stream, text_of, tokens_and_logprobs
from tests.support.waiting import is_idle, wait_until

SCHEMA = json.dumps(
    {"type": "array", "items": {"enum": ["north", "south", "east", "west"]}, "minItems": 4, "maxItems": 4}
)


def test_f1s_yaml_with_fp4_weights_fp8_kv_mtp_and_grammars_answers_as_without_mtp(tmp_path):
    model = write_quantized(write_deepseek(tmp_path / "floats", predictable=True), tmp_path, "modelopt-nvfp4").folder
    schemas = {first: SCHEMA if first % 2 else "" for first in range(5, 25)}
    compiler = GrammarCompiler(ModelTokenizer.load(Settings(model=str(model))).tokenizer_info())
    requests = [
        make_request(
            range(first, first + 70),
            max_tokens=60,
            stop_token_ids=(2,),
            grammar=schema and build_grammar(compiler, "json_schema", schema),
        )
        for first, schema in schemas.items()
    ]
    plain, _ = run_requests(EngineFactory(model).new(kv_dtype=FP8), *requests, compiler=compiler)
    expected = [([t for t, _ in each if t >= 0], [p.hex() for t, p in each if t >= 0]) for each in plain]

    def start(first):
        grammar = (
            {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": SCHEMA} if schemas[first] else {}
        )
        return Stream(
            server, input_ids=[*range(first, first + 70)], max_tokens=60, stream=True, **grammar, **WITH_LOGPROBS
        )

    def counts():
        wait_until(lambda: is_idle(server))
        return [server.metrics()[f"steadylm_draft_tokens{each}_total"] for each in ("", "_accepted")]

    with running_server(model, *Setup("--max_batch_size 16", SLOTS.yaml).arguments(tmp_path)) as server:
        assert tokens_and_logprobs(start(6)) == expected[1]
        drafted, accepted = counts()
        assert accepted > 0.6 * drafted > 10

        structured = list(start(5))
        assert tokens_and_logprobs(structured) == expected[0]
        assert len(json.loads(text_of(*structured))) == 4
        assert counts()[0] > drafted

        assert [tokens_and_logprobs(each) for each in list(map(start, schemas))] == expected
        assert "MTP" not in server.log()
