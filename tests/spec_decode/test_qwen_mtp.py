"""Drafts from the multi-token prediction layer of Qwen3.5 and Qwen3-Next, whose other layers have recurrent state."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.engine.builder import EngineBuilder
from steadylm.system.errors import SetupError
from tests.spec_decode.test_mtp import MTP, assert_proposals_match_reference, drafting, watch_drafts
from tests.support.architectures import write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_requests
from tests.support.hybrids import QWEN3_5, QWEN3_NEXT
from tests.support.image_files import png
from tests.support.lora import load_base_model
from tests.support.server import running_server
from tests.support.triton import WITH_LOGPROBS, Stream, tokens_and_logprobs
from tests.support.vision import VISION_MODELS, VisionEngineFactory, write_vision_checkpoint
from tests.support.waiting import wait_until

OWN_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}


def add_mtp_layer(folder, donor):
    """Stores the one attention layer of the model in `donor` as the MTP layer, under the published names."""
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    width = Checkpoint.open(folder).size("hidden_size")
    own = {f"{name}.weight": torch.randn(width, generator=generator) / 10 for name in OWN_NORMS}
    own["fc.weight"] = torch.randn(width, 2 * width, generator=generator) / 10
    for name, tensor in load_file(donor / "model.safetensors").items():
        if "layers.0." in name:
            own[name[name.index("layers.0.") :]] = tensor
    save_file(tensors | {f"mtp.{name}": each for name, each in own.items()}, folder / "model.safetensors")
    return own


def reference_logits(folder, donor, own):
    """Returns a function that gives the MTP logits after some tokens, of which the last `drafted` are drafts.

    It uses transformers' decoder layer and none of steadylm's code. Each norm's weight is stored minus 1.
    """
    model, layer = load_base_model(folder), load_base_model(donor).model
    layer.norm.weight.data = own["norm.weight"]

    def normalized(x, name):
        return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * (1 + own[f"pre_fc_norm_{name}.weight"])

    @cache
    @torch.no_grad()
    def states(tokens, drafted):
        if drafted < 0:
            return model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        earlier, embedded = states(tokens[:-1], drafted - 1), model.model.embed_tokens(torch.tensor(tokens[1:]))
        pairs = torch.cat([normalized(embedded, "embedding"), normalized(earlier, "hidden")], dim=1)
        out = layer(inputs_embeds=functional.linear(pairs, own["fc.weight"])[None], use_cache=False)
        return torch.cat([earlier, out.last_hidden_state[0, -1:]])

    return lambda tokens, drafted: model.lm_head(states(tokens, drafted)[-1]).detach()


@pytest.fixture(scope="module", params=[QWEN3_5, QWEN3_NEXT], ids=["qwen3.5", "qwen3-next"])
def checkpoint(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), **request.param)
    donor = write_checkpoint(tmp_path_factory.mktemp("donor"), **request.param | ONE_LAYER)
    return folder, reference_logits(folder, donor, add_mtp_layer(folder, donor))


@pytest.mark.parametrize("parallel", [False, True], ids=["in turn", "in parallel"])
def test_drafts_equal_a_plain_layers_and_change_no_answer(checkpoint, parallel):
    """At this temperature a draw is mostly decided by its random number, which the draft shares."""
    folder, expected_logits = checkpoint

    def requests():
        return [make_request(range(5, end), max_tokens=10, temperature=200.0) for end in (6, 25)]

    plain, _ = run_requests(EngineFactory(folder).new(), *requests())
    engine = EngineFactory(folder, load_mtp=True, max_rewind=3).new(
        token_budget=9, blocks=400, block_size=4, overlap=True, graphs=(2,), speculation=drafting(parallel=parallel)
    )
    proposals = watch_drafts(engine)
    (cold, _), (warm, stats) = run_requests(engine, *requests()), run_requests(engine, *requests())
    assert cold == warm == plain
    assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens
    assert stats.total_reused_blocks
    assert_proposals_match_reference(proposals, expected_logits)


def test_a_second_turn_resumes_from_a_snapshot_that_was_taken_while_drafting(checkpoint):
    folder, expected_logits = checkpoint
    engine = EngineFactory(folder, load_mtp=True, max_rewind=3).new(block_size=4, speculation=drafting())
    (answer,), _ = run_requests(engine, make_request(range(5, 10), max_tokens=30, temperature=200.0))
    second_turn = [*range(5, 10), *(token for token, _ in answer), 7, 8]
    proposals = watch_drafts(engine)
    outputs, stats = run_requests(engine, make_request(second_turn, max_tokens=4))
    assert stats.total_reused_blocks >= 5
    assert outputs == run_requests(EngineFactory(folder).new(), make_request(second_turn, max_tokens=4))[0]
    assert_proposals_match_reference(proposals, expected_logits)


def test_drafts_change_no_answer_about_an_image(tmp_path):
    folder = write_vision_checkpoint(tmp_path / "model", **VISION_MODELS["qwen3.5"])
    add_mtp_layer(folder, write_checkpoint(tmp_path / "donor", **QWEN3_5 | ONE_LAYER))
    plain, with_mtp = VisionEngineFactory(folder), VisionEngineFactory(folder, load_mtp=True, max_rewind=3)
    parts, sampling = ([5, 6], png(40, 30), [7, 8]), {"max_tokens": 12, "temperature": 200.0}
    engine = with_mtp.new(token_budget=9, speculation=drafting())
    outputs, stats = run_requests(engine, with_mtp.request(*parts, **sampling))
    assert outputs == run_requests(plain.new(), plain.request(*parts, **sampling))[0]
    assert 0 < stats.total_accepted_tokens < stats.total_draft_tokens


@pytest.mark.long
def test_a_server_with_mtp_answers_as_an_engine_without(tmp_path):
    folder = write_checkpoint(tmp_path / "model", **QWEN3_5)
    add_mtp_layer(folder, write_checkpoint(tmp_path / "donor", **QWEN3_5 | ONE_LAYER))
    (plain,), _ = run_requests(EngineFactory(folder).new(), make_request(range(5, 60), stop_token_ids=(2,)))
    with running_server(folder, "--speculative_decoding_type", "MTP") as server:
        for _ in ("cold", "from the prefix cache"):
            stream = Stream(server, input_ids=[*range(5, 60)], max_tokens=12, stream=True, **WITH_LOGPROBS)
            assert tokens_and_logprobs(stream) == ([token for token, _ in plain], [each.hex() for _, each in plain])
        wait_until(lambda: server.metrics()["steadylm_draft_tokens_total"] > 0)


def test_a_checkpoint_without_the_layer_is_refused_by_name(tmp_path):
    with pytest.raises(SetupError, match=r"^speculative_config.decoding_type MTP .* mtp\.fc\.weight"):
        EngineBuilder.load(Checkpoint.open(write_checkpoint(tmp_path, **QWEN3_5)), MTP)
