"""Tokenizes prompts that have images: each image's placeholder becomes all of its tokens."""

from collections.abc import Sequence
from dataclasses import replace

from steadylm.multimodal.reader import CheckedImage, ImageReader, locate_images
from steadylm.protocol.errors import RequestError
from steadylm.protocol.images import IMAGES
from steadylm.protocol.request import PromptInputs, TokenizedInputs
from steadylm.text.image_placeholders import ImageTexts
from steadylm.text.tokenizer import ModelTokenizer, PromptEncoder


class MultimodalEncoder:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: ModelTokenizer, add_special_tokens: bool = True) -> None:
        self._backend = tokenizer.hf_tokenizer.backend_tokenizer
        self._text_encoder = PromptEncoder(tokenizer, add_special_tokens)
        self._reader = ImageReader(tokenizer.settings)

    def encode(self, rows: Sequence[PromptInputs]) -> list[TokenizedInputs]:
        """Takes all batch rows of a request. A result's `images` are files, in their order in the prompt."""
        if not any(row.images for row in rows):
            return list(map(self._text_encoder.encode, rows))
        return list(map(self._encode_row, rows, self._reader.read([row.images for row in rows])))

    def close(self) -> None:
        self._reader.close()

    def _encode_row(self, inputs: PromptInputs, images: list[CheckedImage]) -> TokenizedInputs:
        if not images:
            return self._text_encoder.encode(inputs)
        processor, files = self._reader.processor, tuple(image.data for image in images)
        expansions = [processor.expansion(image.layout, self._spell) for image in images]
        tokenized = self._text_encoder.encode(
            replace(inputs, images=files, truncate_prompt_tokens=None),
            ImageTexts(processor.placeholder(self._spell), expansions),
        )
        by_file = dict(zip(files, images, strict=True))
        return self._truncated(tokenized, [by_file[data] for data in tokenized.images], inputs.truncate_prompt_tokens)

    def _truncated(self, whole: TokenizedInputs, images: list[CheckedImage], max_tokens: int | None) -> TokenizedInputs:
        """An image that does not fit whole is left out, with the tokens that open and close it."""
        processor, prompt_ids = self._reader.processor, whole.input_ids or ()
        located = locate_images(prompt_ids, processor.image_token_id, images)
        if not max_tokens or max_tokens >= len(prompt_ids):
            return whole
        start, kept = len(prompt_ids) - max_tokens, []
        for image in located:
            if image.spans[0].start - processor.num_opening_tokens >= start:
                kept.append(image.data)
            else:
                start = max(start, image.spans[-1].stop + processor.num_closing_tokens)
        if start >= len(prompt_ids):
            problem = f"is {max_tokens}, which leaves no token, as the prompt ends with a longer image"
            raise RequestError.invalid("truncate_prompt_tokens", problem)
        return replace(whole, input_ids=prompt_ids[start:], input_lengths=len(prompt_ids) - start, images=tuple(kept))

    def _spell(self, token_id: int) -> str:
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:
            raise RequestError.invalid(IMAGES, f"cannot be used, as the tokenizer lacks the image token {token_id}")
        return token
