"""Replicas that have only their fingerprint in common take over each other's streams."""

import asyncio
import json
import os
import shutil
from dataclasses import replace

import pytest

from steadylm.config.settings import Settings
from steadylm.gateway.triton_client import ANONYMOUS
from steadylm.gateway.upstream import TritonUpstream
from steadylm.protocol.response import ServerInfo
from steadylm.replicas.failover_key import failover_key
from steadylm.replicas.pool import ReplicaPool
from steadylm.replicas.worker import ReplicaWorker
from tests.support.fake_replicas import FakeReplicas
from tests.support.server import running_server

CLOCK_TEMPLATE = "{{ strftime_now('%F %T.%f %s') }}{% for message in messages %}{{ message.content }}{% endfor %}"
CHAT = {
    "messages": json.dumps([{"role": "user", "content": "The quick brown fox, the quick brown fox, the quick"}]),
    "chat_template": CLOCK_TEMPLATE,
    "stream": True,
    "temperature": 1.0,
    "max_tokens": 40,
    "ignore_eos": True,
    "return_token_scores": True,
}


def test_a_stream_does_not_move_to_a_release_that_might_tokenize_its_prompt_differently(monkeypatch):
    info = ServerInfo("model", 1024, 1, "hermes", False, system_fingerprint="fp_a", adapter_digests={"sql": "1"})
    key = failover_key(info, Settings())
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99.0")
    assert failover_key(info, Settings()) != key


def test_the_failover_key_has_all_that_keeps_an_answer_whole():
    info = ServerInfo("model", 1024, 1, "hermes", False, system_fingerprint="fp_a", adapter_digests={"sql": "1"})
    key = failover_key(info, Settings())
    larger = replace(info, max_sequences=99, max_queued_requests=9, weights_version="7")
    assert failover_key(larger, Settings(threads=1, tp_size=3, kv_cache_tokens_per_block=7, max_seq_len=1024)) == key
    changes = [{"system_fingerprint": "fp_b"}, {"max_seq_len": 512}, {"model_name": "other"}, {"session_version": 9}]
    changes += [{"adapter_digests": {"sql": "2"}}, {"adapter_digests": {}}]
    others = [failover_key(replace(info, **change), Settings()) for change in changes]
    others += [failover_key(info, Settings(**change)) for change in ({"max_prompt_bytes": 9}, {"enable_images": False})]
    assert key not in others


async def check_takeovers(*servers):
    """A chat without a seed, whose prompt has the time, goes from the first server to the second, and back."""
    tritons, replicas = [TritonUpstream(server.grpc) for server in servers], FakeReplicas(servers[0])
    try:
        infos = [
            ServerInfo.from_json((await each.ask("llm", {"describe": True}))["description"][0]) for each in tritons
        ]
        keys = [failover_key(info, Settings()) for info in infos]
        assert (infos[0].fingerprint_parts, keys[0]) == (infos[1].fingerprint_parts, keys[1])
        replicas.workers = []
        replicas.reset()
        replicas.workers = [ReplicaWorker(str(index), keys[index], tritons[index], 3600) for index in (0, 1)]
        replicas.cuts += [1, 1]
        moved, undisturbed = [], []
        await ReplicaPool(replicas).generate([CHAT], ANONYMOUS, moved.append)
        assert [name for name, _ in replicas.accepted][:2] == ["0", "1"]
        await tritons[0].generate(replicas.accepted[0][1].prompts, ANONYMOUS, undisturbed.append)
    finally:
        for triton in tritons:
            await triton.close()

    def whole(deltas):
        scores = [score for delta in deltas for score in json.loads(delta.token_scores or "[]")]
        return "".join(delta.text for delta in deltas), scores, {delta.system_fingerprint for delta in deltas} - {""}

    assert whole(moved) == whole(undisturbed)
    assert (len(whole(moved)[1]), whole(moved)[2]) == (40, {infos[0].system_fingerprint})


def test_the_seed_and_the_templates_time_outlast_a_replica(tiny_server):
    asyncio.run(check_takeovers(tiny_server, tiny_server))


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_replica_with_another_cpu_ranks_and_time_zone_takes_over(tiny_server, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "elsewhere")
    (folder / "README.md").write_text("A stray file")
    flags = [f"--served_model_name={tiny_model.name}", "--max_seq_len=1024", "--kv_cache_max_tokens=2048"]
    flags += ["--tp_size=2", "--threads=2", "--speculative_decoding_type=NGram", "--stream_interval=1"]
    environment = {"TZ": "UTC-13"}
    if os.uname().machine == "x86_64":
        environment |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    with running_server(folder, *flags, environment=environment) as other:
        asyncio.run(check_takeovers(tiny_server, other))
        asyncio.run(check_takeovers(other, tiny_server))
