"""Small tokenizers that are laid out as Gemma's, Mistral's and Qwen's are, with templates in their manner."""

import base64
import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from steadylm.config.settings import Settings
from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.system.errors import SetupError
from steadylm.text.structured_output.grammar import build_grammar
from steadylm.text.structured_output.matcher import GrammarCompiler
from steadylm.text.tokenizer import ModelTokenizer, PromptEncoder, load_tokenizer
from tests.support.models import CORPUS, sentencepiece_tokenizer
from tests.text.test_detokenizer import stream

TEXT = "def f():\n\n    return  '<b>é你🙂</b>'   # done"


def turns(opening, closing):
    return "{% for m in messages %}" + opening + "{{ m.content }}" + closing + "{% endfor %}"


def write_gemma(folder):
    """Runs of spaces and HTML tags are added tokens, and no config says what ends a turn."""
    added = ("\n\n", "▁▁", "▁▁▁▁", "<b>", "</b>")
    layout = json.loads(sentencepiece_tokenizer().backend_tokenizer.to_str()) | {"added_tokens": []}
    for token in added:
        layout["model"]["vocab"].setdefault(token, len(layout["model"]["vocab"]))
    backend = Tokenizer.from_str(json.dumps(layout))
    backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_tokens([AddedToken(token, normalized=False) for token in added])
    backend.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    template = "{{ bos_token }}" + turns("<start_of_turn>{{ m.role }}\n", "<end_of_turn>\n")
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **specials).save_pretrained(folder)


def write_tekken(folder):
    """Control tokens come first, and tekken.json is all that there is."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"  ", b"    ", b"re", b"tu", b"rn", "你".encode()[:2]]
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    config = {"pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+", "default_num_special_tokens": 10, "version": "v7"}
    tekken = {
        "config": config | {"default_vocab_size": len(pieces) + 10},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": each, "is_control": True} for rank, each in enumerate(controls)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    closing = "{{ '[/INST]' if m.role == 'user' else eos_token }}"
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}" + turns("{{ '[INST]' * (m.role == 'user') }}", closing)
    )


def write_qwen(folder):
    """Writes a byte-level tokenizer that has no BOS token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor, alphabet = processors.ByteLevel(trim_offsets=False), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    template = turns("<|im_start|>{{ m.role }}\n", "<|im_end|>\n")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token="<|endoftext|>")
    wrapped.save_pretrained(folder)


WRITERS = {"gemma": write_gemma, "tekken": write_tekken, "qwen": write_qwen}


def load(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 512} | config))
    return ModelTokenizer.load(Settings(model=str(folder)))


@pytest.fixture(scope="module")
def languages(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in WRITERS}
    return {name: WRITERS[name](folder) or load(folder) for name, folder in folders.items()}


@pytest.fixture(params=WRITERS)
def model_tokenizer(request, languages):
    return languages[request.param]


def chat_ids(model_tokenizer, content):
    return (
        PromptEncoder(model_tokenizer)
        .encode(PromptInputs(messages=json.dumps([{"role": "user", "content": content}])))
        .input_ids
    )


def test_every_token_reads_as_the_tokenizer_decodes_it(model_tokenizer):
    tokenizer = model_tokenizer.hf_tokenizer
    texts = [model_tokenizer.vocabulary.decode([token], skip_special_tokens=False) for token in range(len(tokenizer))]
    assert texts == [tokenizer.decode([token]) for token in range(len(tokenizer))]


def test_text_streams_whole_and_ends_before_a_stop_string(model_tokenizer):
    token_ids = model_tokenizer.hf_tokenizer.encode(TEXT)
    assert "".join(stream(model_tokenizer.vocabulary, token_ids)[0]) == TEXT
    assert "".join(stream(model_tokenizer.vocabulary, token_ids, ["🙂</"])[0]) == TEXT.partition("🙂")[0]


