"""Loads the model's tokenizer, EOS tokens and chat template, and encodes a request's text inputs as tokens."""

import json
import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadylm.checkpoint.checkpoint import Checkpoint, read_json
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.config.settings import Settings
from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import MAX_WORD_TOKENS, PromptInputs, TokenizedInputs, TokenSequences, strip_padding
from steadylm.system.errors import SetupError, short_repr
from steadylm.system.text import decode_text
from steadylm.text.chat_markers import RenderedChat
from steadylm.text.chat_rendering import check_template_syntax
from steadylm.text.chat_template import ChatTemplate
from steadylm.text.image_placeholders import NO_IMAGES, ImageTexts, expand_placeholders
from steadylm.text.structured_output import TokenizerInfo
from steadylm.text.template_probes import TemplateProbe
from steadylm.text.tool_parsers.detection import detect_output_format
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerFast


_TEKKEN_FILE = "tekken.json"
_PROMPT_FIELDS = ("text_input", "messages", "input_ids")
_REQUIRED_PROMPT_FIELD = {"input_lengths": "input_ids"} | dict.fromkeys(
    (
        *("add_generation_prompt", "continue_final_message", "tools"),
        *("chat_template_kwargs", "chat_template", "template_time"),
    ),
    "messages",
)


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerFast":
    """Load through transformers, which patches some tokenizer.json files. Our token ids must equal its ids."""
    from transformers import PreTrainedTokenizerFast

    has_hf_files = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    if not has_hf_files and not (folder / _TEKKEN_FILE).exists():
        raise SetupError(f"{folder} has no tokenizer.json.")
    try:
        tokenizer = _from_hf_files(folder) if has_hf_files else _from_tekken(folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise SetupError(f"The tokenizer in {folder} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise SetupError(f"The tokenizer in {folder} has no tokenizer.json form.")
    tokenizer.backend_tokenizer.no_truncation()  # some files keep these from training
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.chat_template = _all_templates(folder, tokenizer.chat_template)
    return tokenizer


def _from_hf_files(folder: Path) -> Any:
    """Some of Mistral's tokenizer.json files split text with another regex than the model was trained with.

    transformers marks every large tokenizer beside an older Mistral config as a suspect, and mends it if asked. That
    would break a model with a vocabulary of its own, so we ask only for Mistral's, in which token 3 is `[INST]`.
    """
    from transformers import AutoTokenizer

    # With mistral-common installed, transformers would prefer tekken.json unless `mistral_format` is off.
    load = partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=False, mistral_format=False)
    tokenizer = load()
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    if getattr(backend, "fix_mistral_regex", None) is False and backend.id_to_token(3) == "[INST]":
        return load(fix_mistral_regex=True)
    return tokenizer


def _from_tekken(folder: Path) -> Any:
    """tekken.json does not say whether to add BOS. Mistral's models always have it."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(str(folder / _TEKKEN_FILE))
    tokenizer.add_bos_token = True
    templates = _templates_in(folder / "tokenizer_config.json")
    if not (folder / "chat_template.jinja").exists():
        templates = templates or _templates_in(folder / "chat_template.json")
    tokenizer.chat_template = templates or tokenizer.chat_template
    return tokenizer


def _all_templates(folder: Path, loaded: Any) -> Any:
    """Add the templates that transformers' tokenizers pass over. Return one template, several by name, or None.

    They do not read chat_template.json, and they forget the config's template if there are additional ones.
    """
    templates = _by_name(loaded)
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        if path.stem not in templates:
            templates[path.stem] = _read_template(str(path))
    for name in ("tokenizer_config.json", "chat_template.json"):
        if "default" not in templates:
            templates = _templates_in(folder / name) | templates
    return templates if templates.keys() - {"default"} else templates.get("default")


def _templates_in(path: Path) -> dict[str, str]:
    try:
        return _by_name(read_json(path).get("chat_template")) if path.exists() else {}
    except (KeyError, TypeError):
        raise SetupError(f"The chat_template in {path} must be text, or a list of names and templates.") from None


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return {"default": templates} if templates and isinstance(templates, str) else {**(templates or {})}


@dataclass(frozen=True)
class ModelTokenizer:
    """The chat template is probed on first use, because not every Triton model needs what the probes find."""

    hf_tokenizer: "PreTrainedTokenizerFast"
    vocabulary: Vocabulary
    listed_eos_token_ids: frozenset[int]
    """Those in the model's config files."""
    settings: Settings

    @classmethod
    def load(cls, settings: Settings) -> "ModelTokenizer":
        """Each of a server's models loads the tokenizer for itself. The pins make sure that they get the same one."""
        pins = Pins.of_server()
        settings = pins.pin(settings, Reader.TOKENIZER)
        with pins.reading(settings, Reader.TOKENIZER):
            return cls._read(settings)

    @classmethod
    def _read(cls, settings: Settings) -> "ModelTokenizer":
        checkpoint = Checkpoint.open(Path(settings.model))
        tokenizer = load_tokenizer(Path(settings.tokenizer or settings.model))
        if settings.chat_template:
            tokenizer.chat_template = _read_template(settings.chat_template)
        vocabulary = Vocabulary(tokenizer, checkpoint.size("vocab_size"))
        return cls(tokenizer, vocabulary, frozenset(checkpoint.eos_token_ids()), settings)

    @cached_property
    def output_format(self) -> OutputFormat:
        return detect_output_format(self.hf_tokenizer, self.settings)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The listed tokens, and those with which the template ends an answer or a call.

        Configs often lack the latter. Gemma's fine-tunes leave out `<end_of_turn>`, and early gpt-oss `<|call|>`.
        """
        special = self.vocabulary.special_tokens
        answer_end = TemplateProbe.of_model(self.hf_tokenizer, has_tools=False).answer_end_token(special)
        call_ends = TemplateProbe.of_model(self.hf_tokenizer, has_tools=True).call_end_tokens()
        probed = (special[token] for token in (answer_end, *call_ends) if token in special)
        token_ids = {*self.listed_eos_token_ids, self.hf_tokenizer.eos_token_id, *probed}
        return frozenset(each for each in token_ids if each is not None and 0 <= each < self.vocabulary.size)

    def tokenizer_info(self) -> TokenizerInfo | None:
        """None if the model has no EOS token, with which a structured output could end."""
        backend = self.hf_tokenizer.backend_tokenizer
        size = max(self.vocabulary.size, backend.get_vocab_size())
        if not self.eos_token_ids:
            return None
        token_bytes = tuple(map(self.vocabulary.token_bytes, range(self.vocabulary.size)))
        return TokenizerInfo(self._tokenizer_json_for_grammars(), size, tuple(sorted(self.eos_token_ids)), token_bytes)

    def _tokenizer_json_for_grammars(self) -> str:
        """llguidance takes every added token in angle brackets for a special one, but Gemma's include HTML tags."""
        backend, template = self.hf_tokenizer.backend_tokenizer, str(self.hf_tokenizer.chat_template)
        plain = (
            self.vocabulary.added_tokens.keys()
            - self.vocabulary.special_tokens.keys()
            - {*self.output_format.reasoning_markers}
        )
        tags = {
            token
            for token in plain
            if token.startswith("<") and token not in template and backend.model.token_to_id(token) is not None
        }
        if not tags:
            return str(backend.to_str())
        tokenizer_json = json.loads(backend.to_str())
        tokenizer_json["added_tokens"] = [
            each for each in tokenizer_json["added_tokens"] if each["content"] not in tags
        ]
        return json.dumps(tokenizer_json, ensure_ascii=False)


def _read_template(setting: str) -> str:
    source = setting
    if os.path.exists(path := os.path.expanduser(setting)) or not ("{{" in setting or "{%" in setting):
        try:
            source = decode_text(Path(path).read_bytes())
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise SetupError(f"The chat_template file {short_repr(setting, 200)} cannot be read: {cause}.") from None
    check_template_syntax(source)
    return source


class PromptEncoder:
    """Safe to use from several threads."""

    def __init__(self, model_tokenizer: ModelTokenizer, add_special_tokens: bool = True) -> None:
        self._backend, self._vocabulary = model_tokenizer.hf_tokenizer.backend_tokenizer, model_tokenizer.vocabulary
        self._model_tokenizer = model_tokenizer
        self._added_ids = frozenset(model_tokenizer.vocabulary.added_tokens.values())
        self._add_special_tokens = add_special_tokens

    @cached_property
    def _template(self) -> ChatTemplate:
        """Made for the first chat, so that an encoder that gets only plain text never probes the template."""
        tokenizer = self._model_tokenizer
        return ChatTemplate(tokenizer.hf_tokenizer, tokenizer.vocabulary, tokenizer.output_format)

    def encode(self, inputs: PromptInputs, image_texts: ImageTexts = NO_IMAGES) -> TokenizedInputs:
        """For a prompt with images, `multimodal/prompt_encoder.py` gives their texts, and does the truncation."""
        given = [name for name in _PROMPT_FIELDS if getattr(inputs, name) is not None]
        if len(given) != 1:
            raise RequestError(
                f"send exactly one of {', '.join(_PROMPT_FIELDS)}; this request has {' and '.join(given) or 'none'}"
            )
        for name, source in _REQUIRED_PROMPT_FIELD.items():
            if getattr(inputs, name) is not None and given[0] != source:
                raise RequestError.invalid(name, f"goes with {source} only")
        if inputs.add_special_tokens and inputs.input_ids is not None:
            raise RequestError.invalid(
                "add_special_tokens", "cannot be true with input_ids, which are taken as they are"
            )
        prompt_ids, images = self._prompt(inputs, image_texts) if getattr(inputs, given[0]) else ((), ())
        if not prompt_ids:
            raise RequestError.invalid(given[0], "is empty; a prompt needs at least 1 token")
        if inputs.truncate_prompt_tokens:
            prompt_ids = prompt_ids[-inputs.truncate_prompt_tokens :]
        bad_words, bias = self._bad_words(inputs), self._bias(inputs)
        return TokenizedInputs(prompt_ids, len(prompt_ids), images, bad_words, bias, given[0])

    def _prompt(self, inputs: PromptInputs, image_texts: ImageTexts) -> tuple[tuple[int, ...], tuple[bytes, ...]]:
        """The token ids, and the images in the order of their tokens."""
        if inputs.input_ids is not None:
            return strip_padding(inputs.input_ids, inputs.input_lengths), inputs.images
        if inputs.messages is not None:
            field, special = "messages", bool(inputs.add_special_tokens)
            prompt = self._template.render(inputs, image_texts.placeholder)
        else:
            field = "text_input"
            special = self._add_special_tokens if inputs.add_special_tokens is None else inputs.add_special_tokens
            prompt = RenderedChat(inputs.text_input or "", [], image_order=tuple(range(len(inputs.images))))
        prompt_ids = self._encode_chat(expand_placeholders(prompt, image_texts, field), special)
        return prompt_ids, tuple(inputs.images[index] for index in prompt.image_order)

    def _encode(self, text: str, add_special_tokens: bool = False) -> "Encoding":
        encodings: list[Encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return encodings[0]  # only the batch method releases the GIL

    def _encode_chat(self, chat: RenderedChat, add_special_tokens: bool) -> tuple[int, ...]:
        """A special token that a message itself spells, such as `<|im_end|>`, is a literal, and stays plain text."""
        encoding = self._encode(chat.text, add_special_tokens)
        if not chat.literals:
            return tuple(encoding.ids)
        token_ids: list[int] = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._added_ids and chat.is_literal(start, end):
                token_ids += self._encode_as_plain_text(chat.text[start:end])
            else:
                token_ids.append(token_id)
        return tuple(token_ids)

    @cached_property
    def _plain_tokens(self) -> dict[bytes, int]:
        plain = (token_id for token_id in range(self._vocabulary.size) if token_id not in self._added_ids)
        return {self._vocabulary.token_bytes(token_id): token_id for token_id in plain}

    def _encode_as_plain_text(self, text: str) -> list[int]:
        """Spell a marker with ordinary tokens, longest match first. A byte that has no token is dropped."""
        data, token_ids = text.encode(), []
        while data:
            length = next((n for n in range(len(data), 0, -1) if data[:n] in self._plain_tokens), 0)
            token_ids += [self._plain_tokens[data[:length]]] if length else []
            data = data[max(length, 1) :]
        return token_ids

    def _bad_words(self, inputs: PromptInputs) -> TokenSequences:
        words = {spelling for word in inputs.bad_words if word for spelling in (word, " " + word.lstrip(" "))}
        encoded = {tuple(self._encode(word).ids) for word in words} - {()}
        if (count := sum(map(len, encoded))) > MAX_WORD_TOKENS:
            raise RequestError.invalid("bad_words", f"come to {count} tokens; the limit is {MAX_WORD_TOKENS}")
        return tuple(sorted(encoded))

    def _bias(self, inputs: PromptInputs) -> tuple[float, ...]:
        words, weights = inputs.embedding_bias_words, inputs.embedding_bias_weights
        if len(words) != len(weights):
            problem = f"has {len(words)} items, but embedding_bias_weights {len(weights)}"
            raise RequestError.invalid("embedding_bias_words", problem)
        bias = [0.0] * self._vocabulary.size if words else []
        for word, weight in zip(words, weights, strict=True):
            for token_id in self._encode(word).ids:
                if token_id < len(bias):
                    bias[token_id] += weight
        return tuple(bias)
