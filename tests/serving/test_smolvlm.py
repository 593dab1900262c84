"""SmolVLM-256M-Instruct, with its real weights, through the server."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

from steadylm.checkpoint.checkpoint import read_json
from steadylm.checkpoint.hub import open_checkpoint
from tests.support.beams import one_thread
from tests.support.image_files import data_url, saved
from tests.support.openai import call_gateway
from tests.support.server import running_server
from tests.support.waiting import is_idle, wait_until

LONGEST_EDGE, MAX_TOKENS = 1024, 12
"""With this edge, a picture that is twice as wide as high has three tiles. With the default it would have nine."""
QUESTION = "Describe the image."
COUNTERS = ("images_encoded", "encoder_cache_hits", "images_in_cached_prefix")


def draw(shape, color, file_format="PNG", size=(400, 200)):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)((30, 30, 170, 170), fill=color)
    return saved(image, file_format)


RED_CIRCLE, BLUE_SQUARE = draw("ellipse", "red"), draw("rectangle", "blue")
GREEN_CIRCLE = draw("ellipse", "green", "JPEG", size=(200, 400))
PROMPTS = [
    (RED_CIRCLE, QUESTION),
    (BLUE_SQUARE, QUESTION),
    ("What color is the shape?", GREEN_CIRCLE),
    ("Name three rivers.",),
]


def transformers_answers(folder):
    image_processor = Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": LONGEST_EDGE})
    template = read_json(folder / "chat_template.json")["chat_template"]
    processor = Idefics3Processor(image_processor, AutoTokenizer.from_pretrained(folder), 64, chat_template=template)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for parts in PROMPTS:
        content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [Image.open(io.BytesIO(each)) for each in parts if isinstance(each, bytes)]
        inputs = processor(text=text, images=[images] if images else None, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        yield processor.decode(output[0, length:], skip_special_tokens=True), length


def ask(server, parts, **fields):
    """Returns the text, the number of prompt tokens, and the logprobs."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": MAX_TOKENS}
    response = call_gateway(server, "/v1/chat/completions", body | {"logprobs": True} | fields)
    assert response.status == 200, response.text
    (choice,), usage = response.json()["choices"], response.json()["usage"]
    return choice["message"]["content"], usage["prompt_tokens"], choice["logprobs"]


def wait_for_counters(server, *expected):
    def counters():
        metrics = server.metrics()
        return tuple(metrics[f"steadylm_{name}_total"] for name in COUNTERS)

    wait_until(lambda: is_idle(server) and sum(counters()) >= sum(expected))
    assert counters() == expected


@pytest.mark.long
def test_greedy_text_equals_transformers_alone_and_in_a_batch_and_repeated_images_are_cached():
    folder = open_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", weights=True).folder
    with one_thread():
        expected = list(transformers_answers(folder))
    small_blocks = "--kv_cache_tokens_per_block=8"  # so that the text after an image completes its last block
    with running_server(
        folder, f"--mm_longest_edge={LONGEST_EDGE}", "--kv_cache_max_tokens=8192", small_blocks
    ) as server:
        alone = [ask(server, parts) for parts in PROMPTS]
        assert [answer[:2] for answer in alone] == expected
        assert len({text for text, *_ in alone}) == len(PROMPTS)
        wait_for_counters(server, 3, 0, 0)  # the second image had the text and the size of the first

        assert ask(server, PROMPTS[0]) == alone[0]
        wait_for_counters(server, 3, 0, 1)
        ask(server, ("What is this?", RED_CIRCLE))
        wait_for_counters(server, 3, 1, 1)

        with ThreadPoolExecutor(len(PROMPTS) + 1) as threads:
            stream = threads.submit(ask, server, ("Count to 100.",), max_tokens=60, ignore_eos=True)
            assert list(threads.map(lambda parts: ask(server, parts, cache_salt="batch"), PROMPTS)) == alone
            stream.result()
        wait_for_counters(server, 6, 1, 1)