def test_a_chat_equals_transformers_and_its_text_cannot_spell_a_control_token(model_tokenizer):
    plain, special = chat_ids(model_tokenizer, TEXT), model_tokenizer.vocabulary.special_tokens
    assert (
        list(plain)
        == model_tokenizer.hf_tokenizer.apply_chat_template([{"role": "user", "content": TEXT}])["input_ids"]
    )
    spelt = chat_ids(model_tokenizer, "".join(special))
    assert "".join(special) in model_tokenizer.hf_tokenizer.decode(spelt, skip_special_tokens=True)
    assert [each for each in spelt if each in special.values()] == [each for each in plain if each in special.values()]


def test_a_grammar_allows_its_own_text_in_the_usual_tokens(model_tokenizer):
    compiler = GrammarCompiler(model_tokenizer.tokenizer_info())
    matcher = compiler.create_matcher(build_grammar(compiler, "regex", r"def f\(\):\s+return +'[^']+' +# \w{4}"))
    for token in model_tokenizer.hf_tokenizer.encode(TEXT, add_special_tokens=False):
        assert matcher.allowed_tokens()[0][token], model_tokenizer.vocabulary.token_bytes(token)
        matcher.consume([token])
    assert matcher.allowed_tokens()[1]


@pytest.mark.parametrize(
    ("name", "ends"),
    [("gemma", {"</s>", "<end_of_turn>"}), ("tekken", {"</s>"}), ("qwen", {"<|endoftext|>", "<|im_end|>"})],
)
def test_what_closes_the_templates_answers_is_an_end_token(languages, name, ends):
    assert set(languages[name].hf_tokenizer.convert_ids_to_tokens(list(languages[name].eos_token_ids))) == ends


def test_an_end_token_in_any_one_config_counts(tmp_path):
    write_tekken(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7]}')
    assert load(tmp_path, eos_token_id=8, text_config={"eos_token_id": [9]}).eos_token_ids == {2, 7, 8, 9}


def test_a_prompt_for_tekken_begins_with_its_first_token(languages):
    assert PromptEncoder(languages["tekken"]).encode(PromptInputs(text_input="re")).input_ids == (1, 10 + 258)


def test_an_image_is_refused_by_name(languages):
    with pytest.raises(RequestError, match=r"messages\[0\].content has a part of the type 'image_url'"):
        chat_ids(languages["gemma"], [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {}}])


@pytest.mark.parametrize("write", [write_qwen, write_tekken])
def test_a_lone_chat_template_json_is_read(tmp_path, write):
    write(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "from json"}')
    assert "for m in messages" in load_tokenizer(tmp_path).chat_template
    (tmp_path / "chat_template.jinja").unlink()
    assert load_tokenizer(tmp_path).chat_template == "from json"
    (tmp_path / "chat_template.json").write_text('{"chat_template": 5}')
    with pytest.raises(SetupError, match=r"chat_template\.json must be text"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("write", [write_qwen, write_tekken])
@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_template_for_tools_is_read_beside_the_default_one(tmp_path, write, file):
    write(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    path = tmp_path / file
    others = json.loads(path.read_text()) if path.exists() else {}
    path.write_text("plain" if file.endswith("jinja") else json.dumps(others | {"chat_template": "plain"}))
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("for tools")
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])) == ("plain", "for tools")


def test_a_template_that_shows_only_parts_still_gives_its_end_token(tmp_path):
    write_qwen(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|im_end|>{% endfor %}"
    )
    loaded = load(tmp_path)
    assert loaded.vocabulary.special_tokens["<|im_end|>"] in loaded.eos_token_ids


