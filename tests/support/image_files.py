"""Image files for tests, the forms in which clients send them, and a chat template that shows them."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(width, height, seed=0):
    return saved(noise(width, height, seed))


def base64_of(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64_of(data)}"


def chat_template(image_text, shown_in="True"):
    """Like the published ones, it trims each text. It drops the images of a message for which `shown_in` is false."""
    return (
        "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content | trim }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'text' %}}{{{{ part.text | trim }}}}{{% elif {shown_in} %}}{image_text}{{% endif %}}"
        "{% endfor %}{% endif %}"
        "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )
