import asyncio
import shutil
from dataclasses import replace

import pytest

from steadylm.checkpoint.lora import snapshot_lora_adapters
from steadylm.config.settings import SETTINGS, Settings
from steadylm.gateway.upstream import TritonUpstream
from steadylm.replicas.config_hash import compute_fingerprint, config_hash
from tests.support.lora import write_lora_adapter


def test_the_settings_that_may_differ_between_replicas_are_declared():
    free = {name for name, setting in SETTINGS.items() if not setting.affects_answers}
    assert {"max_batch_size", "threads", "log_level", "speculative_decoding_type", "dp_size"} <= free
    assert not {"model", "dtype", "quantization", "tp_size", "deterministic", "max_seq_len"} & free


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_model_counts_by_every_byte_and_not_by_its_path(tiny_model, tmp_path, file):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    original = config_hash(Settings(model=str(tiny_model)))
    assert config_hash(Settings(model=str(copy))) == original
    data = bytearray((copy / file).read_bytes())
    data[len(data) // 2] ^= 1
    (copy / file).write_bytes(data)
    assert config_hash(Settings(model=str(copy))) != original


def test_settings_count_unless_they_change_no_answer(tiny_model):
    base = Settings(model=str(tiny_model))
    changes = [{}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}, {"quantization": "int8"}, {"chat_template": "x"}]
    changes += [{"quantization": "int4"}, {"tp_size": 2}, {"generation_config": "auto"}]
    assert len({config_hash(replace(base, **change)) for change in changes}) == len(changes)
    assert config_hash(replace(base, generation_config="vllm")) == config_hash(base)
    assert config_hash(replace(base, max_batch_size=3, threads=1, speculative_decoding_type="NGram")) == config_hash(
        base
    )


def test_the_fingerprint_is_the_same_each_time_and_one_other_bit_changes_it(tiny_server):
    class Rounding(TritonUpstream):
        async def generate(self, rows, origin, take):
            def round_otherwise(delta):
                delta.token_scores = delta.token_scores.replace(',"top"', '1,"top"', 1)
                take(delta)

            await super().generate(rows, origin, round_otherwise)

    async def fingerprint_by(kind):
        triton = kind(tiny_server.grpc)
        try:
            return await compute_fingerprint("", triton)
        finally:
            await triton.close()

    cold, warm, other = (asyncio.run(fingerprint_by(kind)) for kind in (TritonUpstream, TritonUpstream, Rounding))
    assert cold == warm != other


def test_adapters_count_by_name_and_weights(tiny_model, tmp_path):
    for folder, seed in (("first", 0), ("again", 0), ("other", 1)):
        write_lora_adapter(tmp_path / folder, tiny_model, seed)
    first, again, other, renamed = (
        config_hash(snapshot_lora_adapters(Settings(model=str(tiny_model), lora=f"{name}={tmp_path / folder}")))
        for name, folder in (("x", "first"), ("x", "again"), ("x", "other"), ("y", "first"))
    )
    assert first == again not in (other, renamed)