@pytest.mark.parametrize(("fourth_token", "words"), [("[INST]", ["camel", "Case"]), ("other", ["camelCase"])])
def test_only_mistrals_own_vocabulary_gets_mistrals_regex(tmp_path, fourth_token, words):
    tokens = ["<unk>", "<s>", "</s>", fourth_token, *map(str, range(100_000))]  # transformers checks only large ones
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    split = pre_tokenizers.Split(" ", "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral3", "transformers_version": "4.50.0"}')
    pre_tokenizer = load_tokenizer(tmp_path).backend_tokenizer.pre_tokenizer
    assert [word for word, _ in pre_tokenizer.pre_tokenize_str("camelCase")] == words


def load_with_template(folder, template, special=()):
    write_qwen(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return load(folder)


def tool_turns(after_call="", before_result="", after_answer="<|im_end|>"):
    return (
        "{% for m in messages %}{% if m.thinking %}{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}"
        + after_call
        + "{% elif m.role == 'tool' %}"
        + before_result
        + "{{ m.content }}{% else %}{{ m.content }}"
        + after_answer
        + "{% endif %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (tool_turns("<|call|>", after_answer="<|return|>"), {"<|call|>", "<|return|>"}),
        (tool_turns("<|call|>", after_answer="<|end|>"), {"<|call|>"}),
        (tool_turns("</tool_call>", "<|observation|>"), {"<|observation|>", "<|im_end|>"}),
        (tool_turns("</tool_call>", "<|tool_response>"), {"<|tool_response>", "<|im_end|>"}),
        (turns("", "<|end|>"), {"<|end|>"}),
    ],
    ids=["harmony", "answer ends as reasoning does", "glm", "gemma4", "phi"],
)
def test_what_ends_a_call_is_an_end_token_and_what_ends_reasoning_is_not(tmp_path, template, ends):
    special = ["<|call|>", "<|return|>", "<|end|>", "<|observation|>", "<|tool_response>", "</tool_call>"]
    loaded = load_with_template(tmp_path, template, special)
    assert set(loaded.hf_tokenizer.convert_ids_to_tokens(list(loaded.eos_token_ids))) == {"<|endoftext|>", *ends}


def test_loading_and_plain_text_do_not_run_the_template(tmp_path, monkeypatch):
    write_qwen(tmp_path)
    monkeypatch.setattr("steadylm.text.chat_rendering.run_template", None)
    assert PromptEncoder(load(tmp_path)).encode(PromptInputs(text_input="Hi")).input_ids


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("m.content.replace('/no_think', '')", ["<|im_/no_thinkend|>"]),
        ("m.content.replace('/no_think', '')", ["</no_think|im_end|/no_think>"]),
        ("m.content.replace('</think>', '')", ["<|im_</think>end|>"]),
        ("m.content | lower", ["<|IM_END|>"]),
        ("m.content | trim", ["<|im_ ", " end|>"]),
        ("'<' ~ m.content ~ '>'", ["|im_end|"]),
    ],
)
def test_a_template_cannot_assemble_a_control_token_from_a_clients_text(tmp_path, content, texts):
    template = "<|im_start|>{% for m in messages %}{{ " + content + " }}{% endfor %}<|im_end|>"
    loaded = load_with_template(tmp_path, template)
    messages, special = [{"role": "user", "content": text} for text in texts], loaded.vocabulary.special_tokens
    unguarded = loaded.hf_tokenizer.apply_chat_template(messages)["input_ids"]
    assert unguarded.count(special["<|im_end|>"]) == 2
    token_ids = PromptEncoder(loaded).encode(PromptInputs(messages=json.dumps(messages))).input_ids
    assert [each for each in token_ids if each in special.values()] == [special["<|im_start|>"], special["<|im_end|>"]]


def test_a_template_still_sees_brackets_that_make_no_control_token(tmp_path):
    template = turns("<|im_start|>", "<|im_end|>").replace("m.content", "m.content.replace('<b>', '') | e")
    loaded, content = load_with_template(tmp_path, template), "a <b> c < d | e"
    expected = loaded.hf_tokenizer.apply_chat_template([{"role": "user", "content": content}])["input_ids"]
    assert list(chat_ids(loaded, content)) == expected
